"""Replacing an attribute for a while, where a trainer offers no argument or event for it."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterator


def nothing(*arguments: object, **keywords: object) -> None:
    """In place of a function that must not act."""


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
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
