"""Reading a checkpoint without running code from it."""

from __future__ import annotations

import json
import os
import re
import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, Mapping

from safetensors import safe_open

from mmavg.checkpoint.distributed import distributed_folder, read_distributed
from mmavg.checkpoint.format import (
    KEY,
    LIGHTNING_KEY,
    SAVED_CONTENT,
    SAVED_NAMES,
    STATE_NAME,
    Checkpoint,
    StateDict,
    check_versions,
    is_safetensors,
    stored_tracks,
    with_its_meta,
)
from mmavg.checkpoint.layouts import stored_weights
from mmavg.checkpoint.model_folders import parts_in, read_folder
from mmavg.utils.errors import InputError
from mmavg.utils.files import PathLike
from mmavg.utils.fingerprints import fingerprint, first_part, weight_files_in
from mmavg.utils.safe_loading import (
    ForbiddenObjectsError,
    TorchScriptError,
    load_restricted,
    load_unrestricted,
    load_without_objects,
)
from mmavg.utils.unbuilt import is_a_setting, unbuilt_names

_TRUST = 'If you trust its author, pass --trust-checkpoints.'


class DamagedFileError(InputError):
    """A file is truncated, or no checkpoint at all."""


class UntrustedFileError(InputError):
    """A file holds objects whose loading could run code."""


def read_checkpoint(
    source: PathLike | IO[bytes],
    *,
    trust: bool = False,
    lazy: bool = False,
    map_location: Any = 'cpu',
    name: str | None = None,
    skip_objects: bool = False,
) -> Checkpoint:
    """Load a path or a stream. With `lazy`, a tensor is read from disk only when it is used.

    With `skip_objects`, an object that is not allowed is left out, and does not refuse the file.
    """
    if isinstance(source, os.PathLike):
        source = os.fspath(source)
    name = name or str(source)
    if isinstance(source, str) and os.path.isdir(source):
        read = partial(read_checkpoint, trust=trust, lazy=lazy)
        if (shards := distributed_folder(Path(source))) and not parts_in(Path(source)).get(''):
            return read_distributed(shards, partial(read, skip_objects=True))
        return read_folder(Path(source), read)
    if isinstance(source, str) and not os.path.isfile(source):
        raise InputError(f'The checkpoint {name} does not exist. Check the path.')
    try:
        if is_safetensors(name):
            checkpoint = _read_safetensors(str(source))
        else:
            safely = load_without_objects if skip_objects else load_restricted
            load = load_unrestricted if trust else safely
            mmap = lazy and zipfile.is_zipfile(source)
            checkpoint = load(source, map_location=map_location, mmap=mmap)
    except ForbiddenObjectsError as error:
        raise UntrustedFileError(
            f'{name} holds objects whose loading could run code: {error}. {_TRUST}'
        ) from None
    except TorchScriptError:
        raise DamagedFileError(
            f'{name} is a TorchScript program, and not a checkpoint. Give a file of weights.'
        ) from None
    except ImportError as error:
        raise InputError(f'{name} needs a package that cannot be imported: {error}.') from None
    except (InputError, MemoryError, PermissionError):
        raise
    except Exception as error:  # Damaged pickles raise nearly every built-in type.
        if 'out of memory' in str(error):
            raise
        raise _explain(name, error) from error
    checkpoint = with_its_meta(checkpoint)
    _check_structure(checkpoint, name)
    return checkpoint


def read_trained(path: Path, trust: bool = False) -> Checkpoint:
    """Read any trainer's checkpoint lazily, with its running averages under `mmavg`.

    Objects that trainers keep beside the weights, such as a Namespace, are left unbuilt.
    """
    try:
        checkpoint = read_checkpoint(path, trust=trust, lazy=True)
    except UntrustedFileError as refusal:
        if path.is_dir() or not zipfile.is_zipfile(path):
            raise
        checkpoint = read_checkpoint(path, lazy=True, skip_objects=True)
        is_harmless = all(map(is_a_setting, unbuilt_names(checkpoint)))
        is_lightning = LIGHTNING_KEY in checkpoint and not unbuilt_names(
            checkpoint.get('state_dict')
        )
        if not (is_harmless or is_lightning):
            raise refusal from None
    if KEY not in checkpoint and (state := _averaging_state(checkpoint, path)):
        checkpoint[KEY] = stored_tracks(state)
        checkpoint[SAVED_NAMES] = state.get(SAVED_NAMES)
        check_versions(checkpoint, str(path))
    return checkpoint


