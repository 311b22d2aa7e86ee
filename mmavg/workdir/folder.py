"""A work dir's record and files: what is kept, replaced or set aside. Only rank 0 has it."""

from __future__ import annotations

import logging
import os
import time
import uuid
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Callable, NamedTuple, Sequence

from mmavg.checkpoint.headers import Header
from mmavg.utils.errors import InputError, WriteError
from mmavg.utils.files import PathLike, fingerprint, is_remote, remove, remove_partial_files, staged
from mmavg.workdir.checkpoints import SET_ASIDE
from mmavg.workdir.importer import complete
from mmavg.workdir.importer.logs import logged_setup
from mmavg.workdir.importer.starts import saver_of
from mmavg.workdir.metrics import AUTO, Criterion, Metrics, Preference, choose_criterion
from mmavg.workdir.ranking import Ranking, rank_files
from mmavg.workdir.record import (
    TRAINING,
    UNPREFIXED,
    Baseline,
    File,
    Problem,
    Row,
    RunRecord,
    Start,
    Validation,
    append_rows,
    best_stem,
    format_rows,
    read_record,
    time_of,
)
from mmavg.workdir.status import state_of
from mmavg.workdir.validation_id import ValidationSetup

# Writes at a path, with the text of the record's rows that describe the file.
DescribedWriter = Callable[[Path, str], None]


class Position(NamedTuple):
    step: int
    epoch: int | None = None
    iteration: int | None = None


class Written(NamedTuple):
    paths: list[Path]
    failure: WriteError | None


def new_start(
    unit: str, preference: Preference, measure: ValidationSetup, kind: str = TRAINING
) -> Start:
    identity = uuid.uuid4().hex
    return Start(identity, identity, unit, kind=kind, measure=measure, **vars(preference))


def open_record(folder: Path, logger: logging.Logger) -> tuple[RunRecord, list[Row]]:
    """The record with what the importer adds, and those rows."""
    record = read_record(folder)
    try:
        return record, complete(record)
    except InputError:
        raise
    except Exception as error:  # Whatever another tool left must not keep a run from starting.
        logger.warning(f'Could not read the earlier runs in {folder}: {error!r}')
        return read_record(folder), []


def continuing(start: Start, resumed: Header, record: RunRecord) -> Start:
    """`start` as a part of the run that saved the resumed checkpoint."""
    parent = saver_of(record, resumed) or record.starts.get(resumed.run_id or '')
    if parent is None:  # It was saved in another folder, or before there were records.
        return replace(start, run=resumed.run_id or start.run)
    return replace(start, run=parent.run, parent=parent.id)


def known_setup(record: RunRecord, start: Start) -> ValidationSetup:
    return start.measure or logged_setup(record.folder, start.log)


def yardstick_for(start: Start, record: RunRecord) -> str:
    """That of the newest earlier start that measured the same, or else a new one."""
    measure, of_start = start.measure or ValidationSetup(), record.yardsticks()
    resumed = of_start.get(start.parent or '')
    if not measure.data:  # No settings tell what is measured, so each run stands by itself.
        return resumed or start.id
    newest = {of_start[each.id]: each for each in record.starts.values()}
    for yardstick, earlier in sorted(newest.items(), key=lambda item: -(item[1].time or 0)):
        known = known_setup(record, earlier)
        # Where nothing is known of it, only a run's own earlier part is taken on trust.
        if (known.data or yardstick == resumed) and not measure.differences(known):
            return yardstick
    return measure.yardstick


