"""Whether averages fit into the memory of the machine, and whether they may stay on its GPUs."""

from __future__ import annotations

import math
import os
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import AbstractSet, Mapping

import torch
from torch import nn

from mmavg.averaging.live import LiveTensors
from mmavg.utils.text import format_size

_CONTAINER_LIMIT = Path('/sys/fs/cgroup/memory.max')
# Of a GPU's memory. No peak of the training is estimated, since a later batch may be larger.
_MOST_OF_A_GPU = 0.1


def memory_of_a_rank() -> float:
    """Measure this rank's share of the machine's memory, in bytes."""
    memory = math.inf
    with suppress(AttributeError, ValueError):  # Windows does not tell.
        memory = os.sysconf('SC_PAGE_SIZE') * os.sysconf('SC_PHYS_PAGES')
    with suppress(OSError, ValueError):
        memory = min(memory, int(_CONTAINER_LIMIT.read_text()))
    return memory / int(os.environ.get('LOCAL_WORLD_SIZE', 1))


def why_not_on_the_gpus(needed: Mapping[torch.device, int]) -> str | None:
    """Say why so many bytes cannot stay on each of these devices. It is None if they can."""
    for device, size in needed.items():
        if device.type != 'cuda':
            continue
        free, total = _memory_of(device)
        if size > _MOST_OF_A_GPU * total:
            limit = f'more than a tenth of the {format_size(total)} of {device}'
        elif size > free:
            limit = f'and {device} has {format_size(free)} free'
        else:
            continue
        return f'with the back-up for a swap it needs {format_size(size)}, {limit}'
    return None


def place_for_a_back_up(model: nn.Module, left_out: AbstractSet[str]) -> torch.device | None:
    """Choose the host for a copy of a model's tensors, or None if that may lie beside them."""
    if why_not_on_the_gpus(bytes_by_device(model, left_out)) is None:
        return None
    return torch.device('cpu')


def _memory_of(gpu: torch.device) -> tuple[int, int]:
    """Measure the bytes that this process can still take on a GPU, and all that it may have."""
    free, total = torch.cuda.mem_get_info(gpu)
    # Older releases of torch do not tell whether the process may use only a share.
    if hasattr(torch.cuda, 'get_per_process_memory_fraction'):
        total = int(total * torch.cuda.get_per_process_memory_fraction(gpu))
    in_use = torch.cuda.memory_allocated(gpu)
    cached = torch.cuda.memory_reserved(gpu) - in_use
    return max(0, min(free + cached, total - in_use)), total


def bytes_by_device(model: nn.Module, left_out: AbstractSet[str]) -> Counter[torch.device]:
    """Measure one copy of a model's tensors in float32 or wider, by the device that they are on."""
    tensors = LiveTensors(model).tensors
    held = {id(tensor): tensor for name, tensor in tensors.items() if name not in left_out}
    sizes: Counter[torch.device] = Counter()
    for tensor in held.values():
        sizes[tensor.device] += tensor.numel() * max(4, tensor.element_size())
    return sizes
