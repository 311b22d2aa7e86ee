"""Estimating BatchNorm statistics anew for averaged weights."""

from __future__ import annotations

from typing import Any, Callable, Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mmavg.averaging.isolation import preserved


def _is_batchnorm(module: nn.Module) -> bool:
    # By its attributes, since mmcv's SyncBatchNorm does not derive from torch's base class.
    return (
        getattr(module, 'num_batches_tracked', None) is not None
        and getattr(module, 'running_mean', None) is not None
        and hasattr(module, 'momentum')
        and not isinstance(module, nn.modules.instancenorm._InstanceNorm)
    )


@torch.no_grad()
def refresh_batchnorm(
    model: nn.Module, batches: Iterable[Any], forward: Callable[[Any], Any]
) -> None:
    """Set each layer's statistics to their mean over `batches` and ranks, and change nothing else.

    A layer that `model.train()` leaves frozen, or that no batch reaches, keeps its own.
    """
    with preserved(model):
        model.train()
        layers: list[Any] = [m for m in model.modules() if m.training and _is_batchnorm(m)]
        if not layers:
            return
        for layer in layers:
            layer.momentum = None  # A cumulative mean, whose first batch replaces the old values.
            layer.num_batches_tracked.zero_()
        for batch in batches:
            forward(batch)
        sums = [_weighted_statistics(layer) for layer in layers]
    totals = torch.cat([part.to(sums[0].device) for part in sums])
    if dist.is_available() and dist.is_initialized():
        dist.all_reduce(totals)
    for layer, total in zip(layers, totals.cpu().split([len(part) for part in sums])):
        if total[0] > 0:
            mean, variance = (total[1:] / total[0]).chunk(2)
            layer.running_mean.copy_(mean)
            layer.running_var.copy_(variance)


def _weighted_statistics(layer: Any) -> Tensor:
    statistics = torch.cat([layer.running_mean.new_ones(1), layer.running_mean, layer.running_var])
    return statistics.double() * layer.num_batches_tracked
