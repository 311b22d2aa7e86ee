"""Weight averaging for MMDetection and any MMEngine project."""

from importlib.util import find_spec as _find_spec
from typing import NoReturn as _NoReturn

from mmavg.averaging.memory import WeightMemory
from mmavg.averaging.methods import Exponential, Power, Uniform
from mmavg.averaging.model import AveragedModel
from mmavg.averaging.window import Window
from mmavg.requirements import install_hint as _install_hint
from mmavg.version import __version__

__all__ = [
    'AveragedEvalHook',
    'AveragedModel',
    'ConstantSWALR',
    'CyclicSWALR',
    'EMAHook',
    'Exponential',
    'LAWAHook',
    'Power',
    'SWAHook',
    'SWAPhaseHook',
    'Uniform',
    'WeightMemory',
    'Window',
    '__version__',
    'add_swa_phase',
]

# Three distributions provide mmengine, so setup.py requires none, and it may be missing.
if _find_spec('mmengine') is not None:
    from mmavg.hooks import AveragedEvalHook, EMAHook, LAWAHook, SWAHook
    from mmavg.schedules import ConstantSWALR, CyclicSWALR, SWAPhaseHook, add_swa_phase
else:

    def __getattr__(name: str) -> _NoReturn:
        if name in __all__:
            raise ImportError(_install_hint('mmengine', f'mmavg.{name}'))
        raise AttributeError(f"module 'mmavg' has no attribute {name!r}")
