"""Holding a config's learning rate after its warm-up, so that the average replaces the decay."""

from __future__ import annotations

import copy
import math
import re
from typing import Any, Mapping

from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.logging import print_log
from mmengine.runner import Runner

from mmavg.checkpoint.config_text import Settings, parse_settings, type_name
from mmavg.checkpoint.format import Checkpoint
from mmavg.integrations.mmengine import internals
from mmavg.integrations.mmengine.config import add_auto_average
from mmavg.integrations.mmengine.schedules.phase import as_list, is_per_optimizer, phase_settings
from mmavg.training.constant_lr import DEFAULT_FRACTION
from mmavg.utils.errors import InputError, check_fraction

# In the config, and so in every checkpoint of the run: the fraction that is held, or True for 1.
_MARK = 'lr_is_held'
_DECAYS = {
    'CosineAnnealing',
    'CosineRestart',
    'Exponential',
    'MultiStep',
    'Poly',
    'ReduceOnPlateau',
    'Step',
}
_BY_HAND = 'Take the decay out of the config yourself, and pass --average in place of --hold-lr.'


def hold_lr(cfg: Config | Settings, fraction: float | None = None) -> Config:
    """A copy of the config as `--hold-lr` trains it: averaged, and with no decay after the warm-up.

    An SWA phase and the schedules of other values stay.

    Args:
        fraction: The share of the config's highest rate to hold. The default is half, or what a
            config that is held already has.
    """
    cfg = copy.deepcopy(cfg if isinstance(cfg, Config) else Config(cfg))
    before = fraction_in(cfg)
    if fraction is None:
        fraction = before or DEFAULT_FRACTION
    fraction = check_fraction('The fraction to hold', fraction)
    stepper = (cfg.get('default_hooks') or {}).get('param_scheduler') or {}
    if 'type' in stepper and type_name(stepper) != 'ParamSchedulerHook':
        raise InputError(
            f'--hold-lr cannot change the rates that {type_name(stepper)} sets. {_BY_HAND}'
        )
    old: Any = cfg.get('param_scheduler')
    wrapper = cfg.get('optim_wrapper') or {}
    scale, loop = fraction / (before or 1), cfg.get('train_cfg') or {}
    if is_per_optimizer(old):
        cfg.param_scheduler = {
            name: _held(each, wrapper.get(name) or {}, scale, loop) for name, each in old.items()
        }
    else:
        cfg.param_scheduler = _held(old, wrapper, scale, loop) or None
    cfg[_MARK] = fraction
    add_auto_average(cfg)
    return cfg


def fraction_in(cfg: Config | Settings) -> float | None:
    """The share of the highest rate that a config holds, if it is held."""
    held = cfg.get(_MARK)
    return float(held) if held and isinstance(held, (int, float)) else None


def fraction_saved_in(checkpoint: Checkpoint) -> float | None:
    return fraction_in(_saved_settings(checkpoint))


def _saved_settings(checkpoint: Checkpoint) -> Settings:
    text = (checkpoint.get('meta') or {}).get('cfg')
    return parse_settings(text) if isinstance(text, str) else {}


def hold_flags(cfg: Config | Settings) -> list[str]:
    """Those that the config was made with."""
    held = fraction_in(cfg)
    if held is None:
        return []
    return ['--hold-lr'] if held == DEFAULT_FRACTION else ['--hold-fraction', f'{held}']


def _held(schedulers: Any, wrapper: Settings, scale: float, loop: Settings) -> list[Settings]:
    """The schedulers that stay. The optimizer's rate becomes the highest that the rest allow."""
    # Several optimizers may share one list of schedulers.
    wrappers = [each for each in (wrapper, *wrapper.values()) if isinstance(each, Mapping)]
    optimizers = [each['optimizer'] for each in wrappers if each.get('optimizer')]
    kept = []
    for scheduler in as_list(schedulers):
        if _is_decay(scheduler, optimizers[0].get('lr') if optimizers else None, loop):
            print_log(f'--hold-lr leaves out {type_name(scheduler)}.', 'current')
            scale *= _first_factor(scheduler)
        else:
            kept.append(scheduler)
    for optimizer in (optimizers or [{}]) if scale != 1 else ():
        if 'lr' not in optimizer:
            raise InputError('To hold a part of the rate, set lr in optim_wrapper.optimizer.')
        optimizer['lr'] *= scale
    return kept


