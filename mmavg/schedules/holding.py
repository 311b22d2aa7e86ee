"""Holding a config's learning rate after its warm-up, so that the average replaces the decay."""

from __future__ import annotations

import re
from typing import Any, Mapping

from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.logging import print_log
from mmengine.runner import Runner

from mmavg.checkpoint.config_text import Settings, parse_settings, type_name
from mmavg.checkpoint.format import Checkpoint
from mmavg.compat import runners
from mmavg.errors import InputError
from mmavg.schedules.phase import as_list, is_per_optimizer

# In the config, and so in every checkpoint of the run.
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


def hold_learning_rate(cfg: Config) -> None:
    """What `--hold-lr` does. Warm-ups, an SWA phase and schedules of other values stay."""
    stepper = (cfg.get('default_hooks') or {}).get('param_scheduler') or {}
    if 'type' in stepper and type_name(stepper) != 'ParamSchedulerHook':
        raise InputError(
            f'--hold-lr cannot change the rates that {type_name(stepper)} sets. {_BY_HAND}'
        )
    old: Any = cfg.get('param_scheduler')
    wrapper = cfg.get('optim_wrapper') or {}
    if is_per_optimizer(old):
        cfg.param_scheduler = {
            name: _without_decay(each, wrapper.get(name) or {}) for name, each in old.items()
        }
    else:
        cfg.param_scheduler = _without_decay(old, wrapper) or None
    cfg[_MARK] = True


def _without_decay(schedulers: Any, wrapper: Settings) -> list[Settings]:
    lr = (wrapper.get('optimizer') or {}).get('lr')
    kept = []
    for scheduler in as_list(schedulers):
        if _is_decay(scheduler, lr):
            print_log(f'--hold-lr leaves out {type_name(scheduler)}.', 'current')
        else:
            kept.append(scheduler)
    return kept


def _is_decay(scheduler: Mapping[str, Any], lr: float | None) -> bool:
    name = type_name(scheduler)
    if name == 'EndAtEpoch':
        return _is_decay(scheduler['scheduler'], lr)
    sets_another_value = name.endswith(('Momentum', 'WeightDecay'))
    if sets_another_value or scheduler.get('param_name', 'lr') != 'lr':
        return False
    if name.endswith(('SWALR', 'WarmupLR')):
        return False
    shape = re.sub('(LR|LRRatio|ParamScheduler)$', '', name)
    if shape == 'Linear':
        return scheduler.get('start_factor', 1 / 3) >= scheduler.get('end_factor', 1)
    if shape == 'Constant':  # A warm-up comes first, and ends.
        return scheduler.get('begin', 0) > 0 or 'end' not in scheduler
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
    """Stops a resume that adds or drops `--hold-lr`.

    MMEngine restores schedulers by position, so a decay would start late, or a low rate be held.
    """

    priority = 'HIGHEST'

    def after_load_checkpoint(self, runner: Runner, checkpoint: Checkpoint) -> None:
        text = (checkpoint.get('meta') or {}).get('cfg') if runners.will_resume(runner) else None
        saved = parse_settings(text) if isinstance(text, str) else {}
        if saved and bool(saved.get(_MARK)) != bool(runner.cfg.get(_MARK)):
            how = 'with' if saved.get(_MARK) else 'without'
            raise InputError(
                f'The run was trained {how} --hold-lr, so resume it {how} that flag. To change the '
                'schedule, start from its weights: --cfg-options load_from=CKPT, in a new work dir.'
            )
