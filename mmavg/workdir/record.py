"""What happened in a work dir: its record's rows, joined to each other and to the disk."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Callable

from mmavg.utils.files import PathLike, is_remote
from mmavg.utils.fingerprints import fingerprint
from mmavg.workdir.checkpoints import trainer_folder
from mmavg.workdir.rows import (
    RAW_TAGS,
    TRAINING,
    Baseline,
    Evaluation,
    File,
    Milestone,
    Problem,
    Row,
    Start,
    Validation,
)


def time_of(stamp: str) -> float:
    """Convert a log's name, such as 20250131_235959, to a time. Any other text gives 0."""
    with suppress(ValueError):
        return datetime.strptime(stamp, '%Y%m%d_%H%M%S').timestamp()
    return 0


@dataclass
class RunRecord:
    """The rows of a work dir's record, by their kind."""

    folder: Path
    starts: dict[str, Start] = field(default_factory=dict)  # Oldest first.
    validations: list[Validation] = field(default_factory=list)
    files: list[File] = field(default_factory=list)
    baselines: list[Baseline] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    milestones: list[Milestone] = field(default_factory=list)
    evaluations: list[Evaluation] = field(default_factory=list)
    is_damaged: bool = False
    # Rows that were made up for on reading, and that the next training adds to the file.
    unwritten: list[Row] = field(default_factory=list)
    # Only the trainer that wrote a remote file can tell whether it is still there.
    exists_remotely: Callable[[str], bool] | None = None

    def add(self, *rows: Row) -> None:
        """Put each row where its kind belongs. A start replaces one with the same id."""
        lists: dict[type, list[Any]] = {
            Validation: self.validations,
            File: self.files,
            Baseline: self.baselines,
            Problem: self.problems,
            Milestone: self.milestones,
            Evaluation: self.evaluations,
        }
        for row in rows:
            if isinstance(row, Start):
                if row.time is None:
                    row = replace(row, time=self.next_time(time_of(row.log)))
                ordered = sorted({**self.starts, row.id: row}.values(), key=lambda s: s.time or 0)
                self.starts = {start.id: start for start in ordered}
            else:
                lists[type(row)].append(row)

    def next_time(self, clock: float) -> float:
        """Return a time for a new start: `clock`, or later if an earlier start has a later one."""
        return max([clock, *((start.time or 0) + 1e-3 for start in self.starts.values())])

    @property
    def trainings(self) -> list[Start]:
        """The starts that trained, oldest first."""
        return [start for start in self.starts.values() if start.kind == TRAINING]

    @property
    def latest(self) -> Start | None:
        """The newest start that trained."""
        return next(reversed(self.trainings), None)

    def lineage(self, start: Start | None) -> dict[str, float]:
        """Map the starts on the way to this one to the step at which each was left."""
        limits: dict[str, float] = {}
        limit = math.inf
        while start is not None and start.id not in limits:
            limits[start.id], limit = limit, min(limit, start.step)
            start = self.starts.get(start.parent or '')
        return limits

    def history(self, start: Start | None, validation_id: str | None = None) -> list[Validation]:
        """List the validations of a start's lineage by step, of one validation id or of all."""
        limits = self.lineage(start)
        unique = {
            (row.step, row.tag, row.is_final and row.label): row
            for row in self.validations
            if row.step <= limits.get(row.start, -1)
            if validation_id in (None, row.validation_id)
        }
        return sorted(unique.values(), key=lambda row: (row.step, row.tag not in RAW_TAGS))

    def milestones_of(self, start: Start | None) -> list[Milestone]:
        """Return the milestones of a start's lineage, oldest first."""
        limits = self.lineage(start)
        return [row for row in self.milestones if row.step <= limits.get(row.start, -1)]

    def stored_path(self, path: PathLike) -> str:
        """Write a path as the record has it: relative, if it lies in the run's folder."""
        if is_remote(path):
            return str(path)
        place, folder = Path(path).parent.resolve() / Path(path).name, self.folder.resolve()
        is_inside = trainer_folder(folder) in place.parents
        return (Path(os.path.relpath(place, folder)) if is_inside else place).as_posix()

    def locate(self, file: File | Evaluation) -> str:
        """Return a path that opens from the current folder."""
        if file.path.startswith('../'):
            return str(self.folder.parent / file.path[3:])
        return file.path if is_remote(file.path) else str(self.folder / file.path)

    def exists(self, file: File | Evaluation) -> bool:
        """Tell whether the file is still as it was written."""
        if not is_remote(file.path):
            return fingerprint(self.locate(file)) == file.fingerprint
        return self.exists_remotely is not None and self.exists_remotely(file.path)

    def scored_files(self) -> list[File]:
        """List each content of each path, once for each validation that has scored it."""
        scores: dict[tuple[str, int | None], list[Validation]] = {}
        for row in self.validations:
            if row.tag in RAW_TAGS and row.iteration:
                scores.setdefault((row.start, row.iteration), []).append(row)
        # A remote file has no fingerprint, so only its latest row can be trusted.
        latest = {file.path: file for file in self.files if is_remote(file.path)}
        found: dict[tuple[str, str], dict[str | None, File]] = {}
        for file in self.files:
            if file.start not in self.starts or latest.get(file.path, file) is not file:
                continue
            known = found.setdefault((file.path, file.fingerprint), {})
            known.setdefault(None, replace(file, metrics=None, validation_id=None))
            rows: list[Any] = [file] if file.metrics else []
            if file.metrics is None:
                rows = scores.get((file.start, file.iteration), [])
            for row in rows:
                known[row.validation_id] = replace(
                    file, step=row.step, metrics=row.metrics, validation_id=row.validation_id
                )
        for file in self.baselines:
            if file.start not in self.starts:
                continue
            known = found.setdefault((file.path, file.fingerprint), {})
            own = known.setdefault(None, file)  # A checkpoint stays its training's.
            known.setdefault(
                file.validation_id,
                replace(own, metrics=file.metrics, validation_id=file.validation_id),
            )
        return [
            file
            for known in found.values()
            for validation_id, file in known.items()
            if validation_id or len(known) == 1
        ]

    def on_disk(self) -> RunRecord:
        """Copy this record with only the files that exist, as `scored_files` gives them."""
        return replace(self, files=list(filter(self.exists, self.scored_files())), baselines=[])
