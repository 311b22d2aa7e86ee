"""Averaged files, and mmavg's entries in training checkpoints.

An averaged file is `{'state_dict': ..., 'meta': ...}`, with the model's keys, dtypes and
`_metadata`. Its meta has `dataset_meta` and `cfg` where they are known, and an `AveragedInfo` under
`mmavg`. A training checkpoint has a `TrackState` for each prefix under `mmavg`, without the frozen
parameters. `Averager.state_dict()` adds `format`, `start`, `run` and `step`.

tests/fixtures/format_1 has released files. Those also have `plain_best`, the best raw score so far,
which is read where a run has neither a record nor a log.
"""

from __future__ import annotations

import json
import pickle
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Dict, Mapping, TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from mmavg.averaging.methods import method_in_words
from mmavg.utils.errors import InputError
from mmavg.utils.files import PathLike
from mmavg.utils.modules import versions_of, with_versions
from mmavg.utils.unbuilt import REWRITING_PICKLE, unbuilt_names
from mmavg.utils.version import FORMAT, check_format

KEY = 'mmavg'
START_KEY = 'mmavg_start'  # In a training checkpoint's meta: the id of the start that saved it.
ROWS_KEY = 'mmavg_rows'  # In a file's meta: the rows of the run record that describe it.
EXPORT_KEY = 'mmavg_export'  # In an export's meta: where its weights came from.
# A bare state dict has no entry for a meta, so that lies among its layers' versions, by this key.
BARE_KEY = 'mmavg_bare'
# Where timm has its EMA beside the raw weights. A folder with diffusers' EMA is read likewise.
EMA_KEY = 'state_dict_ema'
STATE_NAME = 'mmavg_state.pt'  # In a checkpoint of the Hugging Face Trainer: the running averages.
SAVED_NAMES = 'saved_names'  # In that file: the model's name for each key of the saved weights.
SAVED_CONTENT = 'saved_content'  # And their fingerprint.
LIGHTNING_KEY = 'pytorch-lightning_version'  # Each of its checkpoints has it.
REFRESHED = ', BatchNorm refreshed'  # Ends the label of such weights.
FOLDER_META = 'mmavg.json'  # Where a model's folder has its meta.
Checkpoint = Dict[str, Any]
StateDict = Dict[str, Any]
MethodSettings = Dict[str, Any]
T = TypeVar('T')


def from_stored(cls: type[T], stored: Mapping[str, Any]) -> T:
    """Return a dataclass from its stored fields. Others are left out, so a format can gain some."""
    names = {each.name for each in fields(cls)}  # type: ignore[arg-type]
    return cls(**{name: value for name, value in stored.items() if name in names})


@dataclass(frozen=True)
class AveragedInfo:
    """What an averaged file says of itself."""

    method: MethodSettings
    mode: str | None
    n_averaged: int
    sampled: list[int] | None = None  # The first and the latest sampled step.
    step: int | None = None
    update_bn: int = 0  # The batches of its BatchNorm refresh.
    metrics: dict[str, float] = field(default_factory=dict)  # Of these weights, under the raw keys.
    by_epoch: bool | None = None  # Whether `sampled` counts epochs.
    prefix: str | None = None
    run_id: str | None = None
    sources: list[str] | None = None  # The checkpoints that a command made it from.
    given_as: str = ''  # The method's setting in the user's words, such as 'decay 0.9'.

    @property
    def label(self) -> str:
        """The method in words, as tables show it."""
        words = method_in_words(self.method, self.n_averaged, self.given_as)
        return words + REFRESHED if self.update_bn else words

    def stored(self) -> dict[str, object]:
        """Return it as plain values, for a file's meta."""
        entries = {'format': FORMAT, **vars(self)}
        if self.sources is None:
            del entries['sources']
        if not self.given_as:
            del entries['given_as']
        return entries


@dataclass(frozen=True)
class TrackState:
    """One hook's entry in a training checkpoint."""

    method: MethodSettings
    mode: str
    n_averaged: int
    by_epoch: bool
    sampled: list[int]  # The first and the latest sampled step.
    average: StateDict | None
    run_id: str | None = None
    # AutoAverageHook's further averages, by their sigma_rel. None for the other hooks.
    other_widths: dict[float, StateDict] | None = None
    is_fitted: bool = False  # Whether the hook chose its timing or method to fit the run.
    given_as: str = ''  # As in `AveragedInfo`.
    keeps_all_files: bool = True  # Whether no numbered file of this average is ever removed.

    def stored(self) -> dict[str, object]:
        """Return it as a dict, for a checkpoint."""
        return {'format': FORMAT, **vars(self)}