class RunFolder:
    """One start's rows and files. A file that is the only copy of a best is never overwritten."""

    def __init__(
        self,
        record: RunRecord,
        start: Start,
        logger: logging.Logger,
        ending: str = '.pth',
        unwritten: Sequence[Row] = (),
        resumed_at: int | None = None,
        out_dir: Path | None = None,
    ) -> None:
        self.start = replace(start, time=record.next_time(time_of(start.log) or time.time()))
        self._record = record
        self._out_dir = out_dir or record.folder
        self._logger = logger
        self._ending = ending
        self._unwritten = list(unwritten)
        self._resumed_at = resumed_at
        self.add(self.start)

    def add(self, *rows: Row) -> None:
        """Rows that cannot be written stay in memory, and go out with the next."""
        self._record.add(*rows)
        self._unwritten += rows
        try:
            append_rows(self._record.folder, self._unwritten)
            self._unwritten = []
        except OSError as error:
            self._logger.warning(f'Could not add to the run record: {error}')

    def ranking(self, asked: Preference = AUTO) -> Ranking:
        """As a reader finds it, with what other commands have added."""
        record = read_record(self._record.folder)
        record.add(*self._unwritten)
        complete(record)
        return rank_files(record.on_disk(), asked, self.start.run)

    def remove_leftovers(self, tags: Sequence[str]) -> None:
        for tag in tags:
            for pattern in (best_stem(tag), f'{tag}model_[0-9]'):
                remove_partial_files(self._record.folder, pattern)

    def _owner(self, at: Position) -> str:
        """The start that trained these weights, which until the first step is the resumed one."""
        is_resumed = at.iteration is not None and at.iteration == self._resumed_at
        return (is_resumed and self.start.parent) or self.start.id

    def _validations_at(self, at: Position, tag: str) -> list[Validation]:
        place = self._owner(at), at.step, tag
        rows = (row for row in self._record.validations if (row.start, row.step, row.tag) == place)
        return [row for row in rows if row.iteration in (None, at.iteration)]

    def missed(self, at: Position, tag: str) -> bool:
        """Whether the resumed start is known to have ended before it validated these weights."""
        parent = self._record.starts.get(self.start.parent or '')
        return parent is not None and bool(parent.log) and not self._validations_at(at, tag)

    def scores_at(self, at: Position, tag: str) -> dict[str, Metrics]:
        """What was scored of these very weights: '' for a validation, or a closing pass's label."""
        of_start = self._record.yardsticks()
        return {
            row.label if row.closing else '': row.metrics
            for row in self._validations_at(at, tag)
            if (row.yardstick or of_start[row.start]) == self.start.yardstick
        }

    def history(self) -> list[Validation]:
        return self._record.history(self.start, self.start.yardstick)

    def peak_rate(self) -> float | None:
        return next((row.peak_rate for row in reversed(self._record.course(self.start))), None)

    def has_decayed(self) -> bool:
        return state_of(self._record).has_decayed

    def count_validations(self, tag: str) -> int:
        return sum(row.tag == tag for row in self._record.history(self.start))

    def criterion(
        self, metrics: Metrics, asked: Preference, configured: Preference, names: tuple[str, str]
    ) -> Criterion | None:
        """The key that ranks these scores among those so far. One that is `asked` must exist."""
        scores = [*(row.metrics for row in self.history()), metrics]
        choose_criterion(scores, asked, configured, names)
        return choose_criterion(scores, AUTO, asked.over(configured), names)

    def note_validation(
        self, at: Position, tag: str, metrics: Metrics, label: str = '', closing: bool = False
    ) -> None:
        row = Validation(self._owner(at), self.start.run, tag, at.step, metrics, *at[1:])
        self.add(replace(row, label=label, closing=closing, yardstick=self.start.yardstick))

    def note_problem(self, step: int, message: str) -> None:
        self.add(Problem(self.start.id, step, message))

    def note_checkpoint(self, path: str, at: Position, tag: str) -> None:
        if is_remote(path) or os.path.isfile(path):  # Not a folder of shards.
            place = self._record.stored_path(path), fingerprint(path) or ''
            self.add(File(self._owner(at), self.start.run, tag, at.step, *place, at.iteration))

    def note_baseline(self, row: File, path: PathLike) -> None:
        """Let a file compete that the user had anyway, and that has the weights of `row`."""
        if (content := fingerprint(path)) is not None:
            place = dict(path=self._record.stored_path(path), fingerprint=content)
            self.add(Baseline(**{**vars(row), **place}))

    def has_file(self, at: Position, tag: str) -> bool:
        """Whether a numbered file or a checkpoint of these very weights is on disk."""
        return any(
            row.start in (self._owner(at), self.start.id)
            and (row.tag, row.is_best_file) == (tag, False)
            and (row.step == at.step if row.iteration is None else row.iteration == at.iteration)
            and self._record.exists(row)
            for row in self._record.files
        )

    def best_path(self, tag: str) -> Path:
        return self._out_dir / f'{best_stem(tag)}{self._ending}'

    def _rows_at(self, path: Path) -> list[File]:
        """Those of the file that lies at `path` now."""
        place = self._record.stored_path(path), fingerprint(path)
        return [row for row in self._record.scored_files() if (row.path, row.fingerprint) == place]

    def _leaders(self, like: File, criterion: Criterion) -> list[File]:
        """The files on disk that share the best score among those of its run, tag and yardstick."""
        kind = like.run, like.tag, like.yardstick
        rivals = [f for f in self._record.scored_files() if (f.run, f.tag, f.yardstick) == kind]
        rivals.sort(key=lambda file: criterion.signed_score(file.metrics), reverse=True)
        first = next(filter(self._record.exists, rivals), None)
        best = criterion.score(first.metrics) if first else None
        tied = (f for f in rivals if best is not None and criterion.score(f.metrics) == best)
        return list(filter(self._record.exists, tied))

    def _row(self, tag: str, step: int | None = None) -> File:
        return File(
            self.start.id, self.start.run, tag, step, '', '', yardstick=self.start.yardstick
        )

    def improves(self, tag: str, metrics: Metrics, criterion: Criterion | None) -> bool:
        """Whether these scores belong in the best file. Without a criterion: if it has none."""
        own = [row for row in self._rows_at(self.best_path(tag)) if row.run == self.start.run]
        if criterion is None:
            return not any(row.metrics for row in own)
        if tag in UNPREFIXED:  # A checkpoint may hold the best.
            own = self._leaders(self._row(tag), criterion)
        to_beat = next((row.metrics for row in own if row.yardstick == self.start.yardstick), None)
        return criterion.signed_score(metrics) > criterion.signed_score(to_beat)

    def raw_at_risk(self, tag: str) -> File | None:
        """The checkpoint with the run's best unprefixed score, if no file of ours has that too."""
        leaders = self._own_leaders(self._row(tag))
        is_safe = any(row.is_best_file or is_remote(row.path) for row in leaders)
        return None if is_safe or not leaders else leaders[0]

    def remove_spare_raw(self, tag: str) -> list[Path]:
        """Delete `raw_best` if a checkpoint is as good."""
        path = self.best_path(tag)
        rows = self._rows_at(path)
        is_own = [(row.run, row.yardstick) for row in rows] == [
            (self.start.run, self.start.yardstick)
        ]
        leaders = self._own_leaders(rows[0]) if is_own else []
        # A baseline may lie in another folder, without which this one must still stand.
        if any(not (each.is_best_file or isinstance(each, Baseline)) for each in leaders):
            remove(path)
            return [path]
        return []

    def _ruling_criterion(self, like: File) -> Criterion | None:
        """The key that a file's run was ranked by."""
        kind = like.run, like.yardstick
        scores = (
            f.metrics or {} for f in self._record.scored_files() if (f.run, f.yardstick) == kind
        )
        own = [each for each in self._record.trainings if each.run == like.run]
        try:
            return choose_criterion(scores, AUTO, (own[-1] if own else self.start).preference)
        except InputError:  # There is no key to rank by.
            return None

    def _own_leaders(self, like: File) -> list[File]:
        criterion = self._ruling_criterion(like)
        return self._leaders(like, criterion) if criterion else []

    def _leads(self, row: File) -> bool:
        return row.yardstick is not None and row in self._own_leaders(row)

    def make_way_for_checkpoint(self, path: Path, at: Position) -> None:
        """A forgotten resume must cost the earlier run neither its best weights nor its last."""
        for row in self._rows_at(path):
            if (row.start, row.iteration) == (self._owner(at), at.iteration):
                return  # The same weights, saved again.
            is_last = row.run != self.start.run and not any(
                (each.run, each.tag) == (row.run, row.tag) and (each.step or 0) > (row.step or 0)
                for each in self._record.files
            )
            if is_last or self._leads(row):
                self._set_aside(path)
                return

    def write(
        self, writer: DescribedWriter, row: File, stems: Sequence[str], is_forced: bool = False
    ) -> Written:
        """Try each name, so that one bad name costs only its own file.

        A best file replaces its predecessor, unless `is_forced` says that it may be the worse.
        """
        paths, failure = [], None
        for path in (self._out_dir / f'{stem}{self._ending}' for stem in stems):
            try:
                self._write(writer, replace(row, path=path.name), path, is_forced)
                paths.append(path)
            except WriteError as error:
                failure = error
        return Written(paths, failure)

    def row_for(self, tag: str, at: Position, metrics: Metrics, label: str = '') -> File:
        row = self._row(tag, at.step or None)
        return replace(row, iteration=at.iteration, label=label, metrics=metrics)

    def _write(self, writer: DescribedWriter, row: File, path: Path, is_forced: bool) -> None:
        displaced = None
        with staged(path) as partial:
            writer(partial, format_rows([self.start, row]))
            if fingerprint(path) is not None:
                if not self._is_replaceable(path, row, is_forced):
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

    def _is_replaceable(self, path: Path, new: File, is_forced: bool) -> bool:
        rows = self._rows_at(path)
        if not rows or any(row.run != new.run for row in rows):
            return False
        if new.is_best_file and not is_forced:
            rows = [row for row in rows if row.yardstick != new.yardstick]
        return not any(self._leads(row) and not self._matches(new, row) for row in rows)

    def _matches(self, new: File, old: File) -> bool:
        """Whether `new` is known to be as good."""
        criterion = self._ruling_criterion(old)
        if criterion is None or new.yardstick != old.yardstick:
            return False
        return criterion.signed_score(new.metrics) >= criterion.signed_score(old.metrics)

    def _set_aside(self, path: Path, is_lasting: bool = True) -> Path:
        rows = self._rows_at(path)
        start = self._record.starts[rows[0].start] if rows else None
        name = start.log or start.id[:15] if start else 'unknown'
        folders = (path.parent / SET_ASIDE / (f'{name}_{n}' if n else name) for n in count())
        target = next(each / path.name for each in folders if not (each / path.name).exists())
        target.parent.mkdir(parents=True, exist_ok=True)
        # The rows first: a kill then leaves one that fits either place.
        place, moved = (
            (self._record.stored_path(path), fingerprint(path)),
            self._record.stored_path(target),
        )
        copies = [row for row in self._record.files if (row.path, row.fingerprint) == place]
        self.add(*(replace(row, path=moved) for row in copies))
        path.rename(target)
        if is_lasting:
            self._logger.warning(f'The earlier {path.name} is set aside as {target}.')
        return target

    def prune(self, tag: str, keep: int, step: int, criterion: Criterion | None) -> list[Path]:
        """Delete this run's older numbered files, but not one that the best file failed to take."""
        numbered = {
            row.path: row
            for row in self._record.scored_files()
            if (row.run, row.tag) == (self.start.run, tag)
            and row.path.startswith(f'{tag}model_')
            and self._record.exists(row)
        }
        # The latest first. What a resume from an earlier step has outdated comes last.
        own = sorted(numbered.values(), key=lambda f: ((f.step or 0) <= step, f.step), reverse=True)
        removed = []
        for row in own[keep:]:
            leaders = self._leaders(row, criterion) if criterion and row.yardstick else []
            if leaders != [row]:
                removed.append(self._record.folder / row.path)
                remove(removed[-1])
        return removed
