"""Which tensors have a mean, and which hold values that are not finite."""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import AbstractSet, Mapping, Sequence

import torch
from torch import Tensor

from mmavg.averaging.store import is_float
from mmavg.utils.errors import InputError

STATISTICS = ('running_mean', 'running_var')


def check_patterns(patterns: Sequence[str]) -> tuple[str, ...]:
    """Return the argument `copy` as a tuple, and refuse anything but patterns of names."""
    patterns = (patterns,) if isinstance(patterns, str) else patterns
    if not isinstance(patterns, (list, tuple)) or not all(isinstance(p, str) for p in patterns):
        raise InputError(f"copy must list names such as ['*.codebook'], not {patterns!r}.")
    return tuple(patterns)


def matching(names: AbstractSet[str], pattern: str) -> set[str]:
    """Return the names that the pattern matches whole, or after some dot."""
    return {n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f'*.{pattern}')}


def without_a_mean(
    tensors: Mapping[str, Tensor], untrained: AbstractSet[str], patterns: Sequence[str] = ()
) -> set[str]:
    """Return the masks and unit vectors among the `untrained` tensors, and what `patterns` name."""
    named = set().union(*(matching(tensors.keys(), pattern) for pattern in patterns))
    floats = (name for name in untrained if is_float(tensors[name]))
    return named | {n for n in floats if _is_unit_vector(n, tensors) or _is_mask(n, tensors[n])}


def _is_unit_vector(name: str, tensors: Mapping[str, Tensor]) -> bool:
    # Spectral norm has weight_u beside weight_orig, or as a parametrization `_u`.
    beside_original = any(name[:-2] + ending in tensors for ending in ('_orig', '_bar'))
    return name.endswith(('._u', '._v')) or (name.endswith(('_u', '_v')) and beside_original)


def _is_mask(name: str, tensor: Tensor) -> bool:
    """Tell whether an untrained tensor is a mask, of which a mean makes no sense."""
    if name.endswith(STATISTICS):
        return False
    if 'mask' in name.rpartition('.')[2].lower() and ((tensor == 0) | (tensor == 1)).all():
        return True
    # Infinity on purpose, as in attention masks. Interpolating it would give NaN.
    return not tensor.sum().isfinite() and bool(tensor.isinf().any())


def first_non_finite(
    tensors: Mapping[str, Tensor], untrained: AbstractSet[str] = frozenset()
) -> str | None:
    """Name a tensor with NaN or infinity, if there is one.

    An untrained one may hold infinity, unless it is one of BatchNorm's statistics.
    """
    floats = {name: tensor.detach() for name, tensor in tensors.items() if is_float(tensor)}
    # A sum is finite only if all its terms are, and it needs no scratch memory.
    totals: dict[torch.device, list[Tensor]] = {}
    for tensor in floats.values():
        totals.setdefault(tensor.device, []).append(tensor.sum().real)
    if all(bool(torch.stack(sums).isfinite().all()) for sums in totals.values()):
        return None
    for name, tensor in floats.items():
        may_be_infinite = name in untrained and not name.endswith(STATISTICS)
        if (tensor.isnan() if may_be_infinite else ~tensor.isfinite()).any():
            return name
    return None
