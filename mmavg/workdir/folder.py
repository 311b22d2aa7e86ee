"""A work dir that is being written to."""

from __future__ import annotations

import logging
import os
import time
from dataclasses import replace
from itertools import count, product
from pathlib import Path
from typing import Callable, NamedTuple, Sequence

from mmavg.utils.errors import InputError, WriteError
from mmavg.utils.files import PathLike, is_remote, remove, remove_partial_files, staged
from mmavg.utils.fingerprints import fingerprint
from mmavg.workdir.checkpoints import KEPT, SET_ASIDE
from mmavg.workdir.keeping import Changes, leaders
from mmavg.workdir.metrics import AUTO, Criterion, Metrics, Preference, choose_criterion
from mmavg.workdir.ranking import Ranking, rank_files
from mmavg.workdir.reading import read_record
from mmavg.workdir.record import RunRecord, time_of
from mmavg.workdir.rows import (
    TRAINING,
    Baseline,
    File,
    Milestone,
    Row,
    Start,
    Validation,
    append_rows,
    best_stem,
    format_rows,
)
from mmavg.workdir.validation_id import ValidationSetup

# Writes at a path, with the text of the record's rows that describe the file.
DescribedWriter = Callable[[Path, str], None]
_SECONDS_BETWEEN_MILESTONES = 60


class Position(NamedTuple):
    """Where a training is. All counts are of completed steps or epochs."""

    iteration: int = 0
    epoch: int | None = None
    total: int | None = None  # The run's length, if that is known.
    total_unit: str = 'iteration'  # Or 'epoch'.
    unit: str = 'iteration'  # By which files and validations are numbered.

    @property
    def step(self) -> int:
        """The count by which files and validations are numbered."""
        return (self.epoch or 0) if self.unit == 'epoch' else self.iteration

    @property
    def done(self) -> int:
        """The count that `total` is of."""
        return (self.epoch or 0) if self.total_unit == 'epoch' else self.iteration

    @property
    def is_end(self) -> bool:
        """Whether the run has reached its length."""
        return self.total is not None and self.done >= self.total


class ScoredWeights(NamedTuple):
    """Tells apart the weights that are scored at one position."""

    tag: str
    final_label: str | None = None  # The method of a final evaluation.


