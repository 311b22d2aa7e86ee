"""Data loaders for an extra pass. Can go when a loader can be copied with workers of its own."""

from __future__ import annotations

import copy
from contextlib import contextmanager
from typing import Any, Iterable, Iterator

import torch
from torch.utils.data import DataLoader


def with_own_workers(loader: Any) -> Any:
    """Persistent workers keep their random streams, which an extra pass would advance."""
    if not isinstance(loader, DataLoader):
        return loader
    clone = copy.copy(loader)
    vars(clone).update(persistent_workers=False, _iterator=None)
    return clone


@contextmanager
def generators_restored(loaders: Iterable[object]) -> Iterator[None]:
    """A validation loader may share its generator with the training's."""
    owners = (each for loader in loaders for each in (loader, getattr(loader, 'sampler', None)))
    found = (getattr(owner, 'generator', None) for owner in owners)
    states = [(each, each.get_state()) for each in found if isinstance(each, torch.Generator)]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)
