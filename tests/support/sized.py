"""Models whose memory is nearly all in a few weights, and which train without a backward pass."""

import gc
from contextlib import contextmanager

import torch
from torch import nn

LAYERS, WIDTH = 32, 128
COPY = LAYERS * WIDTH * WIDTH * 4  # The bytes of `ballast`.


def ballast():
    return nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS))


@torch.no_grad()
def drift(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.mul_(0.99).add_(0.001)


@contextmanager
def peak_on_the_card():
    """Yield a function that gives the most copies of `ballast` that were added in the block."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    yield lambda: (torch.cuda.max_memory_allocated() - before) / COPY
