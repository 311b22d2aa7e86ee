"""Averaging saved checkpoints, one at a time, with the backend of the hooks."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Dict, Mapping, Sequence, Tuple

import torch
from torch import Tensor

from mmavg.averaging.methods import Method
from mmavg.averaging.running import RunningAverage, first_non_finite, infinite_constants
from mmavg.checkpoint import layouts
from mmavg.checkpoint.format import averaged_checkpoint
from mmavg.checkpoint.reading import DamagedFileError, read_checkpoint
from mmavg.checkpoint.work_dir import split_name
from mmavg.errors import InputError

# The name by which --from-state picks a stock EMAHook's average from among ours.
STOCK = 'stock'
Weights = Tuple[Dict[str, Any], Mapping[str, Any]]
Reader = Callable[[Path], Weights]


class NonFiniteError(InputError):
    """A checkpoint holds NaN or infinity."""


@dataclass
class Average:
    """Averaged weights, what their file will say of them, and the newest source's meta."""

    state_dict: dict[str, Any]
    info: dict[str, Any]
    source_meta: Mapping[str, Any]

    def as_checkpoint(self) -> dict[str, Any]:
        meta = self.source_meta
        dataset_meta = meta.get('dataset_meta')
        if not dataset_meta and meta.get('CLASSES'):  # MMDetection 2.x
            dataset_meta = {'classes': meta['CLASSES']}
        return averaged_checkpoint(self.state_dict, self.info, dataset_meta, meta.get('cfg'))


def read_raw_weights(path: Path, trust: bool = False) -> Weights:
    """The finite raw weights and the meta. Nothing else is read from disk."""
    checkpoint = read_checkpoint(path, trust=trust, lazy=True)
    weights = layouts.raw_weights(checkpoint)
    if not _tensors(weights):
        raise DamagedFileError(
            f'{path} has no tensors, at its top or under state_dict. Its keys are: '
            f'{", ".join(map(str, list(checkpoint)[:8]))}.'
        )
    _check_finite(weights, path)
    return weights, checkpoint.get('meta') or {}


def average_files(
    paths: Sequence[Path], method: Method, read: Reader = read_raw_weights
) -> Average:
    average = RunningAverage(method)
    dtypes: dict[str, torch.dtype] = {}
    masks: set[str] = set()
    for path in paths:
        weights, meta = read(path)
        tensors = _tensors(weights)
        if dtypes:
            _check_alike(tensors, path, average.store.tensors, paths[0])
        masks |= _masks(tensors)
        dtypes = {
            n: torch.promote_types(t.dtype, dtypes.get(n, t.dtype)) for n, t in tensors.items()
        }
        average.store.bind(tensors, masks)
        average.update()
        result = copy.copy(weights)
        result.update(average.store.tensors)
        # Every reference goes before the next file opens, so that its pages are unmapped.
        average.store.release()
        del weights, tensors
    result.update((name, result[name].to(dtype)) for name, dtype in dtypes.items())
    return Average(result, _info(paths, method.describe(), 'state_dict', len(paths)), meta)


def average_from_state(path: Path, prefix: str | None, trust: bool = False) -> Average:
    """The running average of a training checkpoint: an mmavg hook's or a stock EMAHook's."""
    checkpoint = read_checkpoint(path, trust=trust, lazy=True)
    states = layouts.running_averages(checkpoint)
    weights = layouts.stored_weights(checkpoint)
    if prefix is None and len(states) == 1:
        (prefix,) = states
    if prefix in states:
        state = states[prefix]
        for name, value in layouts.under('module.', state['average']).items():
            is_tensor = isinstance(weights.get(name), Tensor)
            weights[name] = value.to(weights[name].dtype) if is_tensor else value
        info = _info([path], state['method'], state['mode'], state['n_averaged'])
        info.update(by_epoch=state['by_epoch'], sampled=state['sampled'])
    elif layouts.STOCK_EMA_KEY in checkpoint and (prefix == STOCK or not (prefix or states)):
        info = _info([path], {'name': 'StockEMA'}, None, layouts.stock_ema_steps(checkpoint))
    else:
        present = [*states, *([STOCK] if layouts.STOCK_EMA_KEY in checkpoint else [])]
        if not present:
            raise InputError(f'{path} has no running average. Use --last K on its folder instead.')
        raise InputError(f'Give --from-state one of the averages in {path}: {", ".join(present)}.')
    _check_finite(weights, path)
    return Average(weights, info, checkpoint.get('meta') or {})


def _info(paths: Sequence[Path], method: Any, mode: str | None, samples: int) -> dict[str, Any]:
    ends = [split_name(paths[0]), split_name(paths[-1])]
    sampled = [parts[1] for parts in ends if parts] if all(ends) else None
    return {
        'method': method,
        'mode': mode,
        'n_averaged': samples,
        'sampled': sampled,
        'step': sampled[1] if sampled else None,
        'sources': list(map(str, paths)),
        'update_bn': 0,
        'metrics': {},
    }


def _tensors(weights: Mapping[str, Any]) -> dict[str, Tensor]:
    return {
        name: value
        for name, value in weights.items()
        if isinstance(value, Tensor) and value.layout == torch.strided
    }


def _masks(tensors: Mapping[str, Tensor]) -> set[str]:
    # A file does not say which tensors are buffers, but parameters mostly have these names.
    others = {name: t for name, t in tensors.items() if not name.endswith(('weight', 'bias'))}
    return infinite_constants(others)


def _check_finite(weights: Mapping[str, Any], path: Path) -> None:
    tensors = _tensors(weights)
    if broken := first_non_finite(tensors, _masks(tensors)):
        raise NonFiniteError(f'{broken} in {path} holds NaN or infinity. Leave that file out.')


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
