"""MMEngine as a host, and the hooks that a config names."""

from mmavg.integrations.mmengine.bare_names import claim_bare_name as _claim_bare_name
from mmavg.integrations.mmengine.hooks.auto import AutoAverageHook
from mmavg.integrations.mmengine.hooks.base import AveragingHook
from mmavg.integrations.mmengine.hooks.ema import EMAHook
from mmavg.integrations.mmengine.hooks.evaluation import AveragedEvalHook
from mmavg.integrations.mmengine.hooks.lawa import LAWAHook
from mmavg.integrations.mmengine.hooks.swa import SWAHook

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
