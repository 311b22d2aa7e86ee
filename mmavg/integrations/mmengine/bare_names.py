"""After `import mmavg`, a config may leave `mmavg.` off the hooks whose names are free."""

from __future__ import annotations

from importlib import import_module
from typing import Callable

from mmengine.registry import HOOKS

_NAMES = ('SWAHook', 'LAWAHook', 'AutoAverageHook', 'AveragedEvalHook')


def reserve_bare_names() -> None:
    """Register builders that import the hooks, and so torch, only when they are called."""
    for name in _NAMES:
        if name not in HOOKS.module_dict:
            HOOKS.register_module(name, module=_builder(name))


def _builder(name: str) -> Callable[..., object]:
    return lambda **arguments: getattr(import_module('mmavg.integrations.mmengine.hooks'), name)(
        **arguments
    )


def claim_bare_name(hook_class: type) -> None:
    """Put a class in its builder's place. A name that another package took stays its owner's."""
    if getattr(HOOKS.module_dict.get(hook_class.__name__), '__module__', None) == __name__:
        HOOKS.register_module(module=hook_class, force=True)
