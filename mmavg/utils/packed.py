"""Recognising quantised weights, which no optimizer trains and of which there is no mean."""

from __future__ import annotations

from typing import Any, Iterator

import torch
from torch import Tensor, nn

from mmavg.utils.modules import is_lazy, parts_of
from mmavg.utils.sharding import is_a_shard

_PACKING_DTYPES = (torch.int8, torch.uint8, torch.int16, torch.int32)
_LARGEST_COUNTER = 1024  # A smaller buffer of integers may well change, and costs little.


def is_opaque(tensor: Tensor) -> bool:
    """Tell whether a tensor is one that supports few operations, as those of torchao do."""
    if tensor.requires_grad or is_lazy(tensor):
        return False
    wraps_others = hasattr(tensor, '__tensor_flatten__') and not is_a_shard(tensor)
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 2
    return wraps_others or is_narrow or tensor.is_quantized


def bytes_of(tensor: Any) -> Iterator[Tensor]:
    """Yield the bytes of an opaque tensor, one vector for each plain tensor inside it."""
    if hasattr(tensor, '__tensor_flatten__'):
        for name in tensor.__tensor_flatten__()[0]:
            yield from bytes_of(getattr(tensor, name))
    else:
        plain = tensor.int_repr() if tensor.is_quantized else tensor
        yield plain.reshape(-1).view(torch.uint8)


def buffers_are_weights(module: nn.Module) -> bool:
    """Tell whether a layer's buffers are frozen weights, such as packed ones with their scales."""
    for name, buffer in parts_of(module).buffers.items():
        if buffer is None or is_lazy(buffer):
            continue
        is_packed = buffer.dtype in _PACKING_DTYPES and buffer.numel() > _LARGEST_COUNTER
        if name == 'weight' or is_packed or is_opaque(buffer):
            return True
    return False
