from __future__ import annotations

from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmavg.checkpoint.config_text import saved_settings
from mmavg.checkpoint.format import Checkpoint
from mmavg.integrations.mmengine.internals import will_resume
from mmavg.integrations.mmengine.loading import let_mmengine_load_its_checkpoints
from mmavg.integrations.mmengine.registry import HOOKS
from mmavg.integrations.mmengine.schedulers import PhaseLR, all_schedulers
from mmavg.integrations.mmengine.schedules.phase import phase_settings
from mmavg.utils.errors import InputError


@HOOKS.register_module()
class SWAPhaseHook(Hook):
    """Hands the learning rate over to the SWA phase, also in a run that began without one.

    Resuming restores the old schedulers' ends and the optimizer's last rate, and leaves an added
    scheduler at iteration 0. This puts both right before the first iteration. It then sets
    the rate before every iteration, since some toolboxes (MMYOLO) schedule it from a hook.
    """

    priority = 'HIGH'

    def __init__(self) -> None:
        let_mmengine_load_its_checkpoints()

    def before_run(self, runner: Runner) -> None:
        if not any(isinstance(hook, _LastWord) for hook in runner.hooks):
            runner.register_hook(_LastWord())

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: object = None) -> None:
        _set_rates(runner, batch_idx)

    def before_train(self, runner: Runner) -> None:
        schedulers = all_schedulers(runner)
        for phase in (each for each in schedulers if isinstance(each, PhaseLR)):
            for other in schedulers:
                if other.optimizer is phase.optimizer and not isinstance(other, PhaseLR):
                    other.end = min(other.end, phase.begin_epoch if other.by_epoch else phase.begin)
            # By the epoch, since the epoch length changes with the world size.
            phase.seek(runner.epoch * phase.epoch_length)


class _LastWord(Hook):
    """Sets the phase's rate again, after every other hook."""

    priority = 'LOWEST'

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: object = None) -> None:
        _set_rates(runner, batch_idx)


def _set_rates(runner: Runner, batch_idx: int) -> None:
    for phase in (each for each in all_schedulers(runner) if isinstance(each, PhaseLR)):
        before = runner.optim_wrapper.get_lr()
        phase.seek(runner.epoch * phase.epoch_length + batch_idx)
        if (rates := runner.optim_wrapper.get_lr()) != before:
            for name, values in rates.items():  # The other rate has been noted for the log.
                runner.message_hub.update_scalar(f'train/{name}', values[0])


class SamePhaseHook(Hook):
    """Stops a resume that drops `--swa`, since MMEngine would restore the wrong schedulers."""

    priority = 'HIGHEST'

    def after_load_checkpoint(self, runner: Runner, checkpoint: Checkpoint) -> None:
        saved = saved_settings(checkpoint) if will_resume(runner) else {}
        phase = saved.get('train_cfg') and phase_settings(Config(saved))
        if phase and not phase_settings(runner.cfg):
            raise InputError(
                f'The run was trained with --swa {phase["epochs"]}, so resume it with that flag, '
                'or with a higher number.'
            )
