"""Watching a run's learning rate, and keeping it constant whatever scheduler sets it."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any, Iterable, Mapping, Sequence

from torch import nn
from torch.optim import Optimizer

from mmavg.utils.errors import InputError, check_fraction
from mmavg.workdir.earlier_releases import constant_lr_state

# A peak that was tuned for a decay is often too high to hold. docs/accuracy.md has the figures.
DEFAULT_FRACTION = 0.5


@dataclass
class ConstantLR:
    """Between `hold` and `release`, each group has a share of its highest rate so far.

    So a warm-up stays and a decay goes. A warm-up may also lower some groups while it raises
    others, as YOLOv5's does for the biases, and those follow it down to their base rate.

    Schedulers must step outside of that span: many compute the next rate from the present one.
    """

    fraction: float
    # What the scheduled rates are multiplied by. It is 1 where they have the fraction in them.
    factor: float
    peaks: list[float] = field(default_factory=list)
    # By a group's index, the base rate down to which a warm-up is lowering it.
    floors: dict[int, float] = field(default_factory=dict)
    _bases: list[float] = field(default_factory=list)
    _held: list[tuple[dict[str, Any], Any, float]] = field(default_factory=list)

    def note_bases(self, optimizers: Iterable[Any]) -> None:
        """Note each group's base rate, before a warm-up has set another."""
        if not self._bases:
            groups = _groups_with_a_rate(optimizers)
            self._bases = [float(group.get('initial_lr', group['lr'])) for group in groups]

    def hold(self, optimizers: Sequence[Any]) -> None:
        """Set each group's rate to the constant one. A second call follows a rate set since."""
        self.restore()
        self.note_bases(optimizers)
        groups = _groups_with_a_rate(optimizers)
        rates = [float(group['lr']) for group in groups]
        if not any(self.peaks):  # The first step shows whether there is such a warm-up.
            self.floors = _lowered_by_a_warm_up(rates, self._bases)
        self.peaks += [0.0] * (len(groups) - len(self.peaks))  # A fine-tune adds groups.
        for index, (group, rate) in enumerate(zip(groups, rates)):
            highest = max(rate, self.floors.get(index, self.peaks[index]))
            self._held.append((group, group['lr'], highest))
            group['lr'] = self.factor * highest

    def release(self) -> None:
        """Put the scheduled rates back after the optimizer's step, and count them as used."""
        self.peaks[: len(self._held)] = [peak for _, _, peak in self._held]
        self.restore()

    def restore(self) -> None:
        """Put the scheduled rates back, without counting them as used."""
        for group, scheduled, peak in self._held:
            if group['lr'] == self.factor * peak:  # Or else it was set anew.
                group['lr'] = scheduled
        self._held = []


def _groups_with_a_rate(optimizers: Iterable[Any]) -> list[dict[str, Any]]:
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return [group for group in groups if group.get('lr') is not None]  # Adafactor has none.


def _lowered_by_a_warm_up(first_rates: list[float], bases: list[float]) -> dict[int, float]:
    """Find the groups that begin above their base rate while others begin below theirs."""
    pairs = list(zip(first_rates, bases))
    if not any(rate < base for rate, base in pairs):
        return {}
    return {index: base for index, (rate, base) in enumerate(pairs) if rate > base}


def constant_lr(
    hold_lr: object, saved: Mapping[str, Any] | None = None, option: str = 'hold_lr={}'
) -> ConstantLR | None:
    """Make what `hold_lr` asks for, and refuse to resume `saved` with anything else."""
    stored = saved.get('held') if saved else None
    if hold_lr is False:
        fraction = None
    elif hold_lr is True:
        fraction = stored or DEFAULT_FRACTION
    else:
        fraction = check_fraction('hold_lr', hold_lr)
    if saved and fraction != stored:
        how = f'with {option.format(stored)}' if stored else 'without a constant learning rate'
        raise InputError(
            f'The run was trained {how}, so resume it so. To change the schedule, start a new run '
            'from its weights.'
        )
    if fraction is None:
        return None
    if not saved:
        return ConstantLR(fraction, fraction)
    state = constant_lr_state(saved)
    return ConstantLR(fraction, state['factor'], list(state['peaks']), dict(state['floors']))


def constant_lr_state_of(constant: ConstantLR | None) -> dict[str, Any]:
    """Return the state for a checkpoint, as `constant_lr` takes it."""
    if constant is None:
        return {'held': None}
    return {
        'held': constant.fraction,
        'factor': constant.factor,
        'peaks': list(constant.peaks),
        'floors': dict(constant.floors),
    }


class RateWatch:
    """The latest learning rate with which a model was stepped."""

    def __init__(self, model: nn.Module) -> None:
        self.rate: float | None = None
        # All that have stepped the model, in that order.
        self.optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        self._model = model
        self._strangers: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def read(self, optimizer: Optimizer) -> None:
        """Note the rate of an optimizer that is about to step, if it is the model's first."""
        if optimizer not in self.optimizers and optimizer not in self._strangers:
            stepped = {id(each) for group in optimizer.param_groups for each in group['params']}
            if stepped.isdisjoint(map(id, self._model.parameters())):
                self._strangers.add(optimizer)
            else:
                self.optimizers[optimizer] = None
        if next(iter(self.optimizers), None) is optimizer:
            rate = optimizer.param_groups[0].get('lr')
            # A tensor may be on a GPU. At 0, torch steps an optimizer to make its state for a file.
            if isinstance(rate, float) and rate:
                self.rate = float(rate)
