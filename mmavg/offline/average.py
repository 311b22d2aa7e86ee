"""Averaging saved checkpoints, one at a time, with the backend of the hooks."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from mmavg.averaging.methods import Method
from mmavg.averaging.store import Store
from mmavg.averaging.tensors import first_non_finite, without_a_mean
from mmavg.checkpoint import layouts
from mmavg.checkpoint.format import AveragedInfo, Checkpoint, StateDict, weights_file
from mmavg.checkpoint.reading import read_checkpoint
from mmavg.checkpoint.work_dir import split_name
from mmavg.errors import InputError
from mmavg.scoring.weights import Saved

# The name by which --from-state picks a stock EMAHook's average from among ours.
STOCK = 'stock'


class NonFiniteError(InputError):
    """A checkpoint holds NaN or infinity."""


class Source(NamedTuple):
    weights: StateDict
    meta: Mapping[str, Any]

    @property
    def classes(self) -> tuple[str, ...]:
        dataset_meta = self.meta.get('dataset_meta') or {}
        old = dataset_meta.get('CLASSES') or self.meta.get('CLASSES')  # MMDetection 2.x
        return tuple(dataset_meta.get('classes') or old or ())

    def as_checkpoint(self, info: AveragedInfo | None) -> Checkpoint:
        dataset_meta = self.meta.get('dataset_meta') or (self.classes and {'classes': self.classes})
        return weights_file(self.weights, dataset_meta, self.meta.get('cfg'), info)


Reader = Callable[[Path], Source]


@dataclass(frozen=True)
class Average:
    """Averaged weights with the newest source's meta, and what their file will say of them."""

    source: Source
    info: AveragedInfo

    @property
    def weights(self) -> Saved:
        return Saved(self.source.weights, (self.info.sources or ['The average'])[-1])

    def as_checkpoint(self) -> Checkpoint:
        return self.source.as_checkpoint(self.info)


def read_source(path: Path, trust: bool = False, raw: bool = True) -> Source:
    """The raw weights, or else those that testing the file scores. Nothing else is read."""
    checkpoint = read_checkpoint(path, trust=trust, lazy=True)
    weights = (layouts.raw_weights if raw else layouts.stored_weights)(checkpoint, path)
    return Source(checked_finite(weights, path), checkpoint.get('meta') or {})


@torch.no_grad()
def average_files(
    paths: Sequence[Path], method: Method, read: Reader = read_source, copied: Sequence[str] = ()
) -> Average:
    store = Store()
    dtypes: dict[str, torch.dtype] = {}
    meanless: set[str] = set()
    for count, path in enumerate(paths):
        weights, meta = read(path)
        tensors = tensors_of(weights)
        if count:
            _check_alike(tensors, path, store.tensors, paths[0])
        meanless |= without_a_mean(tensors, untrained_names(tensors), copied)
        dtypes = {
            n: torch.promote_types(t.dtype, dtypes.get(n, t.dtype)) for n, t in tensors.items()
        }
        store.bind(tensors, meanless)
        method.update(store, count)
        store.pull(averaged=False)
        result = copy.copy(weights)
        result.update(store.tensors)
        # Every reference goes before the next file opens, so that its pages are unmapped.
        store.release()
        del weights, tensors
    result.update((name, result[name].to(dtype)) for name, dtype in dtypes.items())
    info = AveragedInfo(method.describe(), 'state_dict', len(paths))
    return Average(Source(result, meta), with_sources(info, paths))


def average_from_state(path: Path, prefix: str | None, trust: bool = False) -> Average:
    """The running average of a training checkpoint: an mmavg hook's or a stock EMAHook's."""
    checkpoint = read_checkpoint(path, trust=trust, lazy=True)
    states, has_stock = layouts.running_averages(checkpoint), layouts.has_stock_ema(checkpoint)
    if prefix is None and len(states) == 1:
        (prefix,) = states
    if prefix in states:
        state = states[prefix]
        weights = layouts.weights_of_average(checkpoint, state.average or {})
        info = with_sources(AveragedInfo(state.method, state.mode, state.n_averaged), [path])
        info = replace(info, by_epoch=state.by_epoch, sampled=state.sampled)
    elif has_stock and (prefix == STOCK or not (prefix or states)):
        weights, steps = layouts.stored_weights(checkpoint), layouts.stock_ema_steps(checkpoint)
        info = with_sources(AveragedInfo({'name': 'StockEMA'}, None, steps), [path])
    elif present := [*states, *[STOCK] * has_stock]:
        raise InputError(f'Give --from-state one of the averages in {path}: {", ".join(present)}.')
    else:
        raise InputError(f'{path} has no running average. Use --last K on its folder instead.')
    return Average(Source(checked_finite(weights, path), checkpoint.get('meta') or {}), info)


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


def checked_finite(weights: StateDict, path: Path) -> StateDict:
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
