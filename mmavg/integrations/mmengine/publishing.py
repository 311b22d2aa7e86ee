"""Handing scores to the logger, to later hooks and to the visual backends."""

from __future__ import annotations

from typing import Iterable, Mapping

from mmengine.hooks import EarlyStoppingHook
from mmengine.runner import Runner
from mmengine.visualization import LocalVisBackend

from mmavg.integrations.mmengine.checks import strict_monitors
from mmavg.integrations.mmengine.internals import visual_backends
from mmavg.integrations.trackers import add_texts
from mmavg.utils.errors import one_line
from mmavg.workdir.metrics import has_prefix, prefixed, scalars
from mmavg.workdir.ranking import Ranking, summary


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
    # A monitor would raise on a missing key, and a made-up score would count as a bad epoch.
    for owner, key, _ in strict_monitors(runner):
        if any(has_prefix(key, prefix) for prefix in scores):
            if isinstance(owner, EarlyStoppingHook):
                owner.strict = key in metrics
            else:
                owner.need_val_args = key in metrics


def publish_best(runner: Runner, result: Ranking, step: int) -> None:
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
