"""Holding a learning rate at its highest value so far, whatever scheduler sets it."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from torch.optim import Optimizer

from mmavg.utils.errors import InputError, check_fraction

# A peak that was tuned for a decay is often too high to hold. docs/accuracy.md has the figures.
DEFAULT_FRACTION = 0.5


def held_fraction(hold_lr: object, resumed: Mapping[str, Any] | None = None) -> float | None:
    """The share of the peak that `hold_lr` asks for. True leaves a resumed run at its own."""
    stored = resumed.get('held') if resumed else None
    if isinstance(hold_lr, bool):
        fraction = (stored or DEFAULT_FRACTION) if hold_lr else None
    else:
        fraction = check_fraction('hold_lr', hold_lr)
    if resumed and fraction != stored:
        raise InputError(f'The run was trained with hold_lr={stored or False}, so resume it so.')
    return fraction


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
