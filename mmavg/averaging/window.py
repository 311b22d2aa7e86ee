"""The mean of the latest samples."""

from __future__ import annotations

from typing import Mapping, Sequence

import torch
from torch import Tensor

from mmavg.averaging.memory import WeightMemory
from mmavg.averaging.methods import Method
from mmavg.averaging.store import Store, empty
from mmavg.utils.errors import check_int

# Subtracting a snapshot whose squared norm is this far above the rest would leave its rounding
# error behind in the mean.
_OUTLIER_RATIO = 1e3


class Window(Method):
    """The equal mean of the latest `k` samples (LAWA, arXiv 2209.14981), kept on the CPU.

    A sample adds itself and subtracts the one that leaves. Every `k`-th sample rebuilds the mean
    instead, so rounding cannot build up and the cost per sample still does not grow with `k`.

    Examples:
        The mean of 3 and 4:

        >>> layer = torch.nn.Linear(1, 1, bias=False)
        >>> averaged = mmavg.AveragedModel(layer, method=mmavg.Window(2))
        >>> for value in (1, 2, 3, 4):
        ...     _ = layer.weight.data.fill_(value)
        ...     averaged.update_parameters(layer)
        >>> round(averaged.module.weight.item(), 2)
        3.5
    """

    def __init__(self, k: int) -> None:
        self.k = check_int('k', k, 1)
        self._memory = WeightMemory(self.k)

    @property
    def n_snapshots(self) -> int:
        """The `k` samples that it keeps."""
        return self.k

    def unshared(self) -> Method:
        """Return an instance with an empty window of its own."""
        return Window(self.k)

    @property
    def snapshots(self) -> list[dict[str, Tensor]]:
        """The samples in the window, oldest first."""
        return self._memory.get_attr('model_state')

    def restore(self, snapshots: Sequence[Mapping[str, Tensor]], n_averaged: int) -> None:
        """Take back a saved window."""
        self._memory = WeightMemory(self.k)
        for step, snapshot in enumerate(snapshots, n_averaged - len(snapshots)):
            self._memory.update(step, snapshot)

    def update(self, store: Store, n_averaged: int) -> None:
        """Take a sample into the window, and make the average the window's mean."""
        if n_averaged == 0:
            self._memory = WeightMemory(self.k)
        entering = store.sources_on_host()
        leaving = self.snapshots[0] if len(self._memory) == self.k else None
        self._memory.adopt(n_averaged, entering)
        if leaving is None:
            _fold(store, entering, len(self._memory))
        elif (n_averaged + 1) % self.k == 0 or not self._slide(store, entering, leaving):
            for count, snapshot in enumerate(self.snapshots, 1):
                _fold(store, snapshot, count)

    def _slide(self, store: Store, entering: dict[str, Tensor], leaving: dict[str, Tensor]) -> bool:
        """Swap one sample for another in the mean, and say whether that was precise enough."""
        for block in store.averaged_blocks:
            new, old = block.as_flat(entering), block.as_flat(leaving)
            if not _energy(old) <= _OUTLIER_RATIO * _energy(new):  # Also true of NaN.
                return False
            change = torch.sub(new, old, out=empty(len(new), new.dtype, new.device))
            block.flat.add_(block.receive(change), alpha=1 / self.k)
        return True


def _energy(flat: Tensor) -> float:
    """Compute the squared norm."""
    return torch.vdot(flat, flat).item().real


def _fold(store: Store, snapshot: Mapping[str, Tensor], count: int) -> None:
    """Take a snapshot into a mean as its sample number `count`."""
    # A running lerp leaves constant tensors bit-identical, which a sum and a division do not.
    for block in store.averaged_blocks:
        sample = block.receive(block.as_flat(snapshot))
        if count == 1:
            block.flat.copy_(sample)
        else:
            block.flat.lerp_(sample, 1 / count)
