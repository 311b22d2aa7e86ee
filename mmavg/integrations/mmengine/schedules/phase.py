"""Adding an SWA phase to a config."""

from __future__ import annotations

import copy
import math
from fractions import Fraction
from typing import Any, Mapping

from mmengine.config import Config
from mmengine.logging import print_log

from mmavg.checkpoint.config_text import ConfigValues, hook_configs, is_averaging_hook, type_name
from mmavg.utils.errors import InputError, check_between, check_choice, check_int

_POLICIES = {'cyclic': 'CyclicSWALR', 'constant': 'ConstantSWALR'}


def add_swa_phase(
    cfg: Config | ConfigValues,
    epochs: int = 12,
    lr: float | None = None,
    policy: str = 'cyclic',
    *,
    load_from: str | None = None,
) -> Config:
    """Return a copy of an epoch-based config with `epochs` more epochs, whose ends are averaged.

    A phase that the config has already is replaced. If early stopping ends the base schedule, the
    phase begins there, and early stopping does not end the phase.

    The base schedule stays as it was, so RTMDet and YOLOX stop mosaic at the same epoch. Every
    epoch of the phase is validated. If another average has the prefix `swa_`, the phase's is
    `swa_phase_`.

    Args:
        cfg: The config, or its settings.
        epochs: How many epochs the phase has.
        lr: The peak rate, which `auto_scale_lr` scales. The default is the optimizer's own rate
            for SGD, and an eighth of it otherwise. After `hold_lr` it is the rate that was held.
        policy: `'cyclic'` or `'constant'`.
        load_from: Run only the added epochs, from these weights with a fresh optimizer.

    Examples:
        >>> cfg = mmavg.add_swa_phase(mmavg.load_config('config.py'), epochs=12)
        >>> cfg.train_cfg.max_epochs
        18
    """
    check_int('The number of SWA epochs', epochs, 1)
    check_choice('policy', policy, list(_POLICIES))
    cfg = copy.deepcopy(cfg if isinstance(cfg, Config) else Config(cfg))
    _check_epoch_based(cfg)
    old_total = cfg.train_cfg.max_epochs
    base = phase_settings(cfg).get('begin', old_total)
    begin = 0 if load_from else base

    phase = dict(type=f'mmavg.{_POLICIES[policy]}', begin=begin, convert_to_iter_based=True)
    if lr is not None:
        phase['lr'] = check_between('The SWA learning rate', lr, 0)
    old: Any = cfg.get('param_scheduler')
    if is_per_optimizer(old):
        cfg.param_scheduler = {name: _extended(each, begin, phase) for name, each in old.items()}
    else:
        cfg.param_scheduler = _extended(old, begin, phase)

    cfg.train_cfg.max_epochs = begin + epochs
    earlier = [each for each in cfg.train_cfg.get('dynamic_intervals') or () if each[0] <= begin]
    cfg.train_cfg.dynamic_intervals = [*earlier, (begin + 1, 1)]
    if load_from:
        cfg.train_cfg.val_begin = 1
        cfg.load_from, cfg.resume = str(load_from), False

    cfg.default_hooks = cfg.get('default_hooks') or {}
    for hook in hook_configs(cfg):
        _keep_timing(hook, old_total, base + epochs, skipped=base - begin)
    _add_hooks(cfg, begin)
    return cfg


def phase_settings(cfg: Config) -> ConfigValues:
    """Read `begin`, `epochs`, `lr` and `policy` of a config's SWA phase; empty without one."""
    schedulers: Any = cfg.get('param_scheduler')
    if is_per_optimizer(schedulers):
        schedulers = next(iter(schedulers.values()), None)
    for scheduler in as_list(schedulers):
        for policy, name in _POLICIES.items():
            if type_name(scheduler) == name:
                begin = scheduler.get('begin', 0)
                epochs = cfg.train_cfg.max_epochs - begin
                return dict(begin=begin, epochs=epochs, lr=scheduler.get('lr'), policy=policy)
    return {}