def _shape(scheduler: Mapping[str, Any]) -> str:
    return re.sub('(LR|LRRatio|ParamScheduler)$', '', type_name(scheduler))


def _first_factor(decay: Mapping[str, Any]) -> float:
    """By how much a decay lowers the rate from the very first iteration on."""
    if type_name(decay) == 'EndAtEpoch':
        return _first_factor(decay['scheduler'])
    if decay.get('begin', 0) > 0:
        return 1
    return {
        'Constant': decay.get('factor', 1 / 3),
        'Linear': decay.get('start_factor', 1 / 3),
        'MultiStep': decay.get('gamma', 0.1) ** list(decay.get('milestones', ())).count(0),
        'CosineRestart': min(1, max(decay.get('restart_weights', [1]))),
    }.get(_shape(decay), 1)


def _is_decay(scheduler: Mapping[str, Any], lr: float | None, loop: Settings) -> bool:
    name = type_name(scheduler)
    if name == 'EndAtEpoch':
        return _is_decay(scheduler['scheduler'], lr, loop)
    sets_another_value = name.endswith(('Momentum', 'WeightDecay'))
    if sets_another_value or scheduler.get('param_name', 'lr') != 'lr':
        return False
    if name.endswith(('SWALR', 'WarmupLR')):
        return False
    shape = _shape(scheduler)
    if shape == 'Linear':
        return scheduler.get('start_factor', 1 / 3) >= scheduler.get('end_factor', 1)
    if shape == 'Constant':  # A warm-up comes first, and ends before the run does.
        length = loop.get('max_epochs' if scheduler.get('by_epoch', True) else 'max_iters')
        return scheduler.get('begin', 0) > 0 or scheduler.get('end', math.inf) >= (
            length or math.inf
        )
    if shape not in _DECAYS or _rises(scheduler, lr):
        raise InputError(f'--hold-lr cannot tell which rate of {name} to hold. {_BY_HAND}')
    return True


def _rises(scheduler: Mapping[str, Any], lr: float | None) -> bool:
    """A cosine towards a higher rate is the first half of a cycle, as in MMDetection3D."""
    factors = [scheduler.get('gamma'), scheduler.get('eta_min_ratio')]
    if lr:
        factors.append((scheduler.get('eta_min') or 0) / lr)
    return any(factor is not None and factor > 1 for factor in factors)


class SameScheduleHook(Hook):
    """Stops a resume that adds or drops `--hold-lr`, or that drops `--swa`.

    MMEngine restores schedulers by position, so a decay would start late, or a low rate be held.
    """

    priority = 'HIGHEST'

    def after_load_checkpoint(self, runner: Runner, checkpoint: Checkpoint) -> None:
        saved = _saved_settings(checkpoint) if internals.will_resume(runner) else {}
        flags = hold_flags(saved)
        if saved and flags != hold_flags(runner.cfg):
            how = 'with' if flags else 'without'
            raise InputError(
                f'The run was trained {how} {" ".join(flags) or "--hold-lr"}, so resume it {how} '
                'that flag. To change the schedule, start from its weights: --cfg-options '
                'load_from=CKPT, in a new work dir.'
            )
        phase = saved.get('train_cfg') and phase_settings(Config(saved))
        if phase and not phase_settings(runner.cfg):
            raise InputError(
                f'The run was trained with --swa {phase["epochs"]}, so resume it with that flag, '
                'or with a higher number.'
            )
