"""Averaging saved checkpoints: one shard of the output at a time."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Callable, Dict, Sequence, Tuple

import torch
from torch import Tensor

from mmavg.averaging.methods import Method
from mmavg.averaging.store import at_least_float32, is_float
from mmavg.averaging.tensors import without_a_mean
from mmavg.checkpoint import layouts
from mmavg.checkpoint.distributed import OnDisk, in_memory
from mmavg.checkpoint.format import KEY, AveragedInfo, StateDict, is_safetensors
from mmavg.checkpoint.model_folders import Shard, ema_shards_in, read_shards, shards_in
from mmavg.checkpoint.reading import read_checkpoint, read_trained
from mmavg.commands.scorers import weights_for
from mmavg.commands.sources import (
    NonFiniteError,
    Reader,
    Source,
    check_finite,
    read_source,
    source_of,
    tensors_of,
    untrained_names,
)
from mmavg.training.scoring import Scoring
from mmavg.utils.errors import InputError
from mmavg.utils.modules import without_wrappers
from mmavg.utils.packed import bytes_of, is_opaque
from mmavg.utils.patching import nothing
from mmavg.workdir.checkpoints import step_of

# The name by which --from-state picks the trainer's own EMA from among our averages.
OF_MMENGINE = 'stock'
Shapes = Dict[str, Tuple[int, ...]]
_PIECE = 1 << 15  # Elements that are widened at once. They stay in the processor's cache.
# Mapped pages take no memory of the process's own, but a job scheduler may count them.
_MOST_FILES, _MOST_MAPPED = 4, 1 << 30


@dataclass(frozen=True)
class Average:
    """Averaged weights with the newest source's meta, and what their file will say of them."""

    source: Source
    info: AveragedInfo

    def computed(self) -> Average:
        """Return it with all its weights in memory."""
        return replace(self, source=self.source.computed())

    def refreshed(self, scoring: Scoring, batches: int) -> Average:
        """Return it with BatchNorm statistics from the training data."""
        source = self.source.computed()
        found = scoring.statistics(
            weights_for(scoring, source, self.name),
            batches,
            self.info.step or 0,
            source.meta.get('epoch'),
        )
        if unplaced := found.keys() - {without_wrappers(key) for key in source.weights}:
            raise InputError(f'{self.name} does not store {min(unplaced)} under that name.')
        weights = copy.copy(source.weights)
        for key, old in source.weights.items():
            weights[key] = found[name].to(old) if (name := without_wrappers(key)) in found else old
        return Average(replace(source, weights=weights), replace(self.info, update_bn=batches))

    @property
    def name(self) -> str:
        """Its newest source, for messages."""
        return (self.info.sources or ['The average'])[-1]

    def save(self, path: Path, name: Path) -> None:
        """Write it at `path`, in the form that its final `name` asks for."""
        self.source.save(path, name, {KEY: self.info.stored()})


