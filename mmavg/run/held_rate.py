"""Holding a learning rate at its highest value so far, whatever scheduler sets it."""

from __future__ import annotations

from typing import Any, Sequence

from torch.optim import Optimizer


class HeldRate:
    """Between `hold` and `release`, each group has `fraction` of its peak.

    Schedulers must step outside of that, since many compute the next rate from the present one.
    """

    def __init__(self, fraction: float, peaks: Sequence[float] = ()) -> None:
        self.fraction = fraction
        self.peaks = list(peaks)
        self._scheduled: list[tuple[dict[str, Any], Any]] = []

    def hold(self, optimizers: Sequence[Optimizer]) -> None:
        self.release()
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self.peaks += [0.0] * (len(groups) - len(self.peaks))  # A fine-tune adds groups.
        for index, group in enumerate(groups):
            if group.get('lr') is not None:  # Adafactor may have none.
                self._scheduled.append((group, group['lr']))
                self.peaks[index] = max(self.peaks[index], float(group['lr']))
                group['lr'] = self.fraction * self.peaks[index]

    def release(self) -> None:
        for group, rate in self._scheduled:
            group['lr'] = rate
        self._scheduled = []
