"""Keeping an extra pass apart from the training.

A pass may change a model's modules, its optimizers and the random streams, all of which are put
back here. It may also swap in weights of its own, which a `Witness` notices.
"""

from __future__ import annotations

import random
from collections import deque
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any, Callable, Dict, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.data import DataLoader

from mmavg.utils.modules import INTERNAL_ATTRIBUTES, is_compiled, is_lazy, parts_of, unwrap
from mmavg.utils.packed import buffers_are_weights
from mmavg.utils.patching import nothing, replaced
from mmavg.utils.sharding import local

Undo = Callable[[], object]
_WILL_SEND = 'require_forward_param_sync'
_DEPTH = 3  # As of a dict with a list of tensors for each loader.
_LONGEST = 1000  # A longer container holds data, whose items a pass only reads.


@contextmanager
def preserved(*owners: object) -> Iterator[None]:
    """Restore the attributes of objects on exit, and of a model each module's mode and buffers.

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
    for module in inner:
        buffers = parts_of(module).buffers
        undo.append(partial(_refill, buffers, dict(buffers)))
        if not buffers_are_weights(module):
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


def mode_setter(model: nn.Module) -> Undo:
    """Return what puts each of a model's modules back into the mode that it has now."""
    modes = {module: module.training for module in model.modules()}

    def set_modes() -> None:
        if any(module.training != mode for module, mode in modes.items()):
            model.train(modes[model])  # An adapter may merge itself into a weight, or out of it.
        for module, mode in modes.items():
            module.training = mode

    return set_modes


def undo_sending(module: nn.Module) -> Undo:
    """Return what puts back DDP's flag for sending its buffers.

    DDP sends the buffers with the first forward after a step, which must be the trainer's.
    """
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
def optimizers_held_still(optimizers: Sequence[Any]) -> Iterator[None]:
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
    """Yield the steps that give a value, and what it holds, its present content back."""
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
    if depth > 1 and len(children) <= _LONGEST:
        for child in children:
            yield from _undo_changes(child, depth - 1)


def _is_plain(tensor: Tensor) -> bool:
    """Tell whether a tensor is a dense one that owns its memory, and so no mapped file."""
    is_dense = type(tensor) is Tensor and tensor.layout == torch.strided
    if not (is_dense and tensor.is_leaf):
        return False
    return getattr(tensor.untyped_storage(), 'resizable', lambda: True)()  # Torch 2.1 cannot tell.


def _undo_writes(tensor: Tensor) -> Undo:
    """Return what gives a tensor its present values back."""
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
    """Give a dict, a list or a set this content, in place."""
    if isinstance(container, dict):
        for key in container.keys() - content.keys():
            del container[key]
        for key, value in content.items():
            if key not in container or container[key] is not value:
                container[key] = value
    else:
        container.clear()
        if isinstance(container, set):
            container.update(content)
        else:
            container.extend(content)


GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# The parts of a loader that may have a generator of their own.
_PARTS = ('sampler', 'batch_sampler', 'collate_fn', 'data_collator', 'dataset', 'base_dataloader')


class RandomState:
    """Where all streams stand now: Python's, numpy's, the CPU's and those of the model's devices.

    Args:
        sources: More generators, or loaders and collators that hold some.
    """

    def __init__(self, model: nn.Module, sources: Iterable[object] = ()) -> None:
        self._setters: list[Callable[[], object]] = [
            partial(random.setstate, random.getstate()),
            partial(np.random.set_state, np.random.get_state()),
            partial(torch.set_rng_state, torch.get_rng_state()),
        ]
        for backend, device in _accelerators(model):
            which = () if device.type == 'mps' else (device,)
            state = backend.get_rng_state(*which)
            self._setters.append(partial(_set_if_changed, backend, state, *which))
        self._setters += chain.from_iterable(map(_setters_of, sources))

    def restore(self) -> None:
        """Put every stream back to where it stood."""
        for setter in self._setters:
            setter()


