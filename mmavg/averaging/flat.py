"""Flat tensors, allocated and moved in the fastest way for their device."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

_CACHE_LINE = 64


def empty(elements: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != 'cpu' or elements == 0:
        return torch.empty(elements, dtype=dtype, device=device)
    # numpy asks Linux for huge pages and torch does not. They save page faults and TLB misses.
    raw = np.empty(elements * dtype.itemsize + _CACHE_LINE, np.uint8)
    offset = -torch.from_numpy(raw).data_ptr() % _CACHE_LINE
    return torch.frombuffer(raw, dtype=dtype, count=elements, offset=offset)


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
