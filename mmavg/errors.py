"""Errors that a user can mend, which the commands print as one line, and argument checks."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Sequence, TypeVar

T = TypeVar('T')


class InputError(ValueError):
    """A bad argument, config or file. The message names the cause and the remedy."""


class WriteError(OSError):
    """A file could not be written. Any earlier file of that name is whole."""


def describe_mismatch(error: RuntimeError) -> str:
    """What a failed `load_state_dict` found, on one line."""
    return ' '.join(str(error).split('\n')[1:]).strip()[:300]


def one_line(error: BaseException) -> str:
    message = str(error).partition('\n')[0][:300]
    return (
        message
        if isinstance(error, (InputError, WriteError))
        else f'{type(error).__name__}: {message}'
    )


def check_int(name: str, value: object, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f'{name} must be an integer of at least {minimum}, not {value!r}.')
    return int(value)


def check_between(name: str, value: object, low: float, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not low < float(value) < high:
        below = '' if high == math.inf else f' and below {high:g}'
        raise InputError(f'{name} must be a number above {low:g}{below}, not {value!r}.')
    return float(value)


def check_bool(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f'{name} must be True or False, not {value!r}.')
    return value


def check_choice(name: str, value: T, choices: Sequence[object]) -> T:
    if value not in tuple(choices):
        raise InputError(f'{name} must be {" or ".join(map(repr, choices))}, not {value!r}.')
    return value
