"""Running a model without leaving a trace in it or in any random stream."""

from __future__ import annotations

import logging
import random
from collections import deque
from contextlib import contextmanager
from functools import partial
from itertools import chain
from types import ModuleType
from typing import Any, Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mmavg.utils.modules import INTERNAL_ATTRIBUTES, unwrap

# Far enough for `head.assigner.history`, and short of the object graph behind a stray reference.
_DEPTH = 3
_SCALARS = frozenset({bool, int, float, str, type(None)})


@contextmanager
def private_random_streams(model: nn.Module, seed: int | None = None) -> Iterator[None]:
    """Restore Python's, numpy's and torch's generators on exit, and seed them inside if asked."""
    tensors = chain(model.parameters(), model.buffers())
    gpus = sorted({tensor.device.index for tensor in tensors if tensor.is_cuda})
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(gpus):
            if seed is not None:
                random.seed(seed)
                np.random.seed(seed)
                torch.default_generator.manual_seed(seed)
                for index in gpus:
                    torch.cuda.default_generators[index].manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def preserved(
    model: nn.Module, others: Sequence[object] = (), exempt: object = None
) -> Iterator[None]:
    """Undo what happens to buffers, train modes and plain attributes, also those of `others`."""
    modules = list(model.modules())
    undo: list[Callable[[], Any]] = [partial(setattr, m, 'training', m.training) for m in modules]
    seen = set(map(id, (*modules, exempt)))
    # A wrapper's own state tracks communication, which cannot be undone.
    for owner in (*(module for module in modules if unwrap(module) is module), *others):
        attributes = vars(owner)
        undo.append(partial(_refill, attributes, dict(attributes)))
        for name in attributes.keys() - INTERNAL_ATTRIBUTES:
            _record(attributes[name], _DEPTH, seen, undo)
    try:
        yield
    finally:
        with torch.no_grad():
            for step in undo:
                step()


def _record(value: Any, depth: int, seen: set[int], undo: list[Callable[[], Any]]) -> None:
    if type(value) in _SCALARS or id(value) in seen or depth == 0:
        return
    seen.add(id(value))
    children: Any = ()
    if isinstance(value, Tensor):
        if value.is_leaf and not isinstance(value, nn.Parameter):
            undo.append(partial(_restore_tensor, value, value.detach().clone()))
    elif isinstance(value, np.ndarray):
        if value.flags.writeable:
            undo.append(partial(np.copyto, value, value.copy()))
    elif isinstance(value, torch.Generator):
        undo.append(partial(value.set_state, value.get_state()))
    elif isinstance(value, dict):
        undo.append(partial(_refill, value, dict(value)))
        children = dict.values(value)
    elif isinstance(value, (list, set, deque)):
        undo.append(partial(_refill, value, list(value)))
        children = value
    elif isinstance(value, tuple):
        children = value
    elif hasattr(value, '__dict__') and not isinstance(value, (type, ModuleType, logging.Logger)):
        _record(vars(value), depth, seen, undo)
    for child in children:
        _record(child, depth - 1, seen, undo)


def _restore_tensor(tensor: Tensor, saved: Tensor) -> None:
    if tensor.shape != saved.shape:
        tensor.data = saved
    elif tensor.layout == torch.strided and 0 not in tensor.stride() and not tensor.is_inference():
        tensor.copy_(saved)


def _refill(container: Any, content: Any) -> None:
    if isinstance(container, dict):
        for key in container.keys() - content.keys():
            del container[key]
        for key, value in content.items():
            if key not in container or container[key] is not value:
                container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(content)
