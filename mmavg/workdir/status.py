"""Whether a run is still going, how far it is, and at which learning rates it trained."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from mmavg.checkpoint.config_text import Settings, parse_settings
from mmavg.checkpoint.reading import read_checkpoint
from mmavg.utils.errors import InputError
from mmavg.utils.files import is_locked
from mmavg.workdir.importer.logs import Log, log_folders, read_log
from mmavg.workdir.record import RunRecord, Start

RUNNING, STOPPED, FINISHED, UNKNOWN = 'running', 'stopped', 'finished', 'unknown'
_DECAYED = 0.12  # Of the highest learning rate, so that one step down to a tenth counts.


@dataclass(frozen=True)
class RunState:
    status: str
    done: int = 0
    total: int | None = None
    unit: str = 'epoch'
    rate_left: float | None = None  # The latest learning rate as a share of the highest.

    @property
    def has_decayed(self) -> bool:
        return self.rate_left is not None and self.rate_left < _DECAYED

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
    if start is None:
        return RunState(FINISHED)
    course = record.course(start)
    if not course or course[-1].start != start.id:
        return _logged_state(record, start)
    last = course[-1]
    status = FINISHED if last.is_end else RUNNING if is_locked(record.folder) else STOPPED
    total = last.total or (last.done if last.is_end else None)
    rated = next((row for row in reversed(course) if row.rate is not None), last)
    # The log has to tell where no optimizer did: in torch 2.1, compiling switches their hooks off.
    rate_left = (
        (rated.rate or 0) / rated.peak_rate if rated.peak_rate else _rate_left(record, start)
    )
    return RunState(status, last.done, total, last.unit, rate_left)


def _rate_left(record: RunRecord, start: Start) -> float | None:
    rates = [rate for _, rate in learning_rates(record, start)]
    return rates[-1] / max(rates) if any(rates) else None


def _log_of(record: RunRecord, start: Start) -> Log:
    folder = log_folders(record.folder).get(start.log)
    return read_log(folder, start.log) if folder else Log(start.log)


def _logged_state(record: RunRecord, start: Start) -> RunState:
    """Of a run without mmavg, or of a release that noted no milestones."""
    log = _log_of(record, start)
    loop = (log.settings or _saved_settings(record, start)).get('train_cfg') or {}
    total = loop.get('max_epochs' if start.unit == 'epoch' else 'max_iters')
    steps = [row.step for row in record.history(start)]
    steps += [file.step or 0 for file in record.files if file.start == start.id]
    for row in log.progress[-1:]:
        steps.append((row.epoch or 1) - 1 if start.unit == 'epoch' else row.iteration)
    done = max([start.step, *steps])
    rate_left = _rate_left(record, start)
    if not isinstance(total, int):
        return RunState(UNKNOWN, done, None, start.unit, rate_left)
    status = FINISHED if done >= total else RUNNING if is_locked(record.folder) else STOPPED
    return RunState(status, done, total, start.unit, rate_left)


def _saved_settings(record: RunRecord, start: Start) -> Settings:
    """The config in the start's latest file, for a run whose log is gone."""
    files = (file for file in record.files if file.start == start.id)
    if latest := max(files, key=lambda file: file.step or 0, default=None):
        with suppress(InputError):
            checkpoint = read_checkpoint(record.locate(latest), lazy=True, skip_objects=True)
            return parse_settings(str((checkpoint.get('meta') or {}).get('cfg') or ''))
    return {}


def learning_rates(record: RunRecord, start: Start) -> list[tuple[float, float]]:
    """By step, of a start and of those that it goes on from."""
    rates: list[tuple[float, float]] = []
    for name, limit in reversed(record.lineage(start).items()):
        noted = [
            (float(row.step), row.rate)
            for row in record.milestones
            if row.start == name and row.rate is not None
        ]
        own = _logged_rates(record, record.starts[name]) or noted
        rates += [(step, rate) for step, rate in own if step <= limit]
    return rates


def _logged_rates(record: RunRecord, start: Start) -> list[tuple[float, float]]:
    rows = [row for row in _log_of(record, start).progress if row.rate is not None]
    if start.unit == 'iteration':
        positions = [float(row.iteration) for row in rows]
    elif all(row.epoch for row in rows):  # The log omits the epoch length.
        totals = Counter(row.epoch for row in rows)
        seen: Counter[int] = Counter()
        positions = []
        for epoch in (row.epoch or 0 for row in rows):
            seen[epoch] += 1
            positions.append(epoch - 1 + seen[epoch] / totals[epoch])
    else:
        last = max((row.step for row in record.history(start)), default=1)
        positions = [row.iteration * last / rows[-1].iteration for row in rows]
    return [(position, row.rate or 0) for position, row in zip(positions, rows)]