class RunFolder:
    """One start's rows and files. A file that is the only copy of a best is never overwritten.

    Every rank has one, with the same `start` and `at`. Only rank 0 calls its methods.
    """

    def __init__(
        self,
        record: RunRecord,
        start: Start,
        at: Position,
        ending: str,
        logger: logging.Logger,
        out_dir: Path | None = None,
    ) -> None:
        self.start, self.at = start, at
        self.out_dir = out_dir or record.folder  # For its files.
        self._first_iteration = at.iteration
        self._ending = ending
        self._logger = logger
        self._record = record
        self._unwritten = list(record.unwritten)
        self._noted: Milestone | None = None
        self._next_milestone = 0.0

    def file_row(self, tag: str, metrics: Metrics, label: str = '', title: str = '') -> File:
        """Make the row for weights of the present position, before they have a path."""
        start, at = self.start, self.at
        return File(
            start=start.id,
            run=start.run,
            tag=tag,
            step=at.step or None,
            path='',
            fingerprint='',
            iteration=at.iteration or None,
            label=label,
            metrics=metrics,
            validation_id=start.validation_id,
            title=title,
        )

    def open(self, tags: Sequence[str]) -> None:
        """Record the start, and delete what killed writers of these weights left."""
        record = self._record
        record.files = list(filter(record.exists, record.files))
        self.add(self.start)
        folders = [
            record.folder,
            *record.folder.glob(f'{SET_ASIDE}/*'),
            *record.folder.glob(f'{KEPT}/*'),
        ]
        for folder, tag in product(folders, tags):
            for pattern in (best_stem(tag), f'{tag}model_[0-9]'):
                remove_partial_files(folder, pattern)

    def add(self, *rows: Row) -> None:
        """Add rows to the record. Any that cannot be written go out with the next."""
        self._record.add(*(row for row in rows if not isinstance(row, Milestone)))
        self._unwritten += rows
        try:
            append_rows(self._record.folder, self._unwritten)
            self._unwritten = []
        except OSError as error:
            self._logger.warning(f'Could not add to the run record: {error}')

    def ranking(self, asked: Preference = AUTO) -> Ranking:
        """Rank the run's files as a reader would, with what other commands have added."""
        record = read_record(self._record.folder, lambda stored: stored.add(*self._unwritten))
        record.exists_remotely = self._record.exists_remotely
        return rank_files(record.on_disk(), asked, self.start.run)

    def files(self) -> list[File]:
        """List the files on disk with their scores. Only best files are opened to be sure."""
        self._forget_the_past()
        return [
            f for f in self._record.scored_files() if not f.is_best_file or self._record.exists(f)
        ]

    def _forget_the_past(self) -> None:
        """Drop the rows that no decision needs any more, so that none takes longer with time."""
        record = self._record
        # A later row for a path replaces the earlier ones, unless its file never arrived.
        latest = {file.path: file.fingerprint for file in record.files}
        record.files = [
            file
            for file in record.files
            if is_remote(file.path) or os.path.exists(record.locate(file))
            if file.fingerprint == latest[file.path] or record.exists(file)
        ]
        saved = {(file.start, file.iteration) for file in record.files if file.metrics is None}
        record.validations = [
            row
            for row in record.validations
            if (row.start, row.iteration) in saved or row.step == self.at.step
        ]

    def _owner(self) -> str:
        """Return the start that trained the weights: until the first step, the resumed one."""
        is_resumed = self.at.iteration == self._first_iteration
        return (is_resumed and self.start.parent) or self.start.id

    def _validations(self, tag: str) -> list[Validation]:
        place = self._owner(), self.at.step, tag
        rows = (row for row in self._record.validations if (row.start, row.step, row.tag) == place)
        return [row for row in rows if row.iteration in (None, self.at.iteration)]

    def missed(self, tag: str) -> bool:
        """Tell whether the resumed start ended before it had validated these weights."""
        parent = self._record.starts.get(self.start.parent or '')
        return parent is not None and bool(parent.log) and not self._validations(tag)

    def known_scores(self) -> dict[ScoredWeights, Metrics]:
        """Collect what the present weights have scored already, on the present validation."""
        known = {}
        for tag in {row.tag for row in self._record.validations}:
            for row in self._validations(tag):
                if row.validation_id == self.start.validation_id:
                    known[ScoredWeights(tag, row.label if row.is_final else None)] = row.metrics
        return known

    def has_file(self, tag: str) -> bool:
        """Tell whether a numbered file or a checkpoint of the present weights is on disk."""
        at = self.at
        return any(
            row.start in (self._owner(), self.start.id)
            and (row.tag, row.is_best_file) == (tag, False)
            and (row.step == at.step if row.iteration is None else row.iteration == at.iteration)
            and self._record.exists(row)
            for row in self._record.files
        )

    def note_validation(self, file: File, is_final: bool = False) -> None:
        """Record the scores that a row has, as those of a validation."""
        row = Validation(
            start=self._owner(),
            run=file.run,
            tag=file.tag,
            step=file.step or 0,
            metrics=file.metrics or {},
            epoch=self.at.epoch,
            iteration=file.iteration,
            label=file.label,
            is_final=is_final,
            validation_id=file.validation_id,
        )
        self.add(row)

    def note_milestone(self, rate: float | None, is_due: bool, is_end: bool = False) -> None:
        """Record how far the training is, if that is due or the last row is a minute old."""
        if not (is_due or time.monotonic() > self._next_milestone):
            return
        self._next_milestone = time.monotonic() + _SECONDS_BETWEEN_MILESTONES
        at, noted = self.at, self._noted
        row = Milestone(self.start.id, at.step, at.done, at.total, at.total_unit, rate, is_end)
        if row != noted and not (noted and noted.is_end):
            self._noted = row
            self.add(row)

    def note_checkpoint(self, path: str, tag: str) -> None:
        """Record a checkpoint that the trainer has saved of the present weights."""
        if is_remote(path) or os.path.isfile(path):  # Not a folder of shards.
            at, place = self.at, (self._record.stored_path(path), fingerprint(path) or '')
            self.add(File(self._owner(), self.start.run, tag, at.step, *place, at.iteration))

    def note_baseline(self, row: File, path: PathLike) -> None:
        """Let a file compete that the user had anyway, and that has the weights of `row`."""
        if (content := fingerprint(path)) is not None:
            place = dict(path=self._record.stored_path(path), fingerprint=content)
            self.add(Baseline(**{**vars(row), **place}))

    def _rows_at(self, path: Path) -> list[File]:
        """List the rows of the file that lies at `path` now."""
        place = self._record.stored_path(path), fingerprint(path)
        return [row for row in self._record.scored_files() if (row.path, row.fingerprint) == place]

    def _criterion_of(self, like: File) -> Criterion | None:
        """Return the key that a file's run was ranked by."""
        kind = like.run, like.validation_id
        files = (f for f in self._record.scored_files() if (f.run, f.validation_id) == kind)
        own = [each for each in self._record.trainings if each.run == like.run]
        preference = (own[-1] if own else self.start).preference
        try:
            return choose_criterion((file.metrics or {} for file in files), AUTO, preference)
        except InputError:  # There is no key to rank by.
            return None

    def _leaders(self, like: File, criterion: Criterion | None) -> list[File]:
        """List the best files of the same kind as `like` that are on disk as they were written."""
        files = self._record.scored_files()
        while gone := [f for f in leaders(files, like, criterion) if not self._record.exists(f)]:
            files = [file for file in files if file not in gone]
        return leaders(files, like, criterion)

    def raw_at_risk(self, tag: str) -> File | None:
        """Return the checkpoint with the run's best raw score, if no file of ours has that too."""
        own = self.file_row(tag, {})
        found = self._leaders(own, self._criterion_of(own))
        is_safe = any(row.is_best_file or is_remote(row.path) for row in found)
        return None if is_safe or not found else found[0]

    def remove_spare_raw(self, tag: str) -> list[Path]:
        """Delete `raw_best` if a checkpoint is as good."""
        path, own = self.out_dir / f'{best_stem(tag)}{self._ending}', self.file_row(tag, {})
        kinds = [(row.run, row.validation_id) for row in self._rows_at(path)]
        if kinds != [(own.run, own.validation_id)]:
            return []
        found = self._leaders(own, self._criterion_of(own))
        # A baseline may lie in another folder, without which this one must still stand.
        if all(each.is_best_file or isinstance(each, Baseline) for each in found):
            return []
        remove(path)
        return [path]

    def make_way_for_checkpoint(self, path: Path) -> None:
        """Set the file at `path` aside if it is a run's best, or another run's last."""
        for row in self._rows_at(path):
            if (row.start, row.iteration) == (self._owner(), self.at.iteration):
                return  # The same weights, saved again.
            is_last = row.run != self.start.run and not any(
                (each.run, each.tag) == (row.run, row.tag) and (each.step or 0) > (row.step or 0)
                for each in self._record.files
            )
            if is_last or row in self._leaders(row, self._criterion_of(row)):
                self._set_aside(path)
                return

    def apply(
        self, changes: Changes, row: File, criterion: Criterion | None, writer: DescribedWriter
    ) -> tuple[list[Path], list[Path], WriteError | None]:
        """Write and remove files. Return both lists, and the error of a write that failed."""
        written, removed, failure = [], [], None
        for stem in changes.write:
            path = self.out_dir / f'{stem}{self._ending}'
            try:
                self._write(writer, replace(row, path=path.name), criterion, path)
                written.append(path)
            except WriteError as error:
                failure = error
        if failure is None:
            for file in filter(self._record.exists, changes.remove):
                removed.append(self._record.folder / file.path)
                remove(removed[-1])
        return written, removed, failure

    def _write(
        self, writer: DescribedWriter, row: File, criterion: Criterion | None, path: Path
    ) -> None:
        """Write one file under a hidden name, record it, and only then give it its own."""
        displaced = None
        with staged(path) as partial:
            writer(partial, format_rows([self.start, row]))
            if fingerprint(path) is not None:
                if not self._is_replaceable(path, row, criterion):
                    self._set_aside(path)
                elif path.is_dir():  # No rename replaces a folder.
                    displaced = self._set_aside(path, is_lasting=False)
            # The row first: a file then never lacks one, and a row without its file does no harm.
            place = self._record.stored_path(path)
            self.add(replace(row, path=place, fingerprint=fingerprint(partial) or ''))
        if displaced is not None:
            remove(displaced)
            for folder in (displaced.parent, displaced.parent.parent):
                if not any(folder.iterdir()):
                    folder.rmdir()

    def _is_replaceable(self, path: Path, new: File, criterion: Criterion | None) -> bool:
        """Tell whether `new` may overwrite the file at `path`.

        That must be no stranger's file, no other run's, and no best that `new` may fall short of.
        """
        rows = self._rows_at(path)
        if not rows or any(row.run != new.run for row in rows):
            return False
        if self.start.kind != TRAINING:  # A search may rank by another key than its run.
            criterion = self._criterion_of(new)
        for old in rows:
            is_comparable = criterion is not None and old.validation_id == new.validation_id
            if old in self._leaders(old, criterion if is_comparable else self._criterion_of(old)):
                if criterion is None or not is_comparable:
                    return False
                if criterion.signed_score(new.metrics) < criterion.signed_score(old.metrics):
                    return False
        return True

    def _set_aside(self, path: Path, is_lasting: bool = True) -> Path:
        """Move a file out of the way, and record its new place."""
        rows = self._rows_at(path)
        start = self._record.starts[rows[0].start] if rows else None
        name = 'unknown' if start is None else (start.log or start.id[:15])
        # Users may delete what is set aside, so what may still be this run's best goes elsewhere.
        is_own = any(row.run == self.start.run for row in rows)
        parent = path.parent / (KEPT if is_own else SET_ASIDE)
        folders = (parent / (f'{name}_{n}' if n else name) for n in count())
        target = next(each / path.name for each in folders if not (each / path.name).exists())
        target.parent.mkdir(parents=True, exist_ok=True)
        # The rows first: a kill then leaves one that fits either place.
        place = self._record.stored_path(path), fingerprint(path)
        stored = (*self._record.files, *self._record.baselines)
        own = [row for row in stored if (row.path, row.fingerprint) == place]
        self.add(*(replace(row, path=self._record.stored_path(target)) for row in own))
        path.rename(target)
        if is_lasting:
            if is_own:
                self._logger.info(f'The earlier {path.name} is kept as {target}.')
            else:
                self._logger.warning(f'The earlier {path.name} is set aside as {target}.')
        return target


def completed_start(start: Start, record: RunRecord, at: Position) -> Start:
    """Give a new start its step, a time after all earlier ones, and its validation's id."""
    clock = time_of(start.log) or time.time()
    identity = start.validation_id or validation_id_for(start, record)
    return replace(start, step=at.step, time=record.next_time(clock), validation_id=identity)


def validation_id_for(start: Start, record: RunRecord) -> str:
    """Find the id of the newest earlier start that measured the same, or make a new one."""
    setup, parent = start.setup or ValidationSetup(), record.starts.get(start.parent or '')
    resumed = parent.validation_id if parent else None
    if not setup.data:  # No settings tell what is measured, so each run stands by itself.
        return resumed or start.id
    newest = {each.validation_id or '': each for each in record.starts.values()}
    for identity, earlier in sorted(newest.items(), key=lambda item: -(item[1].time or 0)):
        known = earlier.setup or ValidationSetup()
        # Where nothing is known of it, only a run's own earlier part is taken on trust.
        if (known.data or identity == resumed) and not setup.differences(known):
            return identity
    return setup.validation_id