def _set_if_changed(backend: Any, state: Tensor, *device: torch.device) -> None:
    """Put a device's stream back only if it has moved: setting it reseeds cuDNN's LSTM dropout."""
    if not torch.equal(backend.get_rng_state(*device), state):
        backend.set_rng_state(state, *device)


def _accelerators(model: nn.Module) -> list[tuple[Any, torch.device]]:
    devices = {tensor.device for tensor in chain(model.parameters(), model.buffers())}
    backends = ((getattr(torch, device.type, None), device) for device in devices)
    return [(each, device) for each, device in backends if hasattr(each, 'get_rng_state')]


def _setters_of(source: object) -> Iterator[Callable[[], object]]:
    """Yield what puts back each generator that a source is or holds."""
    if isinstance(source, GENERATORS):
        yield setter_of(source)
        return
    # A collator makes its own at its first call. A loader never does, and must be free to go.
    late = () if isinstance(source, DataLoader) else ('generator', 'rng')
    for name, value in getattr(source, '__dict__', {}).items():
        if value is None and name in late:
            yield partial(setattr, source, name, None)
        elif isinstance(value, GENERATORS) or (name in _PARTS and value is not source):
            yield from _setters_of(value)


def setter_of(generator: Any) -> Callable[[], object]:
    """Return what puts a generator back to where it stands now."""
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, 'state', generator.bit_generator.state)
    if isinstance(generator, random.SystemRandom):  # It has no state.
        return lambda: None
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state())


@contextmanager
def private_random_streams(
    model: nn.Module, seed: int | None = None, sources: Iterable[object] = ()
) -> Iterator[None]:
    """Put all streams back on exit. With a `seed`, the global ones start from it inside."""
    state = RandomState(model, sources)
    try:
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            for backend, device in _accelerators(model):
                of_each = getattr(backend, 'default_generators', None)
                (of_each[device.index] if of_each else backend).manual_seed(seed)
        yield
    finally:
        state.restore()


Excerpt = Dict[str, Tensor]
_VALUES = 64  # Of each parameter.


def excerpt_of(model: nn.Module) -> Excerpt:
    """Copy some values of each parameter that trains.

    The others are left out, since an adapter may merge itself into them.
    """
    trained = {n: p for n, p in model.named_parameters() if p.requires_grad and not is_lazy(p)}
    # One at a time, since flattening copies a tensor that is laid out channels last.
    flat = ((n, local(p).detach().flatten()) for n, p in trained.items() if not p.is_sparse)
    return {name: each[:: len(each) // _VALUES + 1].clone() for name, each in flat}


def first_difference(one: Excerpt, other: Excerpt) -> str | None:
    """Return the name of a parameter that differs by more than a cast or a rounding explains."""
    for name, ours in one.items():
        theirs = other.get(name)
        if theirs is None or theirs.shape != ours.shape or not len(ours):
            continue
        rounding = 16 * torch.finfo(torch.float32).eps
        if ours.dtype != theirs.dtype:
            rounding = max(torch.finfo(each.dtype).eps for each in (ours, theirs))
        if (ours - theirs.to(ours)).abs().max() > rounding * ours.abs().max():
            return name
    return None


class Witness:
    """Notes the weights with which a model next runs forward.

    Its hook is gone from then on, so the pass runs as without it. A compiled model gets none, since
    it would be compiled anew, and is judged by the weights that it has when the pass ends.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._modules = set(map(id, model.modules()))
        self.given = excerpt_of(model)
        self._seen: Excerpt | None = None
        self._hook = None if is_compiled(model) else register_module_forward_pre_hook(self._note)

    def _note(self, module: nn.Module, inputs: object) -> None:
        if id(module) in self._modules:
            self.stop()

    def stop(self) -> Excerpt:
        """Stop watching, and return the weights that were seen."""
        if self._hook is not None:
            self._hook.remove()
        if self._seen is None:
            self._seen = excerpt_of(self._model)
        return self._seen
