"""Checks of hook arguments that need no runner."""

from __future__ import annotations

import difflib
import inspect
import re
from typing import Any, Collection, Iterable

import torch

from mmavg.errors import InputError


def refuse_unknown(hook_class: type, unknown: Iterable[str]) -> None:
    for name in unknown:
        known = {
            parameter.name
            for base in hook_class.__mro__
            if '__init__' in vars(base)
            for parameter in inspect.signature(vars(base)['__init__']).parameters.values()
            if parameter.kind is parameter.KEYWORD_ONLY
        }
        close = difflib.get_close_matches(name, known, n=1)
        remedy = f'Did you mean {close[0]}?' if close else f'It takes {", ".join(sorted(known))}.'
        raise InputError(f'{hook_class.__name__} has no argument {name!r}. {remedy}')


def refuse_together(given: Collection[str], *spellings: str) -> None:
    both = [name for name in spellings if name in given]
    if len(both) > 1:
        raise InputError(f'{" and ".join(both)} set the same thing. Give only one of them.')


def check_begin(begin: Any) -> float:
    is_count = isinstance(begin, int) and not isinstance(begin, bool) and begin >= 0
    if not is_count and not (isinstance(begin, float) and 0 <= begin < 1):
        raise InputError(
            'begin must be a whole number of epochs or iterations to leave out, such as 8, or '
            f'a share of the run below 1, such as 0.75, not {begin!r}.'
        )
    return begin


def check_prefix(prefix: Any) -> str:
    if not isinstance(prefix, str) or not re.fullmatch(r'\w[\w.+-]*', prefix):
        raise InputError(
            'prefix starts file names and metric keys, so it takes letters, digits and _ . + - '
            f"only, as in 'ema_', not {prefix!r}."
        )
    return prefix


def check_device(device: Any) -> Any:
    """Only the spelling: a config must stay usable for testing on a machine without the device."""
    try:
        if device is not None and not isinstance(device, int):
            torch.device(device)
    except (RuntimeError, TypeError):
        raise InputError(f"device must be None or such as 'cpu', not {device!r}.") from None
    return device
