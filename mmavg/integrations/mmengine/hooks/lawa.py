"""`LAWAHook`: the equal mean of the latest samples."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from mmavg.averaging.window import Window
from mmavg.checkpoint.format import TrackState
from mmavg.integrations.mmengine.hooks.arguments import leaves_timing_open, refuse_method
from mmavg.integrations.mmengine.hooks.base import AveragingHook
from mmavg.integrations.mmengine.hooks.planning import RunShape, continued
from mmavg.integrations.mmengine.registry import HOOKS
from mmavg.training.tracks import Sampling
from mmavg.utils.errors import check_int

_K = 10
_WINDOWS_IN_A_RUN = 10


@HOOKS.register_module()
class LAWAHook(AveragingHook):
    """Latest weight averaging: the equal mean of the latest `k` samples.

    With no argument about timing or the window, 10 samples span about a tenth of the run.

    Args:
        k: The samples in the window, which are then epochs unless `by_epoch=False`.
        min_samples: The samples to take before the average is scored, saved or written back.
        **shared: The arguments of `AveragingHook`.

    Examples:
        Average the ends of the latest three epochs:

        ```python
        default_hooks = dict(swa=dict(type='mmavg.LAWAHook', k=3))
        ```
    """

    def __init__(
        self, *, k: int | None = None, min_samples: int | None = None, **shared: Any
    ) -> None:
        self.k = _K if k is None else check_int('k', k, 1)
        super().__init__(method=Window(self.k), **refuse_method(shared))
        self.min_samples = 1 if min_samples is None else check_int('min_samples', min_samples, 1)
        self._fits_the_run = k is None and min_samples is None and leaves_timing_open(shared)

    def plan(self, run: RunShape, fixed: TrackState | None) -> Sampling:
        """Sample as the arguments say, or else so that the window spans a tenth of the run."""
        if not self._fits_the_run:
            return super().plan(run, fixed)
        if fixed is not None:
            return continued(fixed, run, Window(fixed.method.get('k', self.k)), self.mode)
        if run.needs_each_epoch_scored(self.prefix):
            return replace(super().plan(run, fixed), is_fitted=True)
        cadence = run.spread(begin=0, samples=self.k * _WINDOWS_IN_A_RUN)
        return Sampling(self.method, cadence, self.mode, is_fitted=True)
