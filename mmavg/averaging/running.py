"""A running average of named tensors, under both `AveragedModel` and the offline commands."""

from __future__ import annotations

from typing import AbstractSet, Mapping

import torch
from torch import Tensor

from mmavg.averaging.methods import Method
from mmavg.averaging.store import Store, is_float

STATISTICS = ('running_mean', 'running_var')


class RunningAverage:
    def __init__(self, method: Method, device: torch.device | None = None) -> None:
        self.method = method
        self.store = Store(device)
        self.n_averaged = 0

    def update(self) -> None:
        """Take a sample of the tensors that the store is bound to."""
        self.method.update(self.store, self.n_averaged)
        self.store.pull_copied()
        self.n_averaged += 1


def infinite_constants(buffers: Mapping[str, Tensor]) -> set[str]:
    """Buffers that hold infinity on purpose, as masks do. Interpolating them would give NaN."""
    return {
        name
        for name, tensor in buffers.items()
        if is_float(tensor) and not name.endswith(STATISTICS) and bool(tensor.isinf().any())
    }


def first_non_finite(
    tensors: Mapping[str, Tensor], buffers: AbstractSet[str] = frozenset()
) -> str | None:
    """The name of a tensor with NaN or infinity. Buffers other than statistics may be infinite."""
    floats = {name: tensor.detach() for name, tensor in tensors.items() if is_float(tensor)}
    # A sum is finite only if all its terms are, and it needs no scratch memory.
    totals: dict[torch.device, list[Tensor]] = {}
    for tensor in floats.values():
        totals.setdefault(tensor.device, []).append(tensor.sum().real)
    if all(bool(torch.stack(sums).isfinite().all()) for sums in totals.values()):
        return None
    for name, tensor in floats.items():
        may_be_infinite = name in buffers and not name.endswith(STATISTICS)
        if (tensor.isnan() if may_be_infinite else ~tensor.isfinite()).any():
            return name
    return None
