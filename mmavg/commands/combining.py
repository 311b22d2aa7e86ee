"""Averaging saved checkpoints, one at a time, with the backend of the hooks."""

from __future__ import annotations

import copy
import re
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Mapping, Sequence

import torch
from torch import Tensor

from mmavg.averaging.methods import Method
from mmavg.averaging.store import Store
from mmavg.averaging.tensors import first_non_finite, without_a_mean
from mmavg.averaging.weights import Saved
from mmavg.checkpoint import layouts
from mmavg.checkpoint.format import (
    KEY,
    AveragedInfo,
    Checkpoint,
    StateDict,
    builtin,
    is_safetensors,
    save_safetensors,
    save_torch,
    weights_file,
)
from mmavg.checkpoint.model_folders import save_folder, save_folder_meta
from mmavg.checkpoint.reading import read_checkpoint
from mmavg.utils.errors import InputError
from mmavg.utils.modules import renamed, without_wrappers
from mmavg.utils.sharding import is_a
from mmavg.workdir.checkpoints import split_name

if TYPE_CHECKING:
    from mmavg.integrations.mmengine.scoring import ConfigHost

# The name by which --from-state picks the average of MMEngine's EMAHook from among ours.
OF_MMENGINE = 'stock'
_LIGHTNING = 'pytorch-lightning_version'
_LIGHTNING_TRAINING = re.compile(
    r'optimizer_states|lr_schedulers|callbacks|loops|current_model_state|averaging_state'
    r'|state_dict|meta|\w*Precision\w*'
)


class NonFiniteError(InputError):
    """A checkpoint holds NaN or infinity."""


@dataclass(frozen=True)
class Source:
    """A checkpoint's weights, and what its trainer needs around them to open them."""

    weights: StateDict
    meta: Mapping[str, Any]
    entries: Mapping[str, Any] = field(default_factory=dict)  # Such as Lightning's hyperparameters.
    folder: Path | None = None  # For `from_pretrained`.

    @property
    def classes(self) -> tuple[str, ...]:
        dataset_meta = self.meta.get('dataset_meta') or {}
        old = dataset_meta.get('CLASSES') or self.meta.get('CLASSES')  # MMDetection 2.x
        return tuple(dataset_meta.get('classes') or old or ())

    def save(self, path: Path, name: Path, meta: Mapping[str, object]) -> None:
        """At `path`, in the form that its final `name` asks for."""
        if self.folder and not names_a_file(name):
            save_folder(self.weights, self.folder, path, partial(read_checkpoint, lazy=True))
            save_folder_meta(path, builtin(meta))
            return
        dataset_meta = self.meta.get('dataset_meta') or (self.classes and {'classes': self.classes})
        own = {'dataset_meta': dataset_meta, 'cfg': self.meta.get('cfg'), **meta}
        checkpoint = {**self.entries, **weights_file(self.weights, own)}
        (save_safetensors if is_safetensors(name) else save_torch)(checkpoint, path)


def names_a_file(path: Path) -> bool:
    return path.suffix.lower() in ('.pth', '.pt', '.ckpt', '.safetensors')


Reader = Callable[[Path], Source]


@dataclass(frozen=True)
class Average:
    """Averaged weights with the newest source's meta, and what their file will say of them."""

    source: Source
    info: AveragedInfo

    @property
    def weights(self) -> Saved:
        return Saved(self.source.weights, (self.info.sources or ['The average'])[-1])

    def refreshed(self, host: ConfigHost, batches: int) -> Average:
        """With BatchNorm statistics from the training data."""
        source, weights = self.source, copy.copy(self.source.weights)
        found = host.statistics(
            self.weights, batches, self.info.step or 0, source.meta.get('epoch')
        )
        weights.update({name: t.to(weights[name]) for name, t in found.items() if name in weights})
        return Average(replace(source, weights=weights), replace(self.info, update_bn=batches))

    def save(self, path: Path, name: Path) -> None:
        self.source.save(path, name, {KEY: self.info.stored()})


def read_source(path: Path, trust: bool = False, raw: bool = True) -> Source:
    """The raw weights, or else those that testing the file scores. Nothing else is read."""
    checkpoint = read_checkpoint(path, trust=trust, lazy=True)
    weights = (layouts.raw_weights if raw else layouts.stored_weights)(checkpoint, path)
    return source_of(checkpoint, weights, path)


def source_of(checkpoint: Checkpoint, weights: StateDict, path: Path) -> Source:
    others = checkpoint if _LIGHTNING in checkpoint else {}
    entries = {
        key: value for key, value in others.items() if not _LIGHTNING_TRAINING.fullmatch(key)
    }
    meta, folder = checkpoint.get('meta') or {}, path if path.is_dir() else None
    return Source(_checked(renamed(weights, without_wrappers), path), meta, entries, folder)