@dataclass
class _Mean:
    """Computes the mean of some keys over all files, in float32 or wider."""

    paths: Sequence[Path]
    method: Method
    read: Reader
    advance: Callable[[int], object]  # Hears of each tensor's bytes.
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)  # Of the tensors with a mean.
    sizes: dict[str, int] = field(default_factory=dict)  # In bytes.
    all_keys: frozenset[str] = frozenset()
    _shards: dict[Path, dict[str, Shard]] = field(default_factory=dict)  # Of each input, by key.

    @torch.no_grad()
    def __call__(self, keys: Sequence[str]) -> StateDict:
        """Compute the mean of these keys, in the inputs' own dtypes.

        Of small shards it reads a few at once, and between such groups keeps the sum so far.
        """
        size = sum(self.sizes.get(key, 0) for key in keys)
        is_a_shard = size < sum(self.sizes.values())
        group = max(1, min(_MOST_FILES, _MOST_MAPPED // max(1, size))) if is_a_shard else 1
        sums: dict[str, Tensor] = {}
        for first in range(0, len(self.paths), group):
            inputs = [
                self._read_part(path, keys) if is_a_shard else self.read(path).weights
                for path in self.paths[first : first + group]
            ]
            end = first + len(inputs)
            shares = [self.method.weight(count) for count in range(max(1, first), end)]
            for key in filter(self.dtypes.__contains__, keys):
                terms, dtype = [in_memory(each[key]) for each in inputs], self.dtypes[key]
                dtype = dtype if end == len(self.paths) else at_least_float32(dtype)
                is_in_place = first > 0 and sums[key].dtype == dtype
                out = sums[key] if is_in_place else torch.empty(terms[0].shape, dtype=dtype)
                sums[key] = _running_mean([sums[key], *terms] if first else terms, shares, out)
                self.advance(len(terms) * self.sizes[key])
        mean = {key: in_memory(sums.get(key, inputs[-1][key])) for key in keys}
        self._check(mean)
        return _tied_as(mean, inputs[-1])

    def _read_part(self, path: Path, keys: Sequence[str]) -> StateDict:
        """Read just the files that have these keys, so that time is linear in the model's size."""
        read = partial(read_checkpoint, lazy=True)
        if path not in self._shards:
            # Beside an EMA, only `self.read` knows which of the two is meant.
            is_plain = path.is_dir() and not ema_shards_in(path)
            shards = (s for s in shards_in(path) if is_safetensors(s.path)) if is_plain else ()
            self._shards[path] = {key: s for s in shards for key in read_shards([s], read)}
        by_key = self._shards[path]
        if by_key.keys() != self.all_keys:  # It has another form, or reading it renames its keys.
            return self.read(path).weights
        return read_shards({by_key[key] for key in keys}, read)

    def _check(self, mean: StateDict) -> None:
        """Refuse a mean that is not finite, and name the file that made it so."""
        try:
            check_finite(mean, 'the mean')
        except NonFiniteError:
            for path in self.paths:
                check_finite(self.read(path).weights, path)
            raise


def _running_mean(terms: Sequence[Tensor], shares: Sequence[float], mean: Tensor) -> Tensor:
    """Average the terms into `mean`. Each comes in with its share, so a constant stays exact."""
    wide = at_least_float32(mean.dtype)
    piece = _PIECE if any(each.dtype != wide for each in (mean, *terms)) else mean.numel() + 1
    for out, first, *others in zip(*(t.reshape(-1).split(piece) for t in (mean, *terms))):
        total = out.copy_(first) if mean.dtype == wide else first.to(wide, copy=True)
        for other, share in zip(others, shares):
            total.lerp_(other.to(wide), share)
        out.copy_(total)
    return mean


def _tied_as(mean: StateDict, like: StateDict) -> StateDict:
    """Tie the tensors that are tied in `like`, so that a file stores each once."""
    first: dict[object, Tensor] = {}
    for key, tensor in tensors_of(mean).items():
        place = key if isinstance(like[key], OnDisk) else like[key].data_ptr()
        twin = first.setdefault((place, tensor.shape, tensor.dtype), tensor)
        mean[key] = twin if twin is tensor or torch.equal(twin, tensor) else tensor
    return mean


def average_files(
    paths: Sequence[Path],
    method: Method,
    read: Reader = read_source,
    copied: Sequence[str] = (),
    check: Callable[[Path, Source], None] = nothing,
    advance: Callable[[int], object] = nothing,
) -> Average:
    """Check the files, and return their mean, which is computed as it is used or saved."""
    mean = _Mean(paths, method, read, advance)
    shapes: Shapes = {}
    quantised: StateDict = {}
    unaveraged: set[str] = set()
    for path in paths:
        source = read(path)
        check(path, source)
        tensors = tensors_of(source.weights)
        own = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        _check_alike(own, path, shapes := shapes or own, paths[0])
        if path == paths[0]:
            quantised = _quantised(source.weights)
        _check_frozen(_quantised(source.weights), path, quantised, paths[0])
        unaveraged |= without_a_mean(tensors, untrained_names(tensors), copied)
        mean.dtypes = {
            name: torch.promote_types(tensor.dtype, mean.dtypes.get(name, tensor.dtype))
            for name, tensor in tensors.items()
            if is_float(tensor) and name not in unaveraged
        }
    mean.sizes = {name: tensors[name].nbytes for name in mean.dtypes}
    mean.all_keys = frozenset(source.weights)
    info = AveragedInfo(method.describe(), 'state_dict', len(paths))
    return Average(replace(source, mean=mean), with_sources(info, paths))


def average_from_state(path: Path, prefix: str | None, trust: bool = False) -> Average:
    """Return the running average of a training checkpoint: mmavg's, or its trainer's own EMA."""
    checkpoint = read_trained(path, trust)
    states, has_ema = layouts.running_averages(checkpoint), layouts.has_own_ema(checkpoint)
    if prefix is None and len(states) == 1:
        (prefix,) = states
    if prefix in states:
        state = states[prefix]
        weights = layouts.weights_of_average(
            checkpoint, layouts.tensors_of_average(state.average or {})
        )
        info = with_sources(AveragedInfo(state.method, state.mode, state.n_averaged), [path])
        info = replace(
            info, by_epoch=state.by_epoch, sampled=state.sampled, given_as=state.given_as
        )
    elif has_ema and (prefix == OF_MMENGINE or not (prefix or states)):
        name = 'StockEMA' if layouts.has_mmengine_ema(checkpoint) else 'TrainerEMA'
        weights, steps = layouts.stored_weights(checkpoint), layouts.mmengine_ema_steps(checkpoint)
        info = with_sources(AveragedInfo({'name': name}, None, steps), [path])
    elif present := [*states, OF_MMENGINE] if has_ema else [*states]:
        raise InputError(f'Give --from-state one of the averages in {path}: {", ".join(present)}.')
    else:
        raise InputError(f'{path} has no running average. Use --last K on its folder instead.')
    check_finite(weights, path)
    return Average(source_of(checkpoint, weights, path), info)


def with_sources(info: AveragedInfo, paths: Sequence[Path]) -> AveragedInfo:
    """Note in `info` the files that an average was made from, and their steps."""
    first, last = step_of(paths[0]), step_of(paths[-1])
    info = replace(info, sources=list(map(str, paths)))
    return (
        info if first is None or last is None else replace(info, sampled=[first, last], step=last)
    )


def _check_alike(shapes: Shapes, path: Path, earlier: Shapes, first: Path) -> None:
    """Refuse a file whose keys or shapes differ from those of the first."""
    for name in (*shapes, *earlier):
        here, there = (
            f'shape {each[name]}' if name in each else 'no value' for each in (shapes, earlier)
        )
        if here != there:
            raise InputError(
                f'{name} has {here} in {path}, but {there} in {first}. Average checkpoints of '
                'one model.'
            )


def _quantised(weights: StateDict) -> StateDict:
    return {name: v for name, v in weights.items() if isinstance(v, Tensor) and is_opaque(v)}


def _check_frozen(quantised: StateDict, path: Path, earlier: StateDict, first: Path) -> None:
    """Refuse quantised tensors that differ from those of the first file. They have no mean."""
    for name in {**quantised, **earlier}:
        here, there = (
            list(bytes_of(in_memory(each[name]))) if name in each else []
            for each in (quantised, earlier)
        )
        if len(here) != len(there) or not all(map(torch.equal, here, there)):
            raise InputError(
                f'{name} is quantised, and differs between {path} and {first}. Give unquantised '
                'weights.'
            )
