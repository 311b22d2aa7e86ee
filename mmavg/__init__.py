"""Weight averaging for MMDetection, MMEngine, Lightning, the Trainer and loops of your own.

`__init__.pyi` lists the public names. Each is imported on first use, so that `mmavg --help` need
not wait for torch.
"""

import sys as _sys
from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec

import lazy_loader as _lazy_loader

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)

if _find_spec('mmengine') is not None:
    _import_module('mmavg.integrations.mmengine.bare_names').reserve_bare_names()
    if 'torch' in _sys.modules:
        _import_module('mmavg.integrations.mmengine.hooks')
        _import_module('mmavg.integrations.mmengine.schedules')
else:
    # `help` and `import *` fetch every listed name. These still say what to install when asked for.
    _NEED_MMENGINE = (
        'compat',
        'registry',
        'build_runner',
        'load_config',
        'add_swa_phase',
        'hold_lr',
    )
    __all__ = [
        name for name in __all__ if name not in _NEED_MMENGINE and not name.endswith(('Hook', 'LR'))
    ]
    __dir__ = __all__.copy
