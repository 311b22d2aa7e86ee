"""Torch's batched operations on lists of tensors. Can go when they are public."""

from __future__ import annotations

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors


def lerp_all(averages: list[Tensor], sources: list[Tensor], weight: float) -> None:
    """Move each average towards its source. All must have one device and dtype."""
    if averages[0].is_cpu:  # There, the kernel for a tensor of weights is the faster one by 6%.
        torch._foreach_lerp_(averages, sources, [averages[0].new_full((), weight)] * len(averages))
    else:
        torch._foreach_lerp_(averages, sources, weight)


def flatten_all(tensors: list[Tensor]) -> Tensor:
    """Join the elements of all tensors in one vector, which for a single one may be a view."""
    return _flatten_dense_tensors(tensors)
