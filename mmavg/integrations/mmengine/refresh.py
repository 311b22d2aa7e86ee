"""The BatchNorm refresh on a Runner's training data, which training does not notice."""

from __future__ import annotations

import copy
import zlib
from contextlib import nullcontext
from itertools import islice
from typing import Any, Iterator

import numpy as np
import torch
from mmengine.dataset import DefaultSampler
from mmengine.model import BaseModel
from mmengine.optim import OptimWrapper, OptimWrapperDict
from mmengine.runner import Runner
from torch.utils.data import DataLoader, Dataset, IterableDataset

from mmavg.averaging.batchnorm import refresh_batchnorm
from mmavg.averaging.isolation import preserved, private_random_streams
from mmavg.integrations.mmengine.internals import (
    can_run_forward,
    forward_loss,
    train_loader_setting,
)
from mmavg.utils.errors import InputError, one_line
from mmavg.utils.modules import unwrap

# Annotations are large and only ever read, so a dataset's copy shares them.
_SHARED_ATTRIBUTES = ('data_list', 'data_bytes', 'data_address')


def check_refreshable(runner: Runner) -> None:
    """Refuse a BatchNorm refresh for a model that mmavg cannot feed."""
    if not can_run_forward(runner):
        raise InputError("update_bn needs a model derived from MMEngine's BaseModel. Set it to 0.")


def refresh_on_training_data(runner: Runner, batches: int, step: int) -> None:
    """Refresh the model's statistics on `batches` batches that depend on the seed and `step`."""
    model, wrapper = runner.model, runner.optim_wrapper
    has_precision = isinstance(wrapper, OptimWrapper) and not isinstance(wrapper, OptimWrapperDict)

    def forward(batch: object) -> None:
        with wrapper.optim_context(unwrap(model)) if has_precision else nullcontext():
            try:
                forward_loss(runner, batch)
            except (RuntimeError, TypeError, KeyError, ValueError) as error:
                if getattr(type(unwrap(model)), 'train_step', None) is BaseModel.train_step:
                    raise
                raise InputError(
                    "The model has a train_step of its own, and forward(mode='loss') cannot take "
                    'a training batch without it. Move its preparation into the data '
                    f'preprocessor, or set update_bn=0. It raised {one_line(error)}'
                ) from error

    seed = zlib.crc32(f'{runner.seed} {step}'.encode()) >> 1
    with private_random_streams(model, seed + runner.rank), preserved(*_assigners(model)):
        refresh_batchnorm(model, _training_batches(runner, batches, seed), forward)


def _assigners(model: torch.nn.Module) -> list[object]:
    """List the model's assigners. They are no modules, but a loss may tune them."""
    held = (item for module in model.modules() for item in vars(module).items())
    return [each for name, each in held if name.endswith('assigner') and hasattr(each, 'assign')]


def _training_batches(runner: Runner, count: int, seed: int) -> Iterator[object]:
    """Yield up to `count` training batches from a loader of their own."""
    original = runner.train_dataloader
    # Workers get a copy of the dataset anyway.
    dataset = original.dataset if original.num_workers else _own_copy(original.dataset)
    cfg = train_loader_setting(runner)
    if isinstance(cfg, dict) and isinstance(cfg.get('sampler'), dict):
        # The configured samplers, since they may group by aspect ratio or mix sources.
        cfg = {**cfg, 'dataset': _Uncopied(dataset), 'persistent_workers': False}
        loader = Runner.build_dataloader(cfg, seed=seed)
    else:
        streams = isinstance(dataset, IterableDataset)
        loader = DataLoader(
            dataset,
            batch_size=getattr(original.batch_sampler, 'batch_size', original.batch_size),
            sampler=None if streams else DefaultSampler(dataset, seed=seed),
            num_workers=original.num_workers,
            collate_fn=original.collate_fn,
            worker_init_fn=original.worker_init_fn,
            drop_last=original.drop_last,
        )
    yield from islice(loader, min(count, len(original)))


class _Uncopied:
    """Carries a dataset through the deep copy that `build_dataloader` makes of its config."""

    def __init__(self, dataset: object) -> None:
        self._dataset = dataset

    def __deepcopy__(self, memo: object) -> object:
        return self._dataset


def _own_copy(dataset: object) -> Any:
    """Copy a data set, with pipeline caches, counters and generators of its own."""
    if not hasattr(dataset, '__dict__') or isinstance(dataset, (list, torch.Tensor)):
        return dataset
    clone = object.__new__(type(dataset))
    for name, value in vars(dataset).items():
        vars(clone)[name] = value if name in _SHARED_ATTRIBUTES else _own_attribute(name, value)
    return clone


def _own_attribute(name: str, value: object) -> object:
    """Copy one attribute of a data set, unless it is data or cannot be copied."""
    if isinstance(value, Dataset) or name in ('dataset', '_dataset'):
        return _own_copy(value)
    if name == 'datasets' and isinstance(value, list):
        return list(map(_own_copy, value))
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return value
    try:
        return copy.deepcopy(value)
    except (TypeError, RuntimeError):  # An open file or a lock.
        return value