def _averaging_state(checkpoint: Checkpoint, path: Path) -> Mapping[str, Any] | None:
    """Find what `Averager.state_dict` returned, wherever a trainer or its user put it."""
    callbacks = checkpoint.get('callbacks')
    entries = [*checkpoint.values(), *(callbacks.values() if isinstance(callbacks, dict) else ())]
    for file in (*path.glob(STATE_NAME), *path.glob('custom_checkpoint_*.pkl')):
        with suppress(DamagedFileError):
            entries.append(read_checkpoint(file, lazy=True, skip_objects=True))
    states = (each for each in entries if isinstance(each, dict) and {KEY, 'start'} <= each.keys())
    return next((each for each in states if is_state_of(each, path)), None)


def saved_content(folder: Path) -> dict[str, str | None]:
    """Fingerprint each file of weights that the Trainer has saved in a folder so far."""
    return {
        each.relative_to(folder).as_posix(): fingerprint(each) for each in weight_files_in(folder)
    }


def is_state_of(state: Mapping[str, Any], folder: Path) -> bool:
    """Tell whether a saved state belongs to the weights beside it.

    A run without mmavg that saves into an earlier run's folder leaves our file there.
    """
    saved = state.get(SAVED_CONTENT) or {}
    if isinstance(saved, str):  # The ends of its safetensors files, in one text.
        files = sorted(folder.glob('*.safetensors'))
        return saved == '+'.join(str(first_part(fingerprint(each))) for each in files)
    return all(fingerprint(folder / name) == content for name, content in saved.items())


def read_weights(path: Path) -> StateDict:
    """Read the weights of a file that a run has written, and skip any objects in it."""
    return stored_weights(read_checkpoint(path, lazy=True, skip_objects=True), path)


def _explain(name: str, error: Exception) -> InputError:
    """Turn the error of a failed load into one that names the cause and the remedy."""
    # Protocols 4 and 5 open with the opcode 149 (FRAME), or for a short pickle with 142 to 148.
    if re.search(r'Unsupported operand 14[2-9]\b', str(error)):
        form = 'pickle protocol 4 or later'
    elif 'legacy .tar format' in str(error):
        form = "torch's legacy tar format"
    else:
        reason = str(error).partition('\n')[0].partition('. ')[0] or type(error).__name__
        return DamagedFileError(
            f'{name} is truncated or not a checkpoint ({reason}). Restore it or leave it out.'
        )
    return UntrustedFileError(f'{name} is in {form}, which torch cannot load safely. {_TRUST}')


def _check_structure(checkpoint: object, name: str) -> None:
    """Refuse a loaded value that is no checkpoint, or is of a newer format."""
    if not isinstance(checkpoint, dict):
        raise DamagedFileError(
            f'{name} holds a {type(checkpoint).__name__}. Give a checkpoint or a state dict.'
        )
    entries = {key: checkpoint.get(key, {}) for key in ('state_dict', 'model_state_dict')}
    entries[KEY] = stored_tracks(checkpoint)
    for key, value in {**entries, 'meta': checkpoint.get('meta') or {}}.items():
        if not isinstance(value, Mapping):
            raise DamagedFileError(
                f'The {key} of {name} is a {type(value).__name__}, not a dict. Save the file anew.'
            )
    check_versions(checkpoint, name)


def _read_safetensors(path: str) -> Checkpoint:
    with safe_open(path, framework='pt') as stream:
        state_dict = {key: stream.get_tensor(key) for key in stream.keys()}  # noqa: SIM118
        meta = (stream.metadata() or {}).get('meta')
    return {'state_dict': state_dict, **({} if meta is None else {'meta': json.loads(meta)})}
