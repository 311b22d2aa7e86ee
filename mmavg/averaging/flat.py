"""Basic operations on flat tensors, each in the fastest way for its device."""

from __future__ import annotations

import ctypes
from typing import Callable

import numpy as np
import torch
from torch import Tensor

_CACHE_LINE = 64


def empty(elements: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != 'cpu' or elements == 0:
        return torch.empty(elements, dtype=dtype, device=device)
    # numpy asks Linux for huge pages and torch does not. They save page faults and TLB misses.
    raw = np.empty(elements * dtype.itemsize + _CACHE_LINE, np.uint8)
    return torch.frombuffer(raw, dtype=dtype, count=elements, offset=-raw.ctypes.data % _CACHE_LINE)


def concatenate(parts: list[Tensor]) -> Tensor:
    return torch.cat(
        parts, out=empty(sum(map(Tensor.numel, parts)), parts[0].dtype, parts[0].device)
    )


def transfer(flat: Tensor, device: torch.device) -> Tensor:
    """Move a flat tensor, through pinned memory between a GPU and the host."""
    if flat.is_cuda and device.type == 'cpu':
        return torch.empty(flat.shape, dtype=flat.dtype, pin_memory=True).copy_(flat)
    if flat.device.type == 'cpu' and device.type == 'cuda':
        return flat.pin_memory().to(device, non_blocking=True)
    return flat.to(device)


def joiner(parts: list[Tensor]) -> Callable[[], Tensor]:
    """`torch.cat(parts)` for small, dense CPU tensors, at a tenth of its cost for each.

    The result reads by address, so it is void once a part's storage is resized. `Tensor.numpy`
    would forbid that resizing, and so change the model.
    """
    if not all(type(part) is Tensor and part.data_ptr() for part in parts):
        return lambda: torch.cat(parts)
    spans = [memoryview((ctypes.c_char * p.nbytes).from_address(p.data_ptr())) for p in parts]
    return lambda: torch.frombuffer(bytearray().join(spans), dtype=parts[0].dtype)


def lerp_all(averages: list[Tensor], sources: list[Tensor], weight: float) -> None:
    """For tensors of one device and dtype."""
    if averages[0].is_cpu:  # There, the kernel for a tensor of weights is the faster one by 6%.
        torch._foreach_lerp_(averages, sources, [averages[0].new_full((), weight)] * len(averages))
    else:
        torch._foreach_lerp_(averages, sources, weight)
