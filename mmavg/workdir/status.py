"""Whether a run is still going, and how far it is."""

from __future__ import annotations

from dataclasses import dataclass

from mmavg.utils.files import is_locked
from mmavg.workdir.record import RunRecord

RUNNING, STOPPED, FINISHED, UNKNOWN = 'running', 'stopped', 'finished', 'unknown'
DECAYED = 0.12  # Of the highest learning rate, so that one step down to a tenth counts.


@dataclass(frozen=True)
class RunState:
    status: str
    done: int = 0
    total: int | None = None
    unit: str = 'epoch'
    rate_left: float | None = None  # The latest learning rate as a share of the highest.

    @property
    def has_decayed(self) -> bool:
        return self.rate_left is not None and self.rate_left < DECAYED

    @property
    def progress(self) -> list[int] | None:
        return None if self.total is None else [self.done, self.total]

    def __str__(self) -> str:
        if self.total is None:
            return f'{self.status}, at {self.unit} {self.done}' if self.done else self.status
        return f'{self.status}, {self.done} of {self.total} {self.unit}s'


def state_of(record: RunRecord) -> RunState:
    """Of the newest training in the folder."""
    start = record.latest
    milestones = record.milestones_of(start)
    if start is None or not milestones:
        return RunState(UNKNOWN if start else FINISHED)
    last = milestones[-1]
    status = FINISHED if last.is_end else RUNNING if is_locked(record.folder) else STOPPED
    total = last.total or (last.done if last.is_end else None)
    rated = next((row for row in reversed(milestones) if row.rate is not None), last)
    rate_left = (rated.rate or 0) / rated.peak_rate if rated.peak_rate else None
    return RunState(status, last.done, total, last.unit, rate_left)
