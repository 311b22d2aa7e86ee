"""Learning rates of the SWA phase. Each is a closed form of the iteration, not a recurrence."""

from __future__ import annotations

import math
from typing import Any

from mmengine import registry
from mmengine.optim import BaseOptimWrapper, _ParamScheduler
from mmengine.runner import Runner
from torch.optim import SGD

from mmavg.integrations.mmengine.registry import PARAM_SCHEDULERS
from mmavg.training.learning_rate import ConstantLR
from mmavg.utils.errors import InputError, check_between, check_int
from mmavg.workdir.earlier_releases import phase_share

_OPEN_END = 10**9


def default_share(optimizer: Any) -> float:
    """Give the share of an optimizer's rate at which the phase peaks, unless it is given one."""
    if isinstance(optimizer, BaseOptimWrapper):
        optimizer = optimizer.optimizer
    # SGD takes the paper's. With AdamW, that undid what the decay had gained: see docs/accuracy.md.
    return 1.0 if isinstance(optimizer, SGD) else 0.125


def all_schedulers(runner: Runner) -> list[Any]:
    """List the schedulers of all of a runner's optimizers. It is empty until they are built."""
    schedulers: Any = runner.param_schedulers or []
    if not isinstance(schedulers, dict):
        return schedulers
    groups = [group for group in schedulers.values() if isinstance(group, list)]
    return [scheduler for group in groups for scheduler in group]


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


