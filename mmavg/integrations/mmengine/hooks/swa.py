from __future__ import annotations

from typing import Any

from mmengine.runner import Runner

from mmavg.averaging.methods import Uniform
from mmavg.integrations.mmengine import facts
from mmavg.integrations.mmengine.hooks.arguments import (
    leaves_timing_open,
    refuse_method,
    refuse_together,
)
from mmavg.integrations.mmengine.hooks.base import AveragingHook, Sampling
from mmavg.integrations.mmengine.registry import HOOKS
from mmavg.utils.errors import check_bool

_BEGIN, _FEWEST_EPOCHS, _SAMPLES_BY_ITERATION = 0.75, 3, 25


@HOOKS.register_module()
class SWAHook(AveragingHook):
    """Stochastic weight averaging: the equal mean of all samples.

    With no argument about timing, it averages the last quarter of the run, or the phase of an SWA
    scheduler. It samples the ends of epochs, and by iteration where that quarter has under three.

    Args:
        swa_interval: SWA Object Detection's name for `interval`.
        swa_eval: Its switch for scoring. False means `eval_hook=None`.
        shared: The arguments of `AveragingHook`.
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
        self.fits_the_run = leaves_timing_open(shared)

    def _fitted(self, runner: Runner) -> Sampling:
        begin = facts.phase_begin(runner)
        if begin is None and self._is_followed(runner) and facts.counts_epochs(runner):
            begin = 0
        elif begin is None:
            begin = facts.resolve_begin(runner, _BEGIN, by_epoch=True)
            if not facts.counts_epochs(runner) or runner.max_epochs - begin < _FEWEST_EPOCHS:
                begin = facts.resolve_begin(runner, _BEGIN, by_epoch=False)
                return self._spread(runner, begin, _SAMPLES_BY_ITERATION)
        cadence = facts.cadence(runner, True, begin + 1, 1)
        return Sampling(self.method, self.mode, True, begin, cadence)
