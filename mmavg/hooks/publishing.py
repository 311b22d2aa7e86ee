"""Handing the averages' scores to the logger and to later hooks."""

from __future__ import annotations

from typing import Mapping

from mmengine.runner import Runner

from mmavg.record.metrics import has_prefix, prefixed, scalars


def published_keys(runner: Runner, prefix: str) -> list[str]:
    names = (*runner.message_hub.log_scalars, *runner.message_hub.runtime_info)
    return sorted(
        name[4:] for name in names if name.startswith('val/') and has_prefix(name, prefix)
    )


def publish(
    runner: Runner, metrics: dict[str, object], scores: Mapping[str, Mapping[str, object]]
) -> None:
    """`scores` are by prefix, and empty for an average that was not scored this time."""
    hub = runner.message_hub
    named = {prefixed(key, p): value for p, each in scores.items() for key, value in each.items()}
    numbers = scalars(named)
    # The logger repeats a key's last value for as long as the message hub has it.
    for key in (key for prefix in scores for key in published_keys(runner, prefix)):
        if key not in named and key not in metrics:
            hub.log_scalars.pop(f'val/{key}', None)
            hub.pop_info(f'val/{key}')
    for key, value in named.items():
        if key in numbers:
            hub.update_scalar(f'val/{key}', numbers[key])
        else:
            hub.update_info(f'val/{key}', value)
    if metrics:  # CheckpointHook skips empty metrics, but fails on any that lack its key.
        metrics.update(named)
