"""The objects that a checkpoint may hold, and loading that is limited to them."""

from __future__ import annotations

import codecs
import pickle
from collections import Counter
from importlib import import_module
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
import torch
from mmengine.logging import HistoryBuffer
from torch._weights_only_unpickler import _get_allowed_globals

# Bound here because `guarded_checkpoint_loading` replaces `torch.load` while MMEngine loads.
from torch.serialization import load as torch_load

_HAS_NAMED_SAFE_GLOBALS = torch.__version__ >= '2.6'


class ForbiddenObjectsError(pickle.UnpicklingError):
    def __init__(self, names: list[str]) -> None:
        super().__init__(', '.join(sorted(names)))


def _statistics_method(owner: Any, name: str) -> Any:
    """Stand in for `getattr`, which would let a file reach any code."""
    if owner is HistoryBuffer and name in ('min', 'max', 'mean', 'current'):
        return getattr(HistoryBuffer, name)
    raise ForbiddenObjectsError([f'{getattr(owner, "__name__", type(owner).__name__)}.{name}'])


def _mmengine_globals() -> dict[str, Any]:
    numpy_1 = np.__version__.startswith('1.')
    multiarray = import_module('numpy.core.multiarray' if numpy_1 else 'numpy._core.multiarray')
    allowed = {
        'builtins.getattr': _statistics_method,
        'mmengine.logging.history_buffer.HistoryBuffer': HistoryBuffer,
        'mmengine.config.config.ConfigDict': dict,
        'numpy.ndarray': np.ndarray,
        'numpy.dtype': np.dtype,
    }
    for core in ('core', '_core'):
        for function in ('_reconstruct', 'scalar'):
            allowed[f'numpy.{core}.multiarray.{function}'] = getattr(multiarray, function)
    for code in '?bhilqBHILQefdSU':
        dtype_class = type(np.dtype(code))
        allowed[f'{dtype_class.__module__}.{dtype_class.__name__}'] = dtype_class
    return allowed


def register_safe_globals() -> None:
    if _HAS_NAMED_SAFE_GLOBALS:
        named = [(value, name) for name, value in _mmengine_globals().items()]
        torch.serialization.add_safe_globals(list(named))


def _allow_list_pickle(forbidden: list[str]) -> Any:
    """A pickle module for torch before 2.6, whose `weights_only` takes no further names."""
    allowed = {
        **_get_allowed_globals(),
        **_mmengine_globals(),
        **{str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)},
        'collections.Counter': Counter,
        'builtins.set': set,
        'torch.device': torch.device,
        '_codecs.encode': codecs.encode,
    }

    class Inert(dict):
        """Takes a forbidden object's place, so that one pass finds all their names."""

        def __init__(self, *args: Any) -> None:
            pass

        def __setstate__(self, state: Any) -> None:
            pass

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            path = f'{module.replace("__builtin__", "builtins")}.{name}'
            if path not in allowed and path not in forbidden:
                forbidden.append(path)
            return allowed.get(path, Inert)

    def load(stream: IO[bytes], **kwargs: Any) -> Any:
        return Unpickler(stream, **kwargs).load()

    return SimpleNamespace(__name__='allow_list_pickle', Unpickler=Unpickler, load=load)


def load_restricted(source: Any, **kwargs: Any) -> Any:
    if _HAS_NAMED_SAFE_GLOBALS:
        register_safe_globals()
        try:
            return torch_load(source, weights_only=True, **kwargs)
        except pickle.UnpicklingError as error:
            reason = error.__context__ or error
            if isinstance(reason, ForbiddenObjectsError):
                raise reason from None
            if 'GLOBAL' not in str(reason):
                raise pickle.UnpicklingError(str(reason)) from None
            raise ForbiddenObjectsError(_forbidden_names(source, str(reason))) from None

    forbidden: list[str] = []
    try:
        loaded = torch_load(
            source, pickle_module=_allow_list_pickle(forbidden), weights_only=False, **kwargs
        )
    except Exception:
        if not forbidden:
            raise
    if forbidden:
        raise ForbiddenObjectsError(forbidden)
    return loaded


def _forbidden_names(source: Any, first_refusal: str) -> list[str]:
    try:
        return torch.serialization.get_unsafe_globals_in_checkpoint(source)
    except (ValueError, RuntimeError):  # It lists zip files only.
        return [first_refusal.partition('GLOBAL ')[2].split()[0]]
