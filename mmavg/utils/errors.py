"""Errors that a user can mend, which the commands print as one line, and argument checks."""

from __future__ import annotations

import math
import re
from importlib.metadata import distributions
from importlib.util import find_spec
from numbers import Integral, Real
from typing import Sequence, TypeVar

T = TypeVar('T')
_RESERVED_PREFIXES = {
    'raw_': 'the raw weights',
    'stock_ema_': "MMEngine's EMA",
    'swa_search_': "a search's result",
}

# The modules of the `det` extra, with the packages of OneDL's fork that have the same modules.
_ONEDL = {'mmengine': 'onedl-mmengine', 'mmcv': 'onedl-mmcv', 'mmdet': 'onedl-mmdetection'}


class InputError(ValueError):
    """A bad argument, config or file. The message names the cause and the remedy.

    Examples:
        >>> try:
        ...     mmavg.Window(0)
        ... except mmavg.InputError as error:
        ...     print(error)
        k must be ...
    """


class WriteError(OSError):
    """A file could not be written. Any earlier file of that name is whole."""


def uses_onedl() -> bool:
    """Tell whether a part of OneDL's fork is installed, which OpenMMLab's would overwrite."""
    return any(list(distributions(name=package)) for package in _ONEDL.values())


def install_hint(module: str, purpose: str, extra: str = 'det') -> str:
    """Say how to install the `module` that `purpose` needs."""
    lack = f'{purpose} needs {module}, which is not installed.'
    if extra == 'det' and module not in _ONEDL:
        return f'{lack} Install the toolbox that provides it.'
    if extra == 'det' and uses_onedl():
        return f"{lack} This environment has OneDL's fork, so run: pip install {_ONEDL[module]}"
    hint = (
        f'{lack} Install mmavg with its {extra} extra: pip install ".[{extra}]" in a clone, or '
        f'pip install "mmavg[{extra}] @ URL" for a wheel or git URL.'
    )
    if module == 'mmengine':
        hint += ' Projects other than MMDetection need only: pip install mmengine'
    return hint


def require(module: str, purpose: str) -> None:
    """Raise an `InputError` with that hint unless the module is installed."""
    if find_spec(module) is None:
        raise InputError(install_hint(module, purpose))


def describe_mismatch(error: RuntimeError) -> str:
    """Put what a failed `load_state_dict` found on one line."""
    return ' '.join(str(error).split('\n')[1:]).strip()[:300]


def one_line(error: BaseException) -> str:
    """Shorten an error to one line, with its type unless it is one of mmavg's own."""
    message = str(error).partition('\n')[0][:300]
    if isinstance(error, (InputError, WriteError)):
        return message
    return f'{type(error).__name__}: {message}'


def check_int(name: str, value: object, minimum: int) -> int:
    """Return the argument `name` as an int, and refuse anything but one of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f'{name} must be an integer of at least {minimum}, not {value!r}.')
    return int(value)


def check_between(name: str, value: object, low: float, high: float = math.inf) -> float:
    """Return the argument `name` as a float, and refuse any not between the two bounds."""
    if isinstance(value, bool) or not isinstance(value, Real) or not low < float(value) < high:
        below = '' if high == math.inf else f' and below {high:g}'
        raise InputError(f'{name} must be a number above {low:g}{below}, not {value!r}.')
    return float(value)


def check_fraction(name: str, value: object) -> float:
    """Return the argument `name` as a float, and refuse any not above 0 and up to 1."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) <= 1:
        raise InputError(f'{name} must be a number above 0 and up to 1, not {value!r}.')
    return float(value)


def check_bool(name: str, value: object) -> bool:
    """Return the argument `name`, and refuse anything but True or False."""
    if not isinstance(value, bool):
        raise InputError(f'{name} must be True or False, not {value!r}.')
    return value


def check_choice(name: str, value: T, choices: Sequence[object]) -> T:
    """Return the argument `name`, and refuse it unless it is one of `choices`."""
    if value not in tuple(choices):
        raise InputError(f'{name} must be {" or ".join(map(repr, choices))}, not {value!r}.')
    return value


def check_prefix(prefix: object) -> str:
    """Return a prefix, and refuse one that cannot start a file's name."""
    if not isinstance(prefix, str) or not re.fullmatch(r'\w[\w.+-]*', prefix):
        raise InputError(
            'prefix starts file names and metric keys, so it takes letters, digits and _ . + - '
            f"only, as in 'ema_', not {prefix!r}."
        )
    if prefix.lower() in _RESERVED_PREFIXES:
        raise InputError(
            f'The prefix {prefix} is that of {_RESERVED_PREFIXES[prefix.lower()]}. Use another, '
            "as 'swa_'."
        )
    return prefix
