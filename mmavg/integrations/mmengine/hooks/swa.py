from __future__ import annotations

from typing import Any

from mmengine.runner import Runner

from mmavg.averaging.methods import Uniform
from mmavg.integrations.mmengine import runner_state
from mmavg.integrations.mmengine.hooks.arguments import (
    leaves_timing_open,
    refuse_method,
    refuse_together,
)
from mmavg.integrations.mmengine.hooks.base import AveragingHook, Sampling
from mmavg.integrations.mmengine.phase_lr import all_schedulers
from mmavg.integrations.mmengine.registry import HOOKS
from mmavg.integrations.mmengine.schedules.constant_lr import ConstantLRHook
from mmavg.utils.errors import check_bool

# Under a decay the model still improves, and the last quarter's mean trails it.
_QUARTER, _EIGHTH = 0.75, 0.875
_FEWEST_EPOCHS, _SAMPLES_BY_ITERATION = 3, 25


@HOOKS.register_module()
class SWAHook(AveragingHook):
    """Stochastic weight averaging: the equal mean of all samples.

    With no argument about timing, it averages the last quarter of the run, the last eighth where
    the learning rate decays, or the phase of an SWA scheduler. It samples the ends of epochs, and
    by iteration where that span has under three.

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
        begin = runner_state.phase_begin(runner)
        if begin is None and self._is_followed(runner) and runner_state.counts_epochs(runner):
            begin = 0
        elif begin is None:
            share = _EIGHTH if _is_scheduled_after(runner, _QUARTER) else _QUARTER
            begin = runner_state.resolve_begin(runner, share, by_epoch=True)
            if not runner_state.counts_epochs(runner) or runner.max_epochs - begin < _FEWEST_EPOCHS:
                begin = runner_state.resolve_begin(runner, share, by_epoch=False)
                return self._spread(runner, begin, _SAMPLES_BY_ITERATION)
        cadence = runner_state.cadence(runner, True, begin + 1, 1)
        return Sampling(self.method, self.mode, True, begin, cadence)


def _is_scheduled_after(runner: Runner, share: float) -> bool:
    """Whether a scheduler still sets the learning rate once that share of the run is over."""
    if any(isinstance(hook, ConstantLRHook) for hook in runner.hooks):
        return False
    return any(
        each.end > share * (runner.max_epochs if each.by_epoch else runner.max_iters)
        for each in all_schedulers(runner)
        if getattr(each, 'param_name', None) == 'lr'
    )
