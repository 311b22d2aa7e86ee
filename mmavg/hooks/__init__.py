"""MMEngine as a host, and the hooks that a config names."""

from mmavg.bare_names import claim_bare_name as _claim_bare_name
from mmavg.hooks.auto import AutoAverageHook
from mmavg.hooks.base import AveragingHook
from mmavg.hooks.ema import EMAHook
from mmavg.hooks.evaluation import AveragedEvalHook
from mmavg.hooks.lawa import LAWAHook
from mmavg.hooks.swa import SWAHook

for _hook in (SWAHook, LAWAHook, AutoAverageHook, AveragedEvalHook):
    _claim_bare_name(_hook)

__all__ = [
    'AutoAverageHook',
    'AveragedEvalHook',
    'AveragingHook',
    'EMAHook',
    'LAWAHook',
    'SWAHook',
]
