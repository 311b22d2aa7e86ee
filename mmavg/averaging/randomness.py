"""The random streams that a pass may draw from."""

from __future__ import annotations

import random
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, Callable, Iterable, Iterator

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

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
            self._setters.append(partial(backend.set_rng_state, state, *which))
        self._setters += chain.from_iterable(map(_setters_of, sources))

    def restore(self) -> None:
        for setter in self._setters:
            setter()


def _accelerators(model: nn.Module) -> list[tuple[Any, torch.device]]:
    devices = {tensor.device for tensor in chain(model.parameters(), model.buffers())}
    backends = ((getattr(torch, device.type, None), device) for device in devices)
    return [(each, device) for each, device in backends if hasattr(each, 'get_rng_state')]


def _setters_of(source: object) -> Iterator[Callable[[], object]]:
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
    """What puts a generator back to where it stands now."""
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