def averaged_info(checkpoint: Checkpoint) -> AveragedInfo | None:
    """Read what an averaged file says of itself. It is None for any other file."""
    stored = (checkpoint.get('meta') or {}).get(KEY)
    return None if stored is None else from_stored(AveragedInfo, stored)


def stored_tracks(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the stored averages by prefix, which an `Averager` has inside a tuple."""
    stored = state.get(KEY, {})
    return stored[0] if isinstance(stored, tuple) else stored


def track_states(checkpoint: Checkpoint) -> dict[str, TrackState]:
    """Read the state of each running average in a checkpoint, by its prefix."""
    return {p: from_stored(TrackState, stored) for p, stored in stored_tracks(checkpoint).items()}


def check_versions(checkpoint: Checkpoint, name: str) -> None:
    """Refuse a checkpoint in which a newer release of mmavg has stored something."""
    for entry in ((checkpoint.get('meta') or {}).get(KEY), *stored_tracks(checkpoint).values()):
        if entry is not None:
            check_format(entry.get('format'), name)


def builtin(value: Any) -> Any:
    """Reduce a value to what `weights_only` loading accepts on every torch version."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Mapping):
        return {builtin(key): builtin(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(builtin, value))
    if isinstance(value, (list, set, frozenset, range)):
        return list(map(builtin, value))
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    return builtin(value.tolist()) if hasattr(value, 'tolist') else str(value)


def weights_file(state_dict: StateDict, meta: Mapping[str, object]) -> Checkpoint:
    """Return the content of a file without training state. Tensors on the CPU are not copied."""
    weights = with_versions(on_host(state_dict), versions_of(state_dict))
    # MMDetection takes a present key for a usable one, so unknown values are left out.
    return {'meta': builtin({key: v for key, v in meta.items() if v}), 'state_dict': weights}


def in_the_form(checkpoint: Checkpoint, holder: str) -> Checkpoint:
    """Move a file's weights from `state_dict` to the entry `holder`, or for '' to its top."""
    weights = checkpoint['state_dict']
    if holder:
        return {(holder if key == 'state_dict' else key): v for key, v in checkpoint.items()}
    return with_versions(weights, {**versions_of(weights), BARE_KEY: checkpoint['meta']})


def with_its_meta(checkpoint: Checkpoint) -> Checkpoint:
    """Give a bare state dict that mmavg wrote the usual form, and return any other as it is."""
    versions = dict(versions_of(checkpoint))
    if BARE_KEY not in versions:
        return checkpoint
    meta = {**versions.pop(BARE_KEY), BARE_KEY: True}
    return {'meta': meta, 'state_dict': with_versions(checkpoint, versions)}


def on_host(state_dict: StateDict) -> StateDict:
    """Move a state dict's tensors to the CPU."""
    return {k: v.cpu() if isinstance(v, torch.Tensor) else v for k, v in state_dict.items()}


def is_safetensors(path: PathLike) -> bool:
    """Tell by its name whether a file is in the safetensors format."""
    return str(path).lower().endswith('.safetensors')


def save_torch(checkpoint: Checkpoint, path: Path) -> None:
    """Write a checkpoint as `torch.save` does, with each stand-in as its original."""
    with open(path, 'wb') as stream:  # Given a name, torch would store it in the file.
        torch.save(checkpoint, stream, REWRITING_PICKLE if unbuilt_names(checkpoint) else pickle)


def save_safetensors(checkpoint: Checkpoint, path: Path) -> None:
    """Write a checkpoint's weights as safetensors, with its meta in the header."""
    tensors, storages = {}, set()
    for key, value in checkpoint['state_dict'].items():
        if not isinstance(value, torch.Tensor):
            raise InputError(f'{key} is no tensor, so safetensors cannot hold it. Write a .pth.')
        # The format refuses tensors that share a storage.
        storage = value.untyped_storage()
        is_shared = storage.data_ptr() in storages or storage.nbytes() != value.nbytes
        tensors[key] = (value.clone() if is_shared else value).contiguous()
        storages.add(storage.data_ptr())
    metadata = {'format': 'pt', 'meta': json.dumps(checkpoint['meta'])}
    path.touch()
    mode = path.stat().st_mode
    try:
        # In memory it would take two more copies.
        save_file(tensors, str(path), metadata)
    except SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(mode)  # The library may have put a private file in its place.