def _check_epoch_based(cfg: Config) -> None:
    """Refuse a config that has no epochs, and say how to average it instead."""
    loop = cfg.get('train_cfg')
    if not loop:
        raise InputError('An SWA phase needs a config with train_cfg.')
    if loop.get('max_epochs') is None or type_name(loop) == 'IterBasedTrainLoop':
        interval = max(1, loop.get('max_iters', 48000) // 48)
        raise InputError(
            'An SWA phase needs an epoch-based config. To average this one, pass --average, or '
            'write in a child config: default_hooks = '
            f"dict(swa=dict(type='mmavg.SWAHook', by_epoch=False, begin=0.75, interval={interval}))"
        )


def is_per_optimizer(schedulers: object) -> bool:
    """Tell whether `param_scheduler` has an entry for each of several optimizers."""
    return isinstance(schedulers, Mapping) and 'type' not in schedulers


def as_list(schedulers: Any) -> list[Any]:
    """Turn the settings of none, one or several schedulers into a list."""
    return [schedulers] if isinstance(schedulers, Mapping) else list(schedulers or ())


def _extended(schedulers: Any, begin: int, phase: ConfigValues) -> list[ConfigValues]:
    """End the schedulers at `begin`, and add the phase's.

    The phase comes last, since MMEngine restores the others' state by position.
    """
    if begin == 0:
        return [dict(phase)]
    kept = []
    for scheduler in as_list(schedulers):
        if type_name(scheduler) in _POLICIES.values():
            continue
        if type_name(scheduler) == 'OneCycleLR':  # It overwrites the groups' initial rates.
            phase = {
                **phase,
                'reference_lr': scheduler['eta_max'] / scheduler.get('div_factor', 25),
            }
        # An open end would follow the longer run, and stretch the base schedule.
        if 'end' in scheduler:
            kept.append(scheduler)
        elif scheduler.get('by_epoch', True):
            scheduler['end'] = begin  # In place: unpacking would import a lazy config's types.
            kept.append(scheduler)
        else:
            wrapper = dict(type='mmavg.EndAtEpoch', end=begin, convert_to_iter_based=True)
            kept.append({**wrapper, 'scheduler': scheduler})
    return [*kept, dict(phase)]


def _keep_timing(hook: ConfigValues, old_total: int, new_total: int, skipped: int) -> None:
    """Keep a hook's events where they were, though the end moves or the start is `skipped`."""
    name = type_name(hook)
    if name == 'YOLOXModeSwitchHook':
        hook['num_last_epochs'] = hook.get('num_last_epochs', 15) + new_total - old_total
    elif name == 'PipelineSwitchHook':
        hook['switch_epoch'] = max(0, hook['switch_epoch'] - skipped)
    elif skipped and (name == 'EMAHook' or is_averaging_hook(hook)):
        for key in ('begin', 'begin_iter', 'begin_epoch'):
            hook.pop(key, None)
    elif is_averaging_hook(hook) and isinstance(hook.get('begin'), float):
        epochs = Fraction(str(hook['begin'])) * old_total
        by_epoch = hook.get('by_epoch', name != 'EMAHook')
        # Just above the exact share, so that rounding it down gives the same iteration.
        hook['begin'] = math.floor(epochs) if by_epoch else float(epochs / new_total) * (1 + 1e-12)


def _add_hooks(cfg: Config, begin: int) -> None:
    """Add the hook that averages the phase, and the one that starts it."""
    hooks = cfg.default_hooks
    swa = hooks.pop('swa', None) or {}
    if 'type' in swa and type_name(swa) != 'SWAHook':
        hooks['before_swa'], swa = swa, {}
    for key in ('by_epoch', 'interval', 'swa_interval'):
        swa.pop(key, None)
    taken = {hook.get('prefix', 'swa_') for hook in hook_configs(cfg) if is_averaging_hook(hook)}
    if swa.get('prefix', 'swa_') in taken:
        swa['prefix'] = 'swa_phase_'
        print_log("Another hook has the prefix swa_, so the phase's is swa_phase_.", 'current')
    hooks['swa'] = {**swa, 'type': 'mmavg.SWAHook', 'begin': begin}
    hooks['swa_phase'] = dict(type='mmavg.SWAPhaseHook')
