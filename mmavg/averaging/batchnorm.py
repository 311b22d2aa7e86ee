"""Estimating BatchNorm statistics anew for averaged weights."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any, Callable, Iterable, TypeVar

import torch
from torch import Tensor, nn

from mmavg.averaging.isolation import preserved
from mmavg.utils.modules import is_instance_norm, uncompiled
from mmavg.utils.ranks import failing_together, from_all_ranks

Batch = TypeVar('Batch')


def training_batchnorms(model: nn.Module) -> list[Any]:
    """Return the layers whose statistics move in the model's present mode."""
    # By their attributes, since mmcv's SyncBatchNorm does not derive from torch's base class.
    return [
        module
        for module in model.modules()
        if module.training
        and getattr(module, 'num_batches_tracked', None) is not None
        and getattr(module, 'running_mean', None) is not None
        and hasattr(module, 'momentum')
        and not is_instance_norm(module)
    ]


@torch.no_grad()
def refresh_batchnorm(
    model: nn.Module, batches: Iterable[Batch], forward: Callable[[Batch], object]
) -> None:
    """Set each layer's statistics to their mean over `batches` and ranks, and change nothing else.

    A layer that `model.train()` leaves frozen, or that no batch reaches, keeps its own.
    """
    with failing_together():
        layers, sums = _summed_statistics(model, batches, forward)
    for layer, of_ranks in zip(layers, zip(*from_all_ranks(sums))):
        total = torch.stack(of_ranks).sum(0)
        if total[0] > 0:
            mean, variance = (total[1:] / total[0]).chunk(2)
            layer.running_mean.copy_(mean)
            layer.running_var.copy_(variance)


def _summed_statistics(
    model: nn.Module, batches: Iterable[Batch], forward: Callable[[Batch], object]
) -> tuple[list[Any], list[Tensor]]:
    """Run the batches, and sum for each layer its calls, their means and their variances."""
    with preserved(model), uncompiled(), ExitStack() as hooks:
        model.train()
        layers = training_batchnorms(model)
        sums = [torch.zeros_like(_statistics(layer)) for layer in layers]
        for layer, total in zip(layers, sums):
            # Each call then leaves its own statistics. The hook holds no count in Python, since
            # torch.compile would specialise on each of its values.
            layer.momentum = 1.0
            layer.running_mean.zero_()
            layer.running_var.fill_(1)
            hooks.callback(layer.register_forward_hook(partial(_add_statistics, total)).remove)
        if layers:
            for batch in batches:
                forward(batch)
    return layers, [total.cpu() for total in sums]


def _add_statistics(total: Tensor, layer: Any, inputs: object, output: object) -> None:
    total.add_(_statistics(layer))


def _statistics(layer: Any) -> Tensor:
    one = layer.running_mean.new_ones(1, dtype=torch.float32)
    return torch.cat([one, layer.running_mean, layer.running_var])
