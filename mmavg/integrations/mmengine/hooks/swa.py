"""`SWAHook`: the equal mean of a span of the run."""

from __future__ import annotations

from typing import Any

from mmavg.averaging.methods import Uniform
from mmavg.checkpoint.format import TrackState
from mmavg.integrations.mmengine.hooks.arguments import (
    leaves_timing_open,
    refuse_method,
    refuse_together,
)
from mmavg.integrations.mmengine.hooks.base import AveragingHook
from mmavg.integrations.mmengine.hooks.planning import RunShape, continued
from mmavg.integrations.mmengine.registry import HOOKS
from mmavg.training.tracks import Sampling
from mmavg.utils.errors import check_bool

# The shares of the run that are left out. Under a decay the model still improves, and the last
# quarter's mean trails it.
_BEFORE_THE_LAST_QUARTER = 0.75
_BEFORE_THE_LAST_EIGHTH = 0.875
_FEWEST_EPOCHS = 3
_SAMPLES_BY_ITERATION = 25


@HOOKS.register_module()
class SWAHook(AveragingHook):
    """Stochastic weight averaging: the equal mean of all samples.

    With no argument about timing, it averages the last quarter of the run, the last eighth where
    the learning rate decays, or the phase of an SWA scheduler. It samples the ends of epochs, and
    by iteration where that span has under three.

    Args:
        swa_interval: SWA Object Detection's name for `interval`.
        swa_eval: Its switch for scoring. False means `eval_hook=None`.
        **shared: The arguments of `AveragingHook`.

    Examples:
        Average the ends of the epochs in the second half of the run:

        ```python
        default_hooks = dict(swa=dict(type='mmavg.SWAHook', begin=0.5))
        ```
    """

    def __init__(
        self, *, swa_interval: int | None = None, swa_eval: bool | None = None, **shared: Any
    ) -> None:
        if swa_interval is not None:
            refuse_together([*shared, 'swa_interval'], 'interval', 'swa_interval')
            shared['interval'] = swa_interval
        if swa_eval is not None:
            refuse_together([*shared, 'swa_eval'], 'eval_hook', 'swa_eval')
            shared['eval_hook'] = {} if check_bool('swa_eval', swa_eval) else None
        super().__init__(method=Uniform(), **refuse_method(shared))
        self._fits_the_run = leaves_timing_open(shared)

    def plan(self, run: RunShape, fixed: TrackState | None) -> Sampling:
        """Sample as the arguments say, or else in the SWA phase or in the last part of the run."""
        if not self._fits_the_run:
            return super().plan(run, fixed)
        if fixed is not None:
            return continued(fixed, run, self.method, self.mode)
        if run.phase_begin is not None:
            begin = run.phase_begin
        elif run.needs_each_epoch_scored(self.prefix):
            begin = 0
        else:
            decays = run.scheduled_share > _BEFORE_THE_LAST_QUARTER
            share = _BEFORE_THE_LAST_EIGHTH if decays else _BEFORE_THE_LAST_QUARTER
            begin = run.left_out(share, by_epoch=True)
            if not run.counts_epochs or run.max_epochs - begin < _FEWEST_EPOCHS:
                begin = run.left_out(share, by_epoch=False)
                cadence = run.spread(begin, _SAMPLES_BY_ITERATION)
                return Sampling(self.method, cadence, self.mode, begin=begin, is_fitted=True)
        cadence = run.cadence(by_epoch=True, first=begin + 1, interval=1)
        return Sampling(self.method, cadence, self.mode, by_epoch=True, begin=begin, is_fitted=True)
