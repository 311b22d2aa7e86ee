"""The arguments that the plain loop, Lightning and the Trainer share, and the track they make."""

from __future__ import annotations

import sys
from dataclasses import dataclass, replace
from typing import Any, Callable, Sequence

from mmavg.averaging.methods import Method, Power
from mmavg.averaging.model import resolve_device
from mmavg.averaging.tensors import check_patterns
from mmavg.training.cadence import Cadence, ThinningCadence, check_begin, steps_left_out
from mmavg.training.host import Host
from mmavg.training.tracks import (
    DEFAULT_WIDTH,
    OTHER_WIDTHS,
    Sampling,
    Track,
    TrackConfig,
    WidthsTrack,
)
from mmavg.utils.errors import InputError, check_choice, check_int, check_prefix
from mmavg.workdir.metrics import Preference

Device = Any  # A torch.device, its name or its index; None for the model's own.


@dataclass(frozen=True)
class Settings:
    """The arguments of `Averager`, which are checked at once, long before there is a model."""

    method: Method | None = None
    begin: float = 0
    interval: int = 1
    metric: str | None = None
    rule: str | None = None
    budget: int = 4
    device: Device = None
    prefix: str = 'swa_'
    copy: Sequence[str] = ()
    eval_interval: int = 1
    refresh: Callable[[Any], object] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.method, (Method, type(None))):
            raise InputError(f'method must be such as mmavg.Uniform(), not {self.method!r}.')
        timing = check_begin(self.begin), check_int('interval', self.interval, 1)
        if self.method is None and timing != (0, 1):
            raise InputError('begin and interval need a method, such as method=mmavg.Uniform().')
        if not isinstance(self.metric, (str, type(None))):
            raise InputError(f'metric must be the name of one score, not {self.metric!r}.')
        check_choice('rule', self.rule, ('greater', 'less', None))
        check_int('budget', self.budget, 0)
        check_int('eval_interval', self.eval_interval, 1)
        if not (self.refresh is None or callable(self.refresh)):
            raise InputError(f'refresh must be a function of the model, not {self.refresh!r}.')
        resolve_device(self.device)
        check_patterns(self.copy)
        check_prefix(self.prefix)

    @property
    def preference(self) -> Preference:
        """The key and the direction that they ask for."""
        return Preference(self.metric or 'auto', self.rule)

    def first_sample(self, total_steps: int | None) -> int:
        """Find the step of the first sample, and refuse one that the run does not reach."""
        if 0 < self.begin < 1 and total_steps is None:
            raise InputError(
                f'begin={self.begin} is a share of the run, whose length is not known. Give '
                'total_steps, or a trainer its number of steps, or give begin in steps.'
            )
        first = steps_left_out(self.begin, total_steps or 0) + self.interval
        if total_steps is not None and first > total_steps:
            raise InputError(
                f'With begin={self.begin} and interval={self.interval}, the first sample is due at '
                f'step {first}, but the run has {total_steps}. Lower begin or interval.'
            )
        return first

    def track(self, host: Host, total_steps: int | None) -> Track:
        """Make the track that these settings ask for, in a run of that length."""
        config = TrackConfig(
            self._sampling(total_steps),
            name=host.traits.name,
            prefix=self.prefix,
            device=resolve_device(self.device),
            copy=check_patterns(self.copy),
            asked=self.preference,
            eval_interval=self.eval_interval,
            max_keep=1,
        )
        if self.method is None:
            return WidthsTrack(host.model, replace(config, budget=self.budget))
        if self.refresh is not None:
            config = replace(config, update_bn=1)  # The function is one call, however long.
        return Track(host.model, config)

    def _sampling(self, total_steps: int | None) -> Sampling:
        """Plan how and when to sample in a run of that length."""
        if self.method is None:
            # No end is set, so that a longer resume samples as an unbroken run does.
            thinning = ThinningCadence(1, 1, sys.maxsize, sigma_rel=min(OTHER_WIDTHS))
            return Sampling(Power(DEFAULT_WIDTH), thinning)
        first = self.first_sample(total_steps)
        cadence = Cadence(first, self.interval, total_steps or sys.maxsize)
        return Sampling(self.method, cadence, begin=first - self.interval)
