"""Keeping the learning rate constant after its warm-up, so that the average replaces the decay."""

from __future__ import annotations

import copy
from contextlib import ExitStack
from typing import Any, Mapping

from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmavg.checkpoint.config_text import ConfigValues, saved_settings
from mmavg.checkpoint.format import Checkpoint
from mmavg.integrations.mmengine import runner_state
from mmavg.integrations.mmengine.config import add_auto_average
from mmavg.integrations.mmengine.internals import will_resume
from mmavg.integrations.mmengine.phase_lr import PhaseLR
from mmavg.integrations.mmengine.registry import HOOKS
from mmavg.training.learning_rate import constant_lr, constant_lr_state_of
from mmavg.utils.errors import check_fraction
from mmavg.workdir.earlier_releases import constant_lr_state, fraction_held_by_config

_STATE_KEY = 'mmavg_constant_lr'  # In a checkpoint's meta.
_FLAG = '--hold-fraction {}'


def hold_lr(cfg: Config | ConfigValues, fraction: float | None = None) -> Config:
    """Copy a config as `--hold-lr` trains it: averaged, and with no decay after the warm-up.

    An SWA phase and the schedules of other values stay.

    It works with any scheduler, and with a hook that sets the rate. The log shows the rate that was
    used. A resume that adds, changes or drops it is refused.

    Args:
        cfg: The config, or its settings.
        fraction: The share of the highest rate to hold. The default is half, or what the config or
            a resumed run has already.

    Examples:
        >>> cfg = mmavg.hold_lr(mmavg.load_config('config.py'), fraction=0.25)
        >>> cfg.default_hooks.constant_lr.hold_lr
        0.25
    """
    cfg = copy.deepcopy(cfg if isinstance(cfg, Config) else Config(cfg))
    add_auto_average(cfg)
    share = True if fraction is None else check_fraction('The fraction to hold', fraction)
    if held := fraction_held_by_config(cfg):
        constant_lr(share, {'held': held}, _FLAG)
    elif fraction is not None or 'constant_lr' not in cfg.default_hooks:
        cfg.default_hooks.constant_lr = dict(type='mmavg.ConstantLRHook', hold_lr=share)
    return cfg


@HOOKS.register_module()
class ConstantLRHook(Hook):
    """What `hold_lr` adds to a config. The schedulers go on, but only their peak is used."""

    priority = 20  # After the toolboxes' hooks that set a rate, and before SWAPhaseHook.

    def __init__(self, hold_lr: bool | float = True) -> None:
        self.hold_lr = hold_lr
        self._constant = constant_lr(hold_lr)
        self._loaded: Mapping[str, Any] | None = None
        self._step_hooks = ExitStack()

    def after_load_checkpoint(self, runner: Runner, checkpoint: Checkpoint) -> None:
        """Keep the checkpoint's state until the training begins."""
        self._loaded = _state_in(checkpoint)
        is_scaled = self._loaded and self._loaded['held'] and self._loaded['factor'] == 1
        if is_scaled and will_resume(runner) and runner.param_schedulers:
            _keep_those_saved(runner.param_schedulers, checkpoint.get('param_schedulers'))

    def before_train(self, runner: Runner) -> None:
        """Resume that state, and hold the rate before each optimizer step."""
        if runner.iter > 0 and self._loaded:
            self._constant, self._loaded = constant_lr(self.hold_lr, self._loaded, _FLAG), None
        if self._constant is not None:
            self._constant.note_bases(runner_state.optim_wrappers(runner))
        for phase in runner_state.phases(runner):
            phase.follow_constant(self._constant)
        for optimizer in runner_state.optimizers(runner):  # A later hook may set a rate too.
            handle = optimizer.register_step_pre_hook(lambda *_: self._hold(runner))
            self._step_hooks.callback(handle.remove)

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: object = None) -> None:
        """Hold the rate, and have the log show it."""
        # An SWA phase may start from the rate before it.
        phase_begins = runner.epoch == runner_state.phase_begin(runner) and batch_idx == 0
        self._hold(runner, or_phase_begins=phase_begins)
        for name, rates in runner.optim_wrapper.get_lr().items():
            runner.message_hub.update_scalar(f'train/{name}', rates[0])

    def _hold(self, runner: Runner, or_phase_begins: bool = False) -> None:
        phase_begin = runner_state.phase_begin(runner)
        is_before_the_phase = phase_begin is None or runner.epoch < phase_begin
        if self._constant is not None and (is_before_the_phase or or_phase_begins):
            self._constant.hold(runner_state.optim_wrappers(runner))

    def after_train_iter(self, runner: Runner, *args: object, **kwargs: object) -> None:
        """Give the schedulers their own rate back."""
        if self._constant is not None:
            self._constant.release()

    def before_save_checkpoint(self, runner: Runner, checkpoint: Checkpoint) -> None:
        """Save the fraction and the peaks."""
        checkpoint['meta'][_STATE_KEY] = constant_lr_state_of(self._constant)

    def after_train(self, runner: Runner) -> None:
        """Leave the optimizers alone again."""
        self._step_hooks.close()


def check_resumed_schedule(runner: Runner, checkpoint: Checkpoint) -> None:
    """Stop a resume that adds, changes or drops the constant rate."""
    hook = next((each for each in runner.hooks if isinstance(each, ConstantLRHook)), None)
    wanted = hook.hold_lr if hook else fraction_held_by_config(runner.cfg) or False
    constant_lr(wanted, _state_in(checkpoint), _FLAG)


def _state_in(checkpoint: Checkpoint) -> Mapping[str, Any] | None:
    """Read a checkpoint's constant rate. None if it does not tell how it was trained."""
    if state := (checkpoint.get('meta') or {}).get(_STATE_KEY):
        return constant_lr_state(state)
    settings = saved_settings(checkpoint)
    return constant_lr_state({'held': fraction_held_by_config(settings)}) if settings else None


def _keep_those_saved(schedulers: Any, states: Any) -> None:
    """Drop the schedulers that a checkpoint has no state for.

    MMEngine restores schedulers by position, and a run of release 0.1 saved no decay.
    """
    if isinstance(schedulers, dict):
        for name, own in schedulers.items():
            _keep_those_saved(own, (states or {}).get(name))
        return
    waiting, kept = [each for each in states or () if 'begin_epoch' not in each], []  # No phase.
    if len(waiting) >= len([each for each in schedulers if not isinstance(each, PhaseLR)]):
        return
    for scheduler in schedulers:
        own, saved = scheduler.state_dict(), waiting[0] if waiting else {}
        is_next = own.keys() == saved.keys() and own['param_name'] == saved['param_name']
        if is_next or isinstance(scheduler, PhaseLR):
            kept.append(scheduler)
        if is_next:
            waiting = waiting[1:]
    schedulers[:] = kept
