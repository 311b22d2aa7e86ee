"""Reading a checkpoint without running code from it."""

from __future__ import annotations

import json
import os
import zipfile
from typing import Any, Mapping

from mmavg.checkpoint.format import check_versions, require_safetensors
from mmavg.checkpoint.unpickling import ForbiddenObjectsError, load_restricted, torch_load
from mmavg.errors import InputError


class DamagedFileError(InputError):
    """A file is truncated, or no checkpoint at all."""


class UntrustedFileError(InputError):
    """A file holds objects whose loading could run code."""


def read_checkpoint(
    source: Any,
    *,
    trust: bool = False,
    lazy: bool = False,
    map_location: Any = 'cpu',
    name: str | None = None,
) -> dict[str, Any]:
    """Load a path or a stream. With `lazy`, a tensor is read from disk only when it is used."""
    if isinstance(source, os.PathLike):
        source = os.fspath(source)
    name = name or str(source)
    if isinstance(source, str) and not os.path.isfile(source):
        raise InputError(f'The checkpoint {name} does not exist. Check the path.')
    try:
        if name.endswith('.safetensors'):
            checkpoint = _read_safetensors(source)
        else:
            options = {'map_location': map_location, 'mmap': lazy and zipfile.is_zipfile(source)}
            if trust:
                checkpoint = torch_load(source, weights_only=False, **options)
            else:
                checkpoint = load_restricted(source, **options)
    except ForbiddenObjectsError as error:
        raise UntrustedFileError(
            f'{name} holds objects whose loading could run code: {error}. '
            'If you trust its author, pass --trust-checkpoints.'
        ) from None
    except (InputError, MemoryError, PermissionError, ImportError):
        raise
    except Exception as error:  # Damaged pickles raise nearly every built-in type.
        if 'out of memory' in str(error):
            raise
        reason = str(error).partition('\n')[0].partition('. ')[0] or type(error).__name__
        raise DamagedFileError(
            f'{name} is truncated or not a checkpoint ({reason}). Restore it or leave it out.'
        ) from error
    if not isinstance(checkpoint, Mapping):
        raise DamagedFileError(
            f'{name} holds a {type(checkpoint).__name__}. Give a checkpoint or a state dict.'
        )
    check_versions(checkpoint, name)
    return checkpoint


def _read_safetensors(path: str) -> dict[str, Any]:
    with require_safetensors().safe_open(path, framework='pt') as stream:
        state_dict = {key: stream.get_tensor(key) for key in stream.keys()}  # noqa: SIM118
        meta = json.loads((stream.metadata() or {}).get('meta', '{}'))
    return {'state_dict': state_dict, 'meta': meta}
