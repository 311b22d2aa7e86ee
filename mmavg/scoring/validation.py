"""An extra pass of a Runner's own loop that nothing else notices."""

from __future__ import annotations

import copy
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

from mmengine.runner import Runner

from mmavg.averaging.isolation import preserved, private_random_streams

# Attributes under which the metrics of MMEngine and MMDetection name what they dump.
_DUMP_PATHS = ('outfile_prefix', 'out_file_path', 'output_dir', 'seg_out_dir')


class _HooklessRunner:
    """Stands in for the runner, so that a custom loop keeps its logic and fires no hook."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.metrics: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def call_hook(self, stage: str, **arguments: Any) -> None:
        self.metrics = arguments.get('metrics') or self.metrics


def score(runner: Runner, loop: Any, prefix: str) -> dict[str, Any]:
    """Run a validation or test loop on the model as it is. Its dumps get `prefix`."""
    loop = copy.copy(loop)
    loop._runner = listener = _HooklessRunner(runner)
    with ExitStack() as stack:
        stack.enter_context(private_random_streams(runner.model))
        stack.enter_context(preserved(runner.model))
        for metric in getattr(loop.evaluator, 'metrics', ()):
            for name in _DUMP_PATHS:
                path = getattr(metric, name, None)
                if path and isinstance(path, str):
                    stack.enter_context(mock.patch.object(metric, name, _beside(path, prefix)))
        loop.run()
    return dict(listener.metrics)


def _beside(path: str, prefix: str) -> str:
    original = Path(path).absolute()
    sibling = original.with_name(prefix + original.name)
    if original.is_dir():
        sibling.mkdir(exist_ok=True)
    return str(sibling)
