"""Estimating BatchNorm statistics anew for averaged weights."""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack
from typing import Any, Callable, Iterable, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mmavg.averaging.isolation import preserved
from mmavg.compat.modules import is_instance_norm

Batch = TypeVar('Batch')


def training_batchnorms(model: nn.Module) -> list[Any]:
    """The layers whose statistics move in the model's present mode."""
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
    calls: Counter[nn.Module] = Counter()

    def weigh_equally(layer: Any, inputs: object) -> None:
        # Not `momentum=None`, which only torch's own layers understand.
        calls[layer] += 1
        layer.momentum = 1 / calls[layer]

    with preserved(model), ExitStack() as hooks:
        model.train()
        layers = training_batchnorms(model)
        if not layers:
            return
        for layer in layers:
            layer.running_mean.zero_()
            layer.running_var.fill_(1)
            hooks.callback(layer.register_forward_pre_hook(weigh_equally).remove)
        for batch in batches:
            forward(batch)
        sums = [_statistics(layer) * calls[layer] for layer in layers]
    for layer, total in zip(layers, _summed_over_ranks(sums)):
        if total[0] > 0:
            mean, variance = (total[1:] / total[0]).chunk(2)
            layer.running_mean.copy_(mean)
            layer.running_var.copy_(variance)


def _statistics(layer: Any) -> Tensor:
    parts = [layer.running_mean.new_ones(1), layer.running_mean, layer.running_var]
    return torch.cat(parts).cpu().double()  # On the host, since some devices have no float64.


def _summed_over_ranks(sums: list[Tensor]) -> list[Tensor]:
    if not (dist.is_available() and dist.is_initialized()):
        return sums
    gathered = [sums] * dist.get_world_size()
    dist.all_gather_object(gathered, sums)
    return [torch.stack(of_layer).sum(0) for of_layer in zip(*gathered)]
