from __future__ import annotations

from dataclasses import replace
from typing import Any

from mmengine.runner import Runner

from mmavg.averaging.window import Window
from mmavg.checkpoint.format import TrackState
from mmavg.integrations.mmengine import runner_state
from mmavg.integrations.mmengine.hooks.arguments import leaves_timing_open, refuse_method
from mmavg.integrations.mmengine.hooks.base import AveragingHook, Sampling
from mmavg.integrations.mmengine.registry import HOOKS
from mmavg.utils.errors import check_int

_K, _WINDOWS_IN_A_RUN = 10, 10


@HOOKS.register_module()
class LAWAHook(AveragingHook):
    """Latest weight averaging: the equal mean of the latest `k` samples.

    With no argument about timing or the window, 10 samples span about a tenth of the run.

    Args:
        k: The samples in the window, which are then epochs unless `by_epoch=False`.
        min_samples: The samples to take before the average is scored, saved or written back.
        shared: The arguments of `AveragingHook`.
    """

    def __init__(
        self, *, k: int | None = None, min_samples: int | None = None, **shared: Any
    ) -> None:
        self.k = _K if k is None else check_int('k', k, 1)
        super().__init__(method=Window(self.k), **refuse_method(shared))
        self.min_samples = 1 if min_samples is None else check_int('min_samples', min_samples, 1)
        self.fits_the_run = k is None and min_samples is None and leaves_timing_open(shared)

    def _fitted(self, runner: Runner) -> Sampling:
        if self._is_followed(runner) and runner_state.counts_epochs(runner):
            return self._as_given(runner)
        return self._spread(runner, 0, self.k * _WINDOWS_IN_A_RUN)

    def _as_saved(self, runner: Runner, saved: TrackState) -> Sampling:
        window = Window(saved.method.get('k', self.k))
        return replace(super()._as_saved(runner, saved), method=window)
