"""Checks of hook arguments that need no runner."""

from __future__ import annotations

import difflib
import inspect
from typing import Any, Collection, Iterable, Mapping

import torch

from mmavg.averaging.methods import Method
from mmavg.checkpoint.config_text import type_name
from mmavg.integrations.mmengine.registry import METHODS
from mmavg.utils.errors import InputError

# With any of these, a hook samples as they and their fixed defaults say. A write-back counts, since
# its timing changes the training itself.
_TIMING = ('by_epoch', 'begin', 'interval')


def leaves_timing_open(given: Mapping[str, object]) -> bool:
    """Tell whether the arguments leave it to the hook when to sample."""
    return given.keys().isdisjoint(_TIMING) and not given.get('write_back')


def refuse_unknown(hook_class: type, unknown: Iterable[str]) -> None:
    """Refuse an argument that the hook does not have, and suggest the nearest."""
    for name in unknown:
        known = {
            parameter.name
            for base in hook_class.__mro__
            if '__init__' in vars(base)
            for parameter in inspect.signature(vars(base)['__init__']).parameters.values()
            if parameter.kind is parameter.KEYWORD_ONLY
        }
        close = difflib.get_close_matches(name, known, n=1)
        remedy = f'Did you mean {close[0]}?' if close else f'It takes {", ".join(sorted(known))}.'
        raise InputError(f'{hook_class.__name__} has no argument {name!r}. {remedy}')


def refuse_together(given: Collection[str], *spellings: str) -> None:
    """Refuse two arguments that set the same thing."""
    both = [name for name in spellings if name in given]
    if len(both) > 1:
        raise InputError(f'{" and ".join(both)} set the same thing. Give only one of them.')


def check_device(device: Any) -> Any:
    """Check only a device's spelling, so that a config can be tested without that device."""
    try:
        if device is not None and not isinstance(device, int):
            torch.device(device)
    except (RuntimeError, TypeError):
        raise InputError(f"device must be None or such as 'cpu', not {device!r}.") from None
    return device


def build_method(method: object) -> Method:
    """Return a method as it is, or build it from its config for the `METHODS` registry."""
    if isinstance(method, Mapping):
        settings = {key: value for key, value in method.items() if key != '_scope_'}
        kind = settings.pop('type', None)
        # Not `METHODS.get`, which imports any dotted name. A resumed checkpoint can name a method.
        build = kind if isinstance(kind, type) else METHODS.module_dict.get(type_name(method))
        if not callable(build):
            raise InputError(
                f'There is no method {kind!r}. Use one of {", ".join(METHODS.module_dict)}, or '
                'register yours in mmavg.registry.METHODS and name its module in custom_imports.'
            )
        try:
            method = build(**settings)
        except TypeError as error:
            raise InputError(f'Wrong arguments for the method {kind}: {error}.') from None
    if not isinstance(method, Method):
        raise InputError(
            f"method must be an mmavg.Method or such as dict(type='Uniform'), not {method!r}."
        )
    return method


def refuse_method(shared: dict[str, Any]) -> dict[str, Any]:
    """Refuse `method` among the arguments of a hook that has its own, and return them."""
    if 'method' in shared:
        raise InputError("This hook has its own method. For another, use 'mmavg.AveragingHook'.")
    return shared
