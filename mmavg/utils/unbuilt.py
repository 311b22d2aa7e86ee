"""Stand-ins for a pickle's objects, which keep what it says of them and run none of its code."""

from __future__ import annotations

import copyreg
import pickle
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, ClassVar, Iterable, Iterator

# Settings as users keep them. Another object may be a program, so no file of ours passes it on.
_SETTINGS = ('argparse.Namespace', 'types.SimpleNamespace', 'typing.Any', 'omegaconf.')
_THEIR_PARTS = ('collections.defaultdict', 'builtins.dict', 'builtins.list', 'builtins.long')
_SCALARS = ('int', 'float', 'bool', 'str', 'unicode', 'tuple')


class Unbuilt(dict):
    """As a dict it has the object's items, if any. Its `state` mostly has the attributes."""

    module: ClassVar[str]
    name: ClassVar[str]
    arguments: tuple[object, ...]
    state: Any = None
    elements: tuple[object, ...] = ()
    is_called = False  # Or else it was made without its `__init__`.
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __new__(cls, *arguments: object) -> Unbuilt:
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __init__(self, *arguments: object) -> None:
        self.is_called = True

    def __setstate__(self, state: object) -> None:
        self.state = state

    def extend(self, elements: Iterable[object]) -> None:
        """Take the items that pickle gives to a list."""
        self.elements += tuple(elements)

    def append(self, element: object) -> None:
        """Take one item that pickle gives to a list."""
        self.extend([element])

    def __reduce_ex__(self, protocol: object) -> Any:
        new: Any = copyreg.__newobj__  # type: ignore[attr-defined]
        kind, arguments = type(self), self.arguments
        making = (kind, arguments) if self.is_called else (new, (kind, *arguments))
        return *making, self.state, iter(self.elements), iter(self.items())


@lru_cache(maxsize=1024)
def stand_in(module: str, name: str) -> type[Unbuilt]:
    """Make the class that stands for one that a file names."""
    return type('Unbuilt', (Unbuilt,), {'module': module, 'name': name})


def unbuilt_names(value: object) -> set[str]:
    """Collect the names of the classes that have stand-ins anywhere in a value."""
    kinds = (each if isinstance(each, type) else type(each) for each in _parts(value, set()))
    return {f'{kind.module}.{kind.name}' for kind in kinds if issubclass(kind, Unbuilt)}


def is_a_setting(name: str) -> bool:
    """Tell whether a class is known to hold nothing but settings."""
    name = name.replace('__builtin__', 'builtins')
    is_plain = name in _THEIR_PARTS or name in (f'builtins.{each}' for each in _SCALARS)
    return is_plain or name.startswith(_SETTINGS) or name.endswith('.AttributeDict')


def _parts(value: object, seen: set[int]) -> Iterator[object]:
    """Yield a value and all that it holds, each once."""
    if id(value) in seen:
        return
    seen.add(id(value))
    yield value
    inner: list[object] = [*value, *value.values()] if isinstance(value, dict) else []
    if isinstance(value, Unbuilt):
        inner += [value.arguments, value.state, value.elements]
    elif isinstance(value, (list, tuple, set, frozenset)):
        inner += value
    for each in inner:
        yield from _parts(each, seen)


class _Pickler(pickle._Pickler):
    """Writes each stand-in under the name of the class that it stands for."""

    def save_global(self, value: Any, name: str | None = None) -> None:
        """Write a reference to a class."""
        if isinstance(value, type) and issubclass(value, Unbuilt):
            self.write(pickle.GLOBAL + f'{value.module}\n{value.name}\n'.encode())  # type: ignore[attr-defined]
        else:
            super().save_global(value, name)  # type: ignore[misc]


# For `torch.save`: it writes each stand-in as the object that it stands for.
REWRITING_PICKLE = SimpleNamespace(__name__='rewriting_pickle', Pickler=_Pickler)