class PhaseLR(_ParamScheduler):
    """Sets the learning rate of every iteration after `begin` epochs.

    In a config it takes `convert_to_iter_based=True`, which makes the runner pass `epoch_length`.

    Args:
        optimizer, epoch_length: The runner gives these.
        begin, end: Of the phase, in epochs.
        lr: The phase's peak, by default as `default_share` has it. Each group keeps its ratio.
        reference_lr: The rate to which the groups' initial rates have that ratio, where an earlier
            scheduler has changed them.
    """

    def __init__(
        self,
        optimizer: Any,
        epoch_length: int | None = None,
        lr: float | None = None,
        begin: int = 0,
        end: int = _OPEN_END,
        reference_lr: float | None = None,
    ) -> None:
        if epoch_length is None:
            raise InputError(f'{type(self).__name__} needs convert_to_iter_based=True.')
        self.epoch_length = check_int('epoch_length', epoch_length, 1)
        default_lr = optimizer.defaults['lr']
        self._has_own_lr, self._share = lr is not None, default_share(optimizer)
        lr = default_lr if lr is None else check_between('lr', lr, 0)
        self.scale = lr / (reference_lr or default_lr)
        self.begin_epoch = check_int('begin', begin, 0)
        self.shift = 0  # The epochs by which `move_to` has moved it.
        if begin >= end:
            raise InputError(
                f'{type(self).__name__} has begin={begin}, but ends with epoch {end}. Lower begin, '
                'or raise train_cfg.max_epochs.'
            )
        super().__init__(optimizer, 'lr', begin * epoch_length, end * epoch_length, by_epoch=False)

    @classmethod
    def build_iter_from_epoch(cls, *args: Any, by_epoch: bool = True, **kwargs: Any) -> PhaseLR:
        """Build it, as the runner does for `convert_to_iter_based=True`."""
        return cls(*args, **kwargs)

    def _rate(self, group: dict[str, Any], peak: float, iteration: int) -> float:
        raise NotImplementedError

    def _get_value(self) -> list[float]:
        """Compute each group's rate for the present iteration."""
        share = 1 if self._has_own_lr else self._share
        return [
            self._rate(group, initial * self.scale * share, self._global_step - self.begin)
            for group, initial in zip(self.optimizer.param_groups, self.base_values)
        ]

    def follow_constant(self, constant: ConstantLR | None) -> None:
        """Peak at the rate that was held before the phase, unless it has its own."""
        if constant is not None:
            self._share = constant.fraction

    def move_to(self, begin_epoch: int) -> None:
        """Begin after that many epochs instead, and last as long as before."""
        epochs = begin_epoch - self.begin_epoch
        self.begin_epoch = begin_epoch
        self.shift += epochs
        self.begin += epochs * self.epoch_length
        self.end += epochs * self.epoch_length

    def seek(self, iteration: int) -> None:
        """Set the rates for the iteration that follows `iteration` completed ones."""
        self._global_step = iteration
        if self.begin <= iteration < self.end:
            for group, value in zip(self.optimizer.param_groups, self._get_value()):
                group['lr'] = value
        self._last_value = [group['lr'] for group in self.optimizer.param_groups]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the position and the default peak from a checkpoint."""
        # The config decides all but the position and the default, and MMEngine may hand over the
        # state of another scheduler that once stood at this place in the list.
        if 'begin_epoch' in state_dict:
            self._global_step = state_dict['_global_step']
            self._share = phase_share(state_dict)


@PARAM_SCHEDULERS.register_module()
class CyclicSWALR(PhaseLR):
    """Lowers the rate in each epoch along a cosine, from `lr` to `lr / 100` (arXiv 2012.12645).

    A config gives it `begin` and perhaps `end` in epochs, and `convert_to_iter_based=True`. Without
    `lr` it takes the default of `add_swa_phase`. Each parameter group keeps its ratio to the
    optimizer's rate, or to `reference_lr` where an earlier scheduler has changed the groups' rates.

    Examples:
        Add three cycles that peak at 0.01 to a run of six epochs:

        ```python
        train_cfg = dict(max_epochs=9)
        param_scheduler = [
            dict(type='mmavg.CyclicSWALR', lr=0.01, begin=6, convert_to_iter_based=True),
        ]
        default_hooks = dict(
            swa=dict(type='mmavg.SWAHook'), swa_phase=dict(type='mmavg.SWAPhaseHook')
        )
        ```
    """

    def _rate(self, group: dict[str, Any], peak: float, iteration: int) -> float:
        return _cosine(peak, peak / 100, iteration % self.epoch_length / self.epoch_length)


@PARAM_SCHEDULERS.register_module()
class ConstantSWALR(PhaseLR):
    """Moves the rate to `lr` along a cosine of one epoch, and holds it there (arXiv 1803.05407).

    A config gives it `begin` and perhaps `end` in epochs, and `convert_to_iter_based=True`. Without
    `lr` it takes the default of `add_swa_phase`. Each parameter group keeps its ratio to the
    optimizer's rate, or to `reference_lr` where an earlier scheduler has changed the groups' rates.

    Examples:
        Add three epochs at a rate of 0.01 to a run of six:

        ```python
        train_cfg = dict(max_epochs=9)
        param_scheduler = [
            dict(type='mmavg.ConstantSWALR', lr=0.01, begin=6, convert_to_iter_based=True),
        ]
        default_hooks = dict(
            swa=dict(type='mmavg.SWAHook'), swa_phase=dict(type='mmavg.SWAPhaseHook')
        )
        ```
    """

    def _rate(self, group: dict[str, Any], peak: float, iteration: int) -> float:
        if iteration == 0:
            group['swa_start_lr'] = group['lr']  # Saved with the optimizer, so resuming keeps it.
        progress = min(iteration / self.epoch_length, 1)
        return _cosine(group.get('swa_start_lr', peak), peak, progress)


@PARAM_SCHEDULERS.register_module()
class EndAtEpoch:
    """Builds an iteration-based scheduler without an `end` as if the run had `end` epochs."""

    @staticmethod
    def build_iter_from_epoch(
        optimizer: Any, epoch_length: int, scheduler: dict[str, Any], end: int
    ) -> _ParamScheduler:
        """Build the wrapped scheduler with its end in iterations."""
        defaults = {'optimizer': optimizer, 'end': end * epoch_length}
        return registry.PARAM_SCHEDULERS.build(scheduler, default_args=defaults)
