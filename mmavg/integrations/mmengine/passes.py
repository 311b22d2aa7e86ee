"""An extra pass of a Runner's own loop that nothing else notices."""

from __future__ import annotations

import logging
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterator

from mmengine import dist
from mmengine.evaluator import BaseMetric
from mmengine.runner import Runner

from mmavg.integrations.mmengine.internals import loop_copy
from mmavg.utils.patching import replaced
from mmavg.utils.ranks import failing_together, stop_if_another_rank_failed
from mmavg.workdir.validation_id import DUMP_SETTING


class _HooklessRunner:
    """Stands in for the runner, so that a custom loop keeps its logic and fires no hook."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.metrics: dict[str, object] = {}

    def __getattr__(self, name: str) -> object:
        return getattr(self._runner, name)

    def call_hook(self, stage: str, metrics: dict[str, object] | None = None, **_: object) -> None:
        """Keep the metrics, and call no hook."""
        self.metrics = metrics or self.metrics


def _evaluators_of(loop: Any) -> list[Any]:
    return getattr(loop, 'evaluators', None) or [loop.evaluator]  # MMagic's loops have several.


def metrics_of(loop: object) -> list[BaseMetric]:
    """List the metrics of all of a loop's evaluators."""
    return [each for one in _evaluators_of(loop) for each in getattr(one, 'metrics', None) or ()]


def run_pass(runner: Runner, loop: object, prefix: str) -> dict[str, object]:
    """Run a validation or test loop on the model as it is. Its dumps get `prefix`."""
    listener = _HooklessRunner(runner)
    failures: list[Exception] = []
    with failing_together(), ExitStack() as stack:
        label = partial(_labelled, prefix)
        runner.logger.addFilter(label)
        stack.callback(runner.logger.removeFilter, label)
        for metric in metrics_of(loop):
            for name, value in _private_attributes(metric, prefix):
                stack.enter_context(replaced(metric, name, value))
            if dist.is_distributed():
                compute = partial(_noting_failure, metric.compute_metrics, failures)
                stack.enter_context(replaced(metric, 'compute_metrics', compute))
        if dist.is_distributed():
            for evaluator in _evaluators_of(loop):
                evaluate = partial(_if_all_ranks_came, evaluator.evaluate)
                stack.enter_context(replaced(evaluator, 'evaluate', evaluate))
        loop_copy(loop, listener).run()
        if failures:
            raise failures[0]
    return dict(listener.metrics)


def _labelled(prefix: str, record: logging.LogRecord) -> bool:
    """Mark a log line with the prefix, so that it does not pass for the raw model's."""
    record.msg = f'[{prefix.rstrip("_")}] {record.msg}' if prefix else record.msg
    return True


def _noting_failure(
    compute: Callable[..., object], failures: list[Exception], *arguments: object
) -> object:
    """Compute the metrics, and note a failure instead of raising it.

    Only rank 0 computes the metrics, and the others wait for it to return.
    """
    try:
        return compute(*arguments)
    except Exception as error:
        failures.append(error)
        return {}


def _if_all_ranks_came(evaluate: Callable[..., object], *arguments: object) -> object:
    stop_if_another_rank_failed()
    return evaluate(*arguments)


def _private_attributes(metric: BaseMetric, prefix: str) -> Iterator[tuple[str, object]]:
    """Yield the attributes that a metric gets anew for the pass: its results and dumps."""
    yield 'results', []  # What a failed pass leaves must not count in the next raw one.
    for name in filter(DUMP_SETTING.fullmatch, dir(metric)):
        path = getattr(metric, name)
        is_fixed = isinstance(getattr(type(metric), name, None), property)
        if path and isinstance(path, (str, Path)) and not is_fixed:
            yield name, type(path)(_beside(Path(path).absolute(), prefix, metric))


def _beside(original: Path, prefix: str, metric: BaseMetric) -> Path:
    """Name the place for the average's dump, beside that of the raw weights."""
    sibling = original.with_name(prefix + original.name)
    if original.name == getattr(metric, 'TRACKER', None):  # TrackEval looks for this very name.
        sibling = original.parent / prefix / original.name
    if original.is_dir():
        sibling.mkdir(parents=True, exist_ok=True)
    return sibling
