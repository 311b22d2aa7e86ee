"""The objects that a checkpoint may hold, and loading that is limited to them.

Can go when MMEngine's checkpoints hold only what `weights_only` accepts, and torch 2.6 is the
oldest release that mmavg supports.
"""

from __future__ import annotations

import codecs
import collections
import datetime
import pathlib
import pickle
import sys
from contextlib import contextmanager
from importlib import import_module
from types import SimpleNamespace
from typing import IO, Any, Callable, Iterator

import numpy as np
import torch
from torch import serialization
from torch._weights_only_unpickler import _get_allowed_globals

# Bound here because `reading_safely` replaces `torch.load` while MMEngine loads.
from torch.serialization import load as torch_load

from mmavg.utils.unbuilt import Unbuilt, stand_in

_HAS_NAMED_SAFE_GLOBALS = torch.__version__ >= '2.6'
_PLAIN_TYPES = (
    *(set, frozenset, range, slice, complex, bytes, bytearray, collections.Counter),
    *(datetime.date, datetime.datetime, datetime.timedelta, datetime.timezone),
)
# The functions that MMEngine's objects store, which pickle fetches with getattr.
_STORED_FUNCTIONS = {
    'HistoryBuffer': ('min', 'max', 'mean', 'current'),
    'OneCycleParamScheduler': ('_annealing_cos', '_annealing_linear'),
}
_SUBCLASS_BUILDER = 'torch._tensor._rebuild_from_type_v2'
_HOMES = {
    'HistoryBuffer': 'mmengine.logging.history_buffer',
    'OneCycleParamScheduler': 'mmengine.optim.scheduler.param_scheduler',
}


class ForbiddenObjectsError(pickle.UnpicklingError):
    """A file holds objects that are not on the allow-list. The message names them."""

    def __init__(self, names: list[str]) -> None:
        super().__init__(', '.join(sorted(names)))


class TorchScriptError(pickle.UnpicklingError):
    """A file is TorchScript, which `torch.load` would load past any unpickler."""


def _refuse_torchscript(source: Any) -> None:
    """Raise a `TorchScriptError` if the file or stream is a TorchScript program."""
    with serialization._open_file_like(source, 'rb') as stream:
        position = stream.tell()
        if serialization._is_zipfile(stream):
            with serialization._open_zipfile_reader(stream) as archive:
                if serialization._is_torchscript_zip(archive):
                    raise TorchScriptError('it is a TorchScript program')
        stream.seek(position)


def _stored_function(owner: object, name: str) -> object:
    """Stand in for `getattr`, which would let a file reach any code."""
    if isinstance(owner, type) and name in _STORED_FUNCTIONS.get(owner.__name__, ()):
        return getattr(owner, name)
    raise ForbiddenObjectsError([f'{getattr(owner, "__name__", type(owner).__name__)}.{name}'])


def _class_or_stand_in(module: str, name: str) -> type:
    """Return one of MMEngine's classes, or a bare stand-in if MMEngine is not loaded."""
    functions = dict.fromkeys(_STORED_FUNCTIONS[name])
    return getattr(sys.modules.get(module), name, None) or type(name, (), functions)


def _mmengine_globals() -> dict[str, Callable[..., object]]:
    """Map the names that MMEngine's checkpoints refer to, to what they may load as."""
    numpy_1 = np.__version__.startswith('1.')
    multiarray = import_module('numpy.core.multiarray' if numpy_1 else 'numpy._core.multiarray')
    dtypes = [type(np.dtype(code)) for code in '?bhilqBHILQefdSU']
    classes: tuple[Any, ...] = (np.ndarray, np.dtype, *dtypes, *_PLAIN_TYPES)
    allowed: dict[str, Callable[..., object]] = {
        **{f'{each.__module__}.{each.__name__}': each for each in classes},
        **{f'{m}.{name}': _class_or_stand_in(m, name) for name, m in _HOMES.items()},
        'torch.torch_version.TorchVersion': str,
        'builtins.getattr': _stored_function,
        'mmengine.config.config.ConfigDict': dict,  # Torch fills no subclass of dict.
    }
    for core in ('core', '_core'):
        for function in ('_reconstruct', 'scalar'):
            allowed[f'numpy.{core}.multiarray.{function}'] = getattr(multiarray, function)
    for pure in (pathlib.PurePosixPath, pathlib.PureWindowsPath):
        concrete = type(pathlib.Path()) if isinstance(pathlib.Path(), pure) else pure
        for module in ('pathlib', 'pathlib._local'):
            allowed[f'{module}.{pure.__name__}'] = pure
            allowed[f'{module}.{pure.__name__[4:]}'] = concrete
    return allowed


