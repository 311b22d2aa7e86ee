"""When to sample. It is a function of the step alone, so a resumed run needs no state for it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator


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

    def samples_at(self, step: int) -> bool:
        if step < self.first or (step % self.accumulation and step != self.last):
            return False
        previous_update = (step - 1) // self.accumulation * self.accumulation
        latest_due = step - (step - self.first) % self.interval
        return latest_due > previous_update

    def steps(self, after: int = 0) -> Iterator[int]:
        return filter(self.samples_at, range(max(self.first, after + 1), self.last + 1))

    @property
    def spacing(self) -> int:
        """The mean number of steps between two samples."""
        return max(self.interval, self.accumulation)
