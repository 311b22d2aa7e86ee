"""Whether averages fit into the memory of the machine, or beside the training on its GPUs."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from pathlib import Path

import torch

_CONTAINER_LIMIT = Path('/sys/fs/cgroup/memory.max')
_SPARE = 0.05  # Of a GPU's memory, for fragmentation and for a larger batch than those so far.


def memory_of_a_rank() -> float:
    """Measure this rank's share of the machine's memory, in bytes."""
    memory = math.inf
    with suppress(AttributeError, ValueError):  # Windows does not tell.
        memory = os.sysconf('SC_PAGE_SIZE') * os.sysconf('SC_PHYS_PAGES')
    with suppress(OSError, ValueError):
        memory = min(memory, int(_CONTAINER_LIMIT.read_text()))
    return memory / int(os.environ.get('LOCAL_WORLD_SIZE', 1))


def has_room(gpu: torch.device, copies: int, bytes_per_copy: int) -> bool:
    """Tell, after an optimizer step, whether so many copies fit beside the training."""
    try:
        free, total = torch.cuda.mem_get_info(gpu)
        # Older releases of torch do not tell whether the process may use only a share.
        share = getattr(torch.cuda, 'get_per_process_memory_fraction', lambda _: 1)(gpu)
        usable = (1 - _SPARE) * min(free + torch.cuda.memory_reserved(gpu), share * total)
        # The first step's peak came before the optimizer had made its state.
        state = max(0, torch.cuda.memory_allocated(gpu) - bytes_per_copy)
        return torch.cuda.max_memory_allocated(gpu) + state + copies * bytes_per_copy <= usable
    except (RuntimeError, AssertionError):  # Not every allocator keeps these figures.
        return True
