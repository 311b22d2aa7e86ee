"""Changing an object for a while, or a copy of it, where its library has no argument for that."""

from __future__ import annotations

import copy
from contextlib import contextmanager
from typing import Any, Iterator

from torch.utils.data import DataLoader


def nothing(*arguments: object, **keywords: object) -> None:
    """Do nothing, in place of a function that must not act."""


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Give an attribute another value within the block."""
    own = vars(owner).get(name)
    was_own = name in vars(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if was_own:
            setattr(owner, name, own)
        else:
            delattr(owner, name)


def with_own_workers(loader: Any) -> Any:
    """Copy a data loader, so that iterating the copy starts workers of its own.

    Persistent workers keep their random streams, which an extra pass would advance.
    """
    if not isinstance(loader, DataLoader):
        return loader
    clone = copy.copy(loader)
    vars(clone).update(persistent_workers=False, _iterator=None)
    return clone
