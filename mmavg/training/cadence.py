"""When to sample. It is a function of the step alone, so a resumed run needs no state for it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Iterator

from mmavg.utils.errors import InputError


@dataclass(frozen=True)
class Cadence:
    """Samples are due at the end of steps `first`, `first + interval`, ... up to `last`.

    Steps are epochs or iterations, counted from 1. A due sample waits for the next optimizer
    step, which comes every `accumulation` steps and at `last`; those that wait together are one.
    """

    first: int
    interval: int
    last: int
    accumulation: int = 1

    @classmethod
    def ending_at(cls, last: int, begin: int, interval: int, accumulation: int) -> Cadence:
        """Space samples evenly after `begin`, so that the last falls on the last step."""
        return cls(begin + 1 + (last - begin - 1) % interval, interval, last, accumulation)

    def samples_at(self, step: int, previous_update: int | None = None) -> bool:
        """Tell whether a sample is due at `step`, after an optimizer step at `previous_update`."""
        if step < self.first or (step % self.accumulation and step != self.last):
            return False
        if previous_update is None:
            previous_update = (step - 1) // self.accumulation * self.accumulation
        return self._latest_due(step) > previous_update

    def _latest_due(self, step: int) -> int:
        return step - (step - self.first) % self.interval

    def steps(self, after: int = 0) -> Iterator[int]:
        """Yield the steps at which it samples, from the one after `after` on."""
        return filter(self.samples_at, range(max(self.first, after + 1), self.last + 1))

    @property
    def spacing(self) -> int:
        """The mean number of steps between two samples."""
        return max(self.interval, self.accumulation)

    @property
    def count(self) -> int:
        """About how many samples the whole run takes; exact without accumulation."""
        return max(0, (self.last - self.first) // self.spacing + 1)


@dataclass(frozen=True)
class ThinningCadence(Cadence):
    """Samples grow rarer as a power EMA's window grows: 8 to 16 within `sigma_rel` of the time."""

    sigma_rel: float = 1

    def _latest_due(self, step: int) -> int:
        interval = 1 << max(0, int(step * self.sigma_rel / 8).bit_length() - 1)
        return step if step == self.last else step - step % interval


def check_begin(begin: float) -> float:
    """Return `begin`, and refuse anything but a count or a share of the run."""
    is_count = isinstance(begin, int) and not isinstance(begin, bool) and begin >= 0
    if not is_count and not (isinstance(begin, float) and 0 <= begin < 1):
        raise InputError(
            'begin must be a whole number of epochs or steps to leave out, such as 8, or '
            f'a share of the run below 1, such as 0.75, not {begin!r}.'
        )
    return begin


def steps_left_out(begin: float, total: int) -> int:
    """Turn `begin` into steps. Below 1 it is a share of `total`, rounded down."""
    # By its decimal digits: the float 0.29 times 100 is just below 29.
    return int(begin) if begin >= 1 else math.floor(Fraction(str(begin)) * total)
