"""Handing scores to the logger and to later hooks."""

from __future__ import annotations

from typing import Iterable, Mapping

from mmengine.hooks import EarlyStoppingHook
from mmengine.runner import Runner

from mmavg.integrations.mmengine.checks import strict_monitors
from mmavg.workdir.metrics import has_prefix, scalars


def published_keys(runner: Runner, prefix: str) -> list[str]:
    """List the keys of that average that the message hub has."""
    names = (*runner.message_hub.log_scalars, *runner.message_hub.runtime_info)
    return sorted(n[4:] for n in names if n.startswith('val/') and has_prefix(n, prefix))


def withdraw(runner: Runner, keys: Iterable[str]) -> None:
    """Take keys out of the message hub, since the logger would repeat their last values."""
    for key in keys:
        runner.message_hub.log_scalars.pop(f'val/{key}', None)
        runner.message_hub.pop_info(f'val/{key}')


def publish(
    runner: Runner, metrics: dict[str, object], named: Mapping[str, object], prefixes: list[str]
) -> None:
    """Give the averages' scores in `named` to the logger and to the later hooks."""
    numbers = scalars(named)
    earlier = {key for prefix in prefixes for key in published_keys(runner, prefix)}
    withdraw(runner, earlier - named.keys() - metrics.keys())
    for key, value in named.items():
        if key in numbers:
            runner.message_hub.update_scalar(f'val/{key}', numbers[key])
        else:
            runner.message_hub.update_info(f'val/{key}', value)
    if metrics:  # CheckpointHook skips empty metrics, but fails on any that lack its key.
        metrics.update(named)
    # A monitor would raise on a missing key, and a made-up score would count as a bad epoch.
    for owner, key, _ in strict_monitors(runner):
        if any(has_prefix(key, prefix) for prefix in prefixes):
            if isinstance(owner, EarlyStoppingHook):
                owner.strict = key in metrics
            else:
                owner.need_val_args = key in metrics