def _name_of(entry: Any) -> str:
    return entry[1] if isinstance(entry, tuple) else f'{entry.__module__}.{entry.__qualname__}'


def _set_safe_globals(entries: list[Any]) -> None:
    serialization.clear_safe_globals()
    serialization.add_safe_globals(entries)


def allow_mmengine_objects() -> None:
    """Add them to the list that every `torch.load(weights_only=True)` of this process allows."""
    if _HAS_NAMED_SAFE_GLOBALS:
        ours = _mmengine_globals()
        # Of two entries with one name, torch would pick either.
        others = [each for each in serialization.get_safe_globals() if _name_of(each) not in ours]
        _set_safe_globals([*others, *((value, name) for name, value in ours.items())])


@contextmanager
def mmengine_objects_allowed() -> Iterator[None]:
    """Allow MMEngine's objects in `torch.load(weights_only=True)` within the block."""
    if not _HAS_NAMED_SAFE_GLOBALS:
        yield
        return
    before = serialization.get_safe_globals()
    allow_mmengine_objects()
    try:
        yield
    finally:
        _set_safe_globals(before)


def _unless_a_stand_in(build: Callable[..., object]) -> Callable[..., object]:
    """Leave a tensor unbuilt whose class is not allowed, such as a quantised one."""

    def build_allowed(function: object, kind: type, *arguments: object) -> object:
        return kind() if issubclass(kind, Unbuilt) else build(function, kind, *arguments)

    return build_allowed


def _allow_list_pickle(forbidden: list[str]) -> SimpleNamespace:
    """Make a pickle module that runs only the allow-list, on any release of torch."""
    allowed = {
        **_get_allowed_globals(),
        **_mmengine_globals(),
        **{str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)},
        'builtins.xrange': range,
        'torch.device': torch.device,
        '_codecs.encode': codecs.encode,
    }
    allowed[_SUBCLASS_BUILDER] = _unless_a_stand_in(allowed[_SUBCLASS_BUILDER])

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            path = f'{module.replace("__builtin__", "builtins")}.{name}'
            if path not in allowed and path not in forbidden:
                forbidden.append(path)
            return allowed.get(path) or stand_in(module, name)

    def load(stream: IO[bytes], **kwargs: Any) -> Any:
        return Unpickler(stream, **kwargs).load()

    return SimpleNamespace(__name__='allow_list_pickle', Unpickler=Unpickler, load=load)


def load_unrestricted(source: Any, **kwargs: Any) -> Any:
    """Load any objects, which runs any code that the file holds."""
    return torch_load(source, weights_only=False, **kwargs)


def load_restricted(source: Any, **kwargs: Any) -> Any:
    """Load a file, and refuse it if it holds objects that are not on the allow-list."""
    _refuse_torchscript(source)
    if _HAS_NAMED_SAFE_GLOBALS:
        with mmengine_objects_allowed():
            return _load_weights_only(source, **kwargs)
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


def load_without_objects(source: Any, **kwargs: Any) -> Any:
    """Load a file, with a stand-in for each object that is not on the allow-list."""
    _refuse_torchscript(source)
    return torch_load(source, pickle_module=_allow_list_pickle([]), weights_only=False, **kwargs)


def unpickle_without_objects(path: pathlib.Path) -> Any:
    """Load a plain pickle as `load_without_objects` does."""
    with open(path, 'rb') as stream:
        return _allow_list_pickle([]).load(stream)


def _load_weights_only(source: Any, **kwargs: Any) -> Any:
    """Load with torch's own restriction, and name the objects that it refuses."""
    try:
        return torch_load(source, weights_only=True, **kwargs)
    except pickle.UnpicklingError as error:
        reason = error.__context__ or error
        if isinstance(reason, ForbiddenObjectsError):
            raise reason from None
        if 'GLOBAL' not in str(reason):
            raise pickle.UnpicklingError(str(reason)) from None
        try:
            names = serialization.get_unsafe_globals_in_checkpoint(source)
        except (ValueError, RuntimeError):  # It lists zip files only.
            names = [str(reason).partition('GLOBAL ')[2].split()[0]]
        raise ForbiddenObjectsError(names) from None


def history_of(buffer: object) -> Any:
    """Return the values in a loaded HistoryBuffer, or in its stand-in."""
    return getattr(buffer, '_log_history', ())
