from __future__ import annotations

from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmavg.compat import allow_mmengine_checkpoints
from mmavg.registry import HOOKS
from mmavg.schedules.schedulers import PhaseLR, all_schedulers


@HOOKS.register_module()
class SWAPhaseHook(Hook):
    """Hands the learning rate over to the SWA phase, also in a run that began without one.

    Resuming restores the old schedulers' ends and the optimizer's last rate, and leaves an added
    scheduler at iteration 0. This puts both right before the first iteration.
    """

    priority = 'HIGH'

    def __init__(self) -> None:
        allow_mmengine_checkpoints()

    def before_train(self, runner: Runner) -> None:
        schedulers = all_schedulers(runner)
        for phase in (each for each in schedulers if isinstance(each, PhaseLR)):
            for other in schedulers:
                if other.optimizer is phase.optimizer and not isinstance(other, PhaseLR):
                    other.end = min(other.end, phase.begin_epoch if other.by_epoch else phase.begin)
            # By the epoch, since the epoch length changes with the world size.
            phase.seek(runner.epoch * phase.epoch_length)