@torch.no_grad()
def average_files(
    paths: Sequence[Path], method: Method, read: Reader = read_source, copied: Sequence[str] = ()
) -> Average:
    store = Store()
    dtypes: dict[str, torch.dtype] = {}
    unaveraged: set[str] = set()
    for count, path in enumerate(paths):
        source = read(path)
        tensors = tensors_of(source.weights)
        if count:
            _check_alike(tensors, path, store.tensors, paths[0])
        unaveraged |= without_a_mean(tensors, untrained_names(tensors), copied)
        dtypes = {
            n: torch.promote_types(t.dtype, dtypes.get(n, t.dtype)) for n, t in tensors.items()
        }
        store.bind(tensors, unaveraged)
        method.update(store, count)
        store.pull(averaged=False)
        result = replace(source, weights=copy.copy(source.weights))
        result.weights.update(store.tensors)
        # Every reference goes before the next file opens, so that its pages are unmapped.
        store.release()
        del source, tensors
    result.weights.update((name, result.weights[name].to(dtype)) for name, dtype in dtypes.items())
    info = AveragedInfo(method.describe(), 'state_dict', len(paths))
    return Average(result, with_sources(info, paths))


def average_from_state(path: Path, prefix: str | None, trust: bool = False) -> Average:
    """The running average of a training checkpoint: of an mmavg hook or of MMEngine's EMAHook."""
    checkpoint = read_checkpoint(path, trust=trust, lazy=True)
    states, has_ema = layouts.running_averages(checkpoint), layouts.has_mmengine_ema(checkpoint)
    if prefix is None and len(states) == 1:
        (prefix,) = states
    if prefix in states:
        state = states[prefix]
        weights = layouts.weights_of_average(
            checkpoint, layouts.tensors_of_average(state.average or {})
        )
        info = with_sources(AveragedInfo(state.method, state.mode, state.n_averaged), [path])
        info = replace(info, by_epoch=state.by_epoch, sampled=state.sampled)
    elif has_ema and (prefix == OF_MMENGINE or not (prefix or states)):
        weights, steps = layouts.stored_weights(checkpoint), layouts.mmengine_ema_steps(checkpoint)
        info = with_sources(AveragedInfo({'name': 'StockEMA'}, None, steps), [path])
    elif present := [*states, OF_MMENGINE] if has_ema else [*states]:
        raise InputError(f'Give --from-state one of the averages in {path}: {", ".join(present)}.')
    else:
        raise InputError(f'{path} has no running average. Use --last K on its folder instead.')
    return Average(source_of(checkpoint, weights, path), info)


def with_sources(info: AveragedInfo, paths: Sequence[Path]) -> AveragedInfo:
    first, last = split_name(paths[0]), split_name(paths[-1])
    info = replace(info, sources=list(map(str, paths)))
    return (
        replace(info, sampled=[first.step, last.step], step=last.step) if first and last else info
    )


def tensors_of(weights: StateDict) -> dict[str, Tensor]:
    return {
        name: value
        for name, value in weights.items()
        if isinstance(value, Tensor) and value.layout == torch.strided
    }


def untrained_names(tensors: Mapping[str, Tensor]) -> set[str]:
    # A file does not say which tensors are buffers, but parameters mostly have these names.
    return {name for name in tensors if not name.endswith(('weight', 'bias', 'token'))}


def _checked(weights: StateDict, path: Path) -> StateDict:
    for name, value in weights.items():
        if is_a(value, 'DTensor', 'ShardedTensor'):
            raise InputError(
                f"{name} in {path} is one rank's share. Give a consolidated checkpoint."
            )
        if isinstance(value, Tensor) and value.is_floating_point() and value.element_size() < 2:
            raise InputError(f'{name} in {path} is in {value.dtype}. Give unquantised weights.')
    tensors = tensors_of(weights)
    if broken := first_non_finite(tensors, untrained_names(tensors)):
        raise NonFiniteError(f'{broken} in {path} holds NaN or infinity. Leave that file out.')
    return weights


def _check_alike(
    tensors: Mapping[str, Tensor], path: Path, earlier: Mapping[str, Tensor], first: Path
) -> None:
    for name in (*tensors, *earlier):
        here, there = (
            f'shape {tuple(each[name].shape)}' if name in each else 'no value'
            for each in (tensors, earlier)
        )
        if here != there:
            raise InputError(
                f'{name} has {here} in {path}, but {there} in {first}. Average checkpoints of '
                'one model.'
            )
