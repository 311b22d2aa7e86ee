"""Weight averaging for MMDetection, MMEngine, Lightning, the Trainer and loops of your own.

Names are imported on first use, so that `mmavg --help` need not wait for torch.
"""

import sys as _sys
from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec
from typing import TYPE_CHECKING as _TYPE_CHECKING

from mmavg.errors import InputError
from mmavg.errors import install_hint as _install_hint
from mmavg.version import __version__

if _TYPE_CHECKING:
    from mmavg.averaging.memory import WeightMemory
    from mmavg.averaging.methods import Exponential, Method, Power, Uniform
    from mmavg.averaging.model import AveragedModel
    from mmavg.averaging.window import Window
    from mmavg.building import build_runner, load_config
    from mmavg.hooks import (
        AutoAverageHook,
        AveragedEvalHook,
        AveragingHook,
        EMAHook,
        LAWAHook,
        SWAHook,
    )
    from mmavg.offline.average import average
    from mmavg.offline.compare import compare
    from mmavg.offline.export import export
    from mmavg.offline.report import report
    from mmavg.offline.search import search
    from mmavg.run.averager import Averager
    from mmavg.schedules import ConstantSWALR, CyclicSWALR, SWAPhaseHook, add_swa_phase, hold_lr

_HOMES = {
    'averaging.memory': 'WeightMemory',
    'averaging.methods': 'Exponential Method Power Uniform',
    'averaging.model': 'AveragedModel',
    'averaging.window': 'Window',
    'building': 'build_runner load_config',
    'hooks': 'AutoAverageHook AveragedEvalHook AveragingHook EMAHook LAWAHook SWAHook',
    'schedules': 'ConstantSWALR CyclicSWALR SWAPhaseHook add_swa_phase hold_lr',
    'run.averager': 'Averager',
    **{f'offline.{name}': name for name in ('average', 'compare', 'export', 'report', 'search')},
}
_NEED_MMENGINE = ('building', 'hooks', 'schedules', 'offline.compare')
__all__ = [
    'AutoAverageHook',
    'AveragedEvalHook',
    'AveragedModel',
    'Averager',
    'AveragingHook',
    'ConstantSWALR',
    'CyclicSWALR',
    'EMAHook',
    'Exponential',
    'InputError',
    'LAWAHook',
    'Method',
    'Power',
    'SWAHook',
    'SWAPhaseHook',
    'Uniform',
    'WeightMemory',
    'Window',
    '__version__',
    'add_swa_phase',
    'average',
    'build_runner',
    'compare',
    'export',
    'hold_lr',
    'load_config',
    'report',
    'search',
]
# Three distributions provide mmengine, so setup.py requires none, and it may be missing.
_HAS_MMENGINE = _find_spec('mmengine') is not None


def __getattr__(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names.split():
            if home in _NEED_MMENGINE and not _HAS_MMENGINE:
                raise ImportError(_install_hint('mmengine', f'mmavg.{name}'))
            return getattr(_import_module(f'mmavg.{home}'), name)
    if name.isidentifier() and _find_spec(f'mmavg.{name}') is not None and name[0] != '_':
        return _import_module(f'mmavg.{name}')
    raise AttributeError(f"module 'mmavg' has no attribute {name!r}")


if _HAS_MMENGINE:
    from mmavg.bare_names import reserve_bare_names as _reserve_bare_names

    _reserve_bare_names()
    if 'torch' in _sys.modules:
        _import_module('mmavg.hooks')
        _import_module('mmavg.schedules')
