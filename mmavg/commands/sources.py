"""Weights that a command reads or computes, with what their trainer needs to open them."""

from __future__ import annotations

import re
import shutil
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor

from mmavg.averaging.tensors import first_non_finite
from mmavg.checkpoint import layouts
from mmavg.checkpoint.distributed import OnDisk, in_memory
from mmavg.checkpoint.format import (
    LIGHTNING_KEY,
    Checkpoint,
    StateDict,
    builtin,
    in_the_form,
    is_safetensors,
    save_safetensors,
    save_torch,
    weights_file,
)
from mmavg.checkpoint.model_folders import save_as_shards, save_folder, save_folder_meta
from mmavg.checkpoint.reading import read_checkpoint, read_trained
from mmavg.utils.errors import InputError
from mmavg.utils.modules import renamed, versions_of, with_versions
from mmavg.utils.packed import is_opaque
from mmavg.utils.sharding import is_a
from mmavg.utils.text import notices
from mmavg.utils.unbuilt import Unbuilt, is_a_setting, unbuilt_names

_LIGHTNING_TRAINING = re.compile(
    r'optimizer_states|lr_schedulers|callbacks|loops|current_model_state|averaging_state'
    r'|state_dict|meta|mmavg|saved_names|\w*Precision\w*'
)
_COMPILED = re.compile(r'^(_orig_mod(\.|$))+')


class NonFiniteError(InputError):
    """A checkpoint holds NaN or infinity."""


@dataclass(frozen=True)
class Source:
    """Weights with their meta. They are read as they are used, or computed by `mean`."""

    weights: StateDict
    meta: Mapping[str, Any]
    entries: Mapping[str, Any] = field(default_factory=dict)  # Such as Lightning's hyperparameters.
    folder: Path | None = None  # For `from_pretrained`.
    mean: Callable[[Sequence[str]], StateDict] | None = None  # Computes the weights of these keys.
    holder: str = 'state_dict'  # The entry that its file has the weights under; '' for none.

    @property
    def classes(self) -> tuple[str, ...]:
        """The classes that its meta names."""
        dataset_meta = self.meta.get('dataset_meta') or {}
        old = dataset_meta.get('CLASSES') or self.meta.get('CLASSES')  # MMDetection 2.x
        return tuple(dataset_meta.get('classes') or old or ())

    def _part(self, keys: Sequence[str]) -> StateDict:
        return self.mean(keys) if self.mean else {key: in_memory(self.weights[key]) for key in keys}

    def computed(self) -> Source:
        """Return it with all its weights in memory."""
        weights = with_versions(self._part(list(self.weights)), versions_of(self.weights))
        return replace(self, weights=weights, mean=None)

    def save(self, path: Path, name: Path, meta: Mapping[str, object]) -> None:
        """Write it at `path`, in the form that its final `name` asks for."""
        if self.folder and not names_a_file(name):
            if any(isinstance(each, OnDisk) for each in self.weights.values()):
                save_as_shards(self._part, {k: v.nbytes for k, v in self.weights.items()}, path)
                for config in self.folder.glob('config.json'):
                    shutil.copy(config, path)
            else:
                save_folder(self._part, self.folder, path, partial(read_checkpoint, lazy=True))
            save_folder_meta(path, builtin(meta))
            return
        dataset_meta = self.meta.get('dataset_meta') or (self.classes and {'classes': self.classes})
        own = {'dataset_meta': dataset_meta, 'cfg': self.meta.get('cfg'), **meta}
        checkpoint = {**_passed_on(self.entries), **weights_file(self.computed().weights, own)}
        if is_safetensors(name):
            save_safetensors(checkpoint, path)
        else:
            save_torch(in_the_form(checkpoint, self.holder), path)


def names_a_file(path: Path) -> bool:
    """Tell whether a path has the ending of a file of weights, and so is no folder."""
    return path.suffix.lower() in ('.pth', '.pt', '.ckpt', '.tar', '.safetensors')


def _passed_on(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a checkpoint's entries without the objects that could be programs."""
    kept = {}
    for key, value in entries.items():
        if not (names := [each for each in unbuilt_names(value) if not is_a_setting(each)]):
            kept[key] = value
        elif isinstance(value, dict) and not isinstance(value, Unbuilt):
            kept[key] = _passed_on(value)
        else:
            notices.warning(
                f'Left out {key}, since loading {min(names)} could run code. Give it when you load '
                'the file, or keep it with --trust-checkpoints.'
            )
    return kept


Reader = Callable[[Path], Source]


def read_source(path: Path, trust: bool = False, raw: bool = True) -> Source:
    """Read a file's raw weights, or else those that testing it scores."""
    checkpoint = (
        read_checkpoint(path, trust=trust, lazy=True)
        if path.is_dir()
        else read_trained(path, trust)
    )
    weights = (layouts.raw_weights if raw else layouts.stored_weights)(checkpoint, path)
    return source_of(checkpoint, weights, path)


def source_of(checkpoint: Checkpoint, weights: StateDict, path: Path) -> Source:
    """Make a source of weights from a checkpoint, and refuse one rank's shards."""
    for name, value in weights.items():
        if is_a(value, 'DTensor', 'ShardedTensor'):
            raise InputError(
                f"{name} in {path} is one rank's share. Give a consolidated checkpoint."
            )
    others = checkpoint if LIGHTNING_KEY in checkpoint else {}
    entries = {
        key: value for key, value in others.items() if not _LIGHTNING_TRAINING.fullmatch(key)
    }
    meta, folder = checkpoint.get('meta') or {}, path if path.is_dir() else None
    # A part that the model compiles by itself keeps its wrapper's name, or it would not load.
    weights = weights if folder else renamed(weights, lambda key: _COMPILED.sub('', key))
    holder = 'state_dict' if folder else layouts.holder_of(checkpoint)
    return Source(weights, meta, entries, folder, holder=holder)


def check_finite(weights: StateDict, path: object) -> None:
    """Refuse weights that hold NaN or infinity."""
    tensors = tensors_of(weights)
    if broken := first_non_finite(tensors, untrained_names(tensors)):
        raise NonFiniteError(f'{broken} in {path} holds NaN or infinity. Leave that file out.')


def tensors_of(weights: StateDict) -> dict[str, Tensor]:
    """Select the dense tensors of a state dict, except quantised ones."""
    return {
        name: value
        for name, value in weights.items()
        if isinstance(value, Tensor) and value.layout == torch.strided and not is_opaque(value)
    }


def untrained_names(tensors: Mapping[str, Tensor]) -> set[str]:
    """Guess which tensors of a file are buffers."""
    # A file does not say which tensors are buffers, but parameters mostly have these names.
    return {name for name in tensors if not name.endswith(('weight', 'bias', 'token'))}
