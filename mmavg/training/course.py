"""How far a training has come and at which learning rate, noted for `report` and the advice."""

from __future__ import annotations

import time
import weakref
from typing import NamedTuple

from torch import nn
from torch.optim import Optimizer

from mmavg.workdir.folder import RunFolder
from mmavg.workdir.record import Milestone

_SECONDS_BETWEEN_ROWS = 60


class Extent(NamedTuple):
    done: int
    total: int | None = None
    unit: str = 'iteration'


class Course:
    """No method waits for another rank or for a device. Only rank 0 has a `folder`."""

    def __init__(
        self, folder: RunFolder | None, model: nn.Module, step: int, extent: Extent
    ) -> None:
        self._folder = folder
        self._model = model
        self._step = step
        self._extent = extent
        self._optimizer: weakref.ref[Optimizer] | None = None
        self._strangers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._rate: float | None = None
        self._peak_rate = folder.peak_rate() if folder else None
        self._noted: Milestone | None = None
        self.note()

    @property
    def is_complete(self) -> bool:
        return self._extent.total is not None and self._extent.done >= self._extent.total

    def read_rate(self, optimizer: Optimizer) -> None:
        """Of all optimizers in the process, the first that steps this model counts."""
        if self._optimizer is None and optimizer not in self._strangers:
            stepped = {id(each) for group in optimizer.param_groups for each in group['params']}
            if stepped.isdisjoint(map(id, self._model.parameters())):
                self._strangers.add(optimizer)
            else:
                self._optimizer = weakref.ref(optimizer)
        if self._optimizer is not None and self._optimizer() is optimizer:
            rate = optimizer.param_groups[0].get('lr')
            if isinstance(rate, float):  # A tensor may be on a GPU.
                self._rate, self._peak_rate = float(rate), float(max(rate, self._peak_rate or 0))

    def advance(self, step: int, extent: Extent) -> None:
        ends_an_epoch = extent.unit == 'epoch' and extent != self._extent
        self._step, self._extent = step, extent
        if ends_an_epoch or time.monotonic() > self._next_row:
            self.note()

    def note(self, is_end: bool = False) -> None:
        self._next_row = time.monotonic() + _SECONDS_BETWEEN_ROWS
        if self._folder is None or (self._noted and self._noted.is_end):
            return
        rates = self._rate, self._peak_rate
        row = Milestone(self._folder.start.id, self._step, *self._extent, *rates, is_end)
        if row != self._noted:
            self._noted = row
            self._folder.add(row)
