"""Whether a run is still going, and how far it is."""

from __future__ import annotations

from dataclasses import dataclass

from mmavg.utils.locks import is_locked
from mmavg.workdir.record import RunRecord

RUNNING, STOPPED, FINISHED, UNKNOWN = 'running', 'stopped', 'finished', 'unknown'


@dataclass(frozen=True)
class RunState:
    """A run's status, and how many of its epochs or iterations are done."""

    status: str
    done: int = 0
    total: int | None = None
    unit: str = 'epoch'

    @property
    def progress(self) -> list[int] | None:
        """`[done, total]`, if the run's length is known."""
        return None if self.total is None else [self.done, self.total]

    def __str__(self) -> str:
        if self.total is None:
            return f'{self.status}, at {self.unit} {self.done}' if self.done else self.status
        return f'{self.status}, {self.done} of {self.total} {self.unit}s'


def state_of(record: RunRecord) -> RunState:
    """Find out how far the newest training in the folder is."""
    start = record.latest
    milestones = record.milestones_of(start)
    if start is None or not milestones:
        return RunState(UNKNOWN if start else FINISHED)
    last = milestones[-1]
    if last.is_end:
        return RunState(FINISHED, last.done, last.total or last.done, last.unit)
    status = RUNNING if is_locked(record.folder) else STOPPED
    return RunState(status, last.done, last.total or None, last.unit)


def status_line(record: RunRecord) -> str:
    """Say how far the newest training is, and of a stopped one how it goes on."""
    state, start = state_of(record), record.latest
    if state.status != STOPPED or start is None:
        return f'Status: {state}.'
    if start.log:  # Only MMEngine's trainings have a log, and the flag.
        return f'Status: {state}. Train with --resume to finish it.'
    return f'Status: {state}. Resume it from its newest checkpoint to finish it.'
