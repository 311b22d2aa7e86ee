"""Handing scores to the logger, to later hooks and to the visual backends."""

from __future__ import annotations

from functools import partial
from typing import Iterable, Mapping

from mmengine.hooks import EarlyStoppingHook, Hook, ParamSchedulerHook
from mmengine.runner import Runner
from mmengine.visualization import LocalVisBackend

from mmavg.compat.runners import visual_backends
from mmavg.compat.trackers import add_texts
from mmavg.errors import one_line
from mmavg.hooks.checks import strict_monitors
from mmavg.record.metrics import has_prefix, prefixed, scalars
from mmavg.record.verdict import Verdict, summary


def published_keys(runner: Runner, prefix: str) -> list[str]:
    names = (*runner.message_hub.log_scalars, *runner.message_hub.runtime_info)
    return sorted(n[4:] for n in names if n.startswith('val/') and has_prefix(n, prefix))


def withdraw(runner: Runner, keys: Iterable[str]) -> None:
    """The logger repeats a key's last value for as long as the message hub has it."""
    for key in keys:
        runner.message_hub.log_scalars.pop(f'val/{key}', None)
        runner.message_hub.pop_info(f'val/{key}')


def publish(
    runner: Runner, metrics: dict[str, object], scores: Mapping[str, Mapping[str, object]]
) -> None:
    """`scores` are by prefix, and empty for an average that was not scored this time."""
    named = {prefixed(key, p): value for p, each in scores.items() for key, value in each.items()}
    numbers = scalars(named)
    earlier = {key for prefix in scores for key in published_keys(runner, prefix)}
    withdraw(runner, earlier - named.keys() - metrics.keys())
    for key, value in named.items():
        if key in numbers:
            runner.message_hub.update_scalar(f'val/{key}', numbers[key])
        else:
            runner.message_hub.update_info(f'val/{key}', value)
    if metrics:  # CheckpointHook skips empty metrics, but fails on any that lack its key.
        metrics.update(named)
    unscored = [prefix for prefix, each in scores.items() if not (each and metrics)]
    for owner, key, _ in strict_monitors(runner):
        if any(has_prefix(key, prefix) for prefix in unscored):
            _sit_out(runner, owner)


def _sit_out(runner: Runner, monitor: object) -> None:
    """It would raise on the missing key, and a made-up score would count as a bad epoch."""
    hooks: list[Hook] = [hook for hook in runner.hooks if isinstance(hook, ParamSchedulerHook)]
    for hook in [monitor] if isinstance(monitor, EarlyStoppingHook) else hooks:
        vars(hook)['after_val_epoch'] = partial(_skip_once, hook)


def _skip_once(hook: Hook, *arguments: object, **keywords: object) -> None:
    del vars(hook)['after_val_epoch']


def publish_verdict(runner: Runner, result: Verdict, step: int) -> None:
    numbers, texts = summary(result)
    for backend in visual_backends(runner):
        try:
            # The local log holds validations, and tools would take this row for one.
            if not isinstance(backend, LocalVisBackend):
                backend.add_scalars(dict(numbers), step)
                add_texts(backend.experiment, texts, step)
        except Exception as error:  # Each backend has errors of its own.
            runner.logger.warning(
                f'{type(backend).__name__} refused the verdict: {one_line(error)}'
            )
