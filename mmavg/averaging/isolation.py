"""Undoing what a pass does to a model's modules and to its optimizers."""

from __future__ import annotations

from collections import deque
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mmavg.averaging.randomness import GENERATORS, setter_of
from mmavg.utils.modules import INTERNAL_ATTRIBUTES, is_lazy, parts_of, unwrap
from mmavg.utils.patching import nothing, replaced

Undo = Callable[[], object]
_WILL_SEND = 'require_forward_param_sync'
_DEPTH = 3  # As of a dict with a list of tensors for each loader.
_LONGEST = 1000  # A longer container holds data, whose items a pass only reads.


@contextmanager
def preserved(*owners: object) -> Iterator[None]:
    """Restore their own attributes, and of a model each module's, with its mode and buffers.

    Lists, dicts, tensors and arrays get their content back. No other object is looked into, since
    a module may refer to anything: to its trainer, to a file, or to a corpus on disk.
    """
    models = [each for each in owners if isinstance(each, nn.Module)]
    others = [each for each in owners if not isinstance(each, nn.Module)]
    modules = [module for model in models for module in model.modules()]
    undo: list[Undo] = [partial(setattr, each, 'training', each.training) for each in modules]
    undo += map(undo_sending, modules)
    # A wrapper's other state tracks communication, which cannot be undone.
    inner = [module for module in modules if unwrap(module) is module]
    for buffers in (parts_of(module).buffers for module in inner):
        undo.append(partial(_refill, buffers, dict(buffers)))
        undo += [_undo_writes(b) for b in buffers.values() if b is not None and not is_lazy(b)]
    for attributes in map(vars, (*inner, *others)):
        undo.append(partial(_refill, attributes, dict(attributes)))
        for name in attributes.keys() - INTERNAL_ATTRIBUTES:
            undo += _undo_changes(attributes[name], _DEPTH)
    try:
        yield
    finally:
        with torch.no_grad():
            for step in undo:
                step()


def undo_sending(module: nn.Module) -> Undo:
    """DDP sends the buffers with the first forward after a step, which must be the trainer's."""
    if _WILL_SEND not in vars(module):
        return nothing
    return partial(setattr, module, _WILL_SEND, getattr(module, _WILL_SEND))


@contextmanager
def attributes_restored(*owners: object) -> Iterator[None]:
    """Undo assignments to their attributes, or to their keys if they are dicts."""
    tables = [each if isinstance(each, dict) else vars(each) for each in owners]
    with ExitStack() as stack:
        for table in tables:
            stack.callback(_refill, table, dict(table))
        yield


@contextmanager
def resting(optimizers: Sequence[Any]) -> Iterator[None]:
    """Keep the optimizers' rates and modes. The model's weights must be restored after this.

    A schedule-free optimizer moves the weights in `eval()` and `train()`. It does the first on
    entry, so that the model has what a validation scores, and neither to weights put in later.
    """
    groups = [group for each in optimizers for group in each.param_groups]
    modal = [each for each in optimizers if hasattr(each, 'eval') and hasattr(each, 'train')]
    with attributes_restored(*groups, *modal), ExitStack() as stack:
        for optimizer in modal:
            optimizer.eval()
            stack.enter_context(replaced(optimizer, 'eval', nothing))
            stack.enter_context(replaced(optimizer, 'train', nothing))
        yield


def _undo_changes(value: Any, depth: int) -> Iterator[Undo]:
    children: Any = ()
    if isinstance(value, Tensor):
        if _is_plain(value):
            yield _undo_writes(value)
    elif isinstance(value, np.ndarray):
        if value.flags.owndata and value.flags.writeable:  # So it is no mapped file.
            yield partial(np.copyto, value, value.copy())
    elif isinstance(value, GENERATORS):
        yield setter_of(value)
    elif isinstance(value, dict):
        yield partial(_refill, value, dict(value))
        children = dict.values(value)
    elif isinstance(value, (list, set, deque)):
        yield partial(_refill, value, list(value))
        children = value
    elif isinstance(value, tuple):
        children = value
    for child in children if depth > 1 and len(children) <= _LONGEST else ():
        yield from _undo_changes(child, depth - 1)


def _is_plain(tensor: Tensor) -> bool:
    """A tensor that cannot be resized lies in memory of another's, such as a mapped file."""
    is_dense = type(tensor) is Tensor and tensor.layout == torch.strided
    if not (is_dense and tensor.is_leaf):
        return False
    return getattr(tensor.untyped_storage(), 'resizable', lambda: True)()  # Torch 2.1 cannot tell.


def _undo_writes(tensor: Tensor) -> Undo:
    saved = tensor.detach().clone()

    def undo() -> None:
        if tensor.shape != saved.shape:
            tensor.data = saved
        elif tensor.is_cpu and tensor.layout == torch.strided and torch.equal(tensor, saved):
            return  # It may lie in a file.
        elif tensor.layout == torch.strided and 0 not in tensor.stride():
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.copy_(saved)

    return undo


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
