"""Averaged files, and mmavg's entry in training checkpoints. docs/files.md describes both."""

from __future__ import annotations

import json
import os
from collections import OrderedDict
from importlib import import_module
from numbers import Integral, Real
from types import ModuleType
from typing import Any, Mapping

import torch

from mmavg.errors import InputError
from mmavg.files import PathLike, atomic_write
from mmavg.version import FORMAT, check_format

KEY = 'mmavg'


def averaged_info(checkpoint: Mapping[str, Any]) -> dict[str, Any] | None:
    """What an averaged file says of itself; None for any other checkpoint."""
    meta = checkpoint.get('meta')
    return meta.get(KEY) if isinstance(meta, Mapping) else None


def check_versions(checkpoint: Mapping[str, Any], name: str) -> None:
    for entry in (averaged_info(checkpoint), *checkpoint.get(KEY, {}).values()):
        if entry is not None:
            check_format(entry.get('format'), name)


def plain(value: Any) -> Any:
    """Reduce a value to what `weights_only` loading accepts on every torch version."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    if isinstance(value, (list, set, frozenset, range)):
        return list(map(plain, value))
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    return plain(value.tolist()) if hasattr(value, 'tolist') else str(value)


def averaged_checkpoint(
    state_dict: Mapping[str, Any], info: Mapping[str, Any], dataset_meta: Any, cfg: str | None
) -> dict[str, Any]:
    """The content of an averaged file. Tensors that are on the CPU already are not copied."""
    weights: Any = OrderedDict(
        (key, value.cpu() if isinstance(value, torch.Tensor) else value)
        for key, value in state_dict.items()
    )
    weights._metadata = getattr(state_dict, '_metadata', OrderedDict())
    meta: dict[str, Any] = {KEY: {'format': FORMAT, **info}}
    # MMDetection takes a present key for a usable one, so unknown values are left out.
    meta.update({k: v for k, v in (('dataset_meta', dataset_meta), ('cfg', cfg)) if v})
    return {'meta': plain(meta), 'state_dict': weights}


def require_safetensors() -> ModuleType:
    try:
        import_module('safetensors.torch')
    except ImportError:
        raise InputError('.safetensors files need a package: pip install safetensors') from None
    return import_module('safetensors')


def write_averaged(checkpoint: Mapping[str, Any], path: PathLike) -> None:
    with atomic_write(path) as stream:
        if str(path).endswith('.safetensors'):
            _write_safetensors(checkpoint, stream.name)
        else:
            torch.save(checkpoint, stream)


def _write_safetensors(checkpoint: Mapping[str, Any], path: str) -> None:
    tensors = {}
    for key, value in checkpoint['state_dict'].items():
        if not isinstance(value, torch.Tensor):
            raise InputError(f'{key} is no tensor, so safetensors cannot hold it. Write a .pth.')
        # The format refuses tensors that share a storage.
        tensors[key] = value.clone(memory_format=torch.contiguous_format)
    metadata = {'format': 'pt', 'meta': json.dumps(checkpoint['meta'])}
    library, mode = require_safetensors(), os.stat(path).st_mode
    try:
        library.torch.save_file(tensors, path, metadata)  # In memory it would take two more copies.
    except library.SafetensorError as error:
        raise OSError(str(error)) from None
    os.chmod(path, mode)  # The library may have put a private file in its place.
