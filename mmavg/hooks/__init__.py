"""The averaging hooks."""

from mmengine.registry import HOOKS as _ROOT_HOOKS

from mmavg.hooks.ema import EMAHook
from mmavg.hooks.evaluation import AveragedEvalHook
from mmavg.hooks.lawa import LAWAHook
from mmavg.hooks.swa import SWAHook

# A bare name that is taken stays its owner's, as EMAHook stays MMEngine's.
for _hook in (SWAHook, LAWAHook, AveragedEvalHook):
    if _hook.__name__ not in _ROOT_HOOKS.module_dict:
        _ROOT_HOOKS.register_module(module=_hook)

__all__ = ['AveragedEvalHook', 'EMAHook', 'LAWAHook', 'SWAHook']
