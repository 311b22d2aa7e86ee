"""Rows for what a record lacks, from logs and from what files say of themselves.

That is all of a run without mmavg or of an early release, and whatever a damaged row told.
"""

from __future__ import annotations

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable, Dict, Sequence

from mmavg.checkpoint.format import AveragedInfo
from mmavg.checkpoint.headers import Header, read_header
from mmavg.utils.errors import InputError
from mmavg.utils.fingerprints import fingerprint
from mmavg.workdir import checkpoints
from mmavg.workdir.earlier_releases import best_raw_score
from mmavg.workdir.importer import starts
from mmavg.workdir.importer.logs import Log, log_folders, logged_setup, read_log
from mmavg.workdir.importer.other_trainers import complete_from_trainer
from mmavg.workdir.importer.progress import logged_milestone
from mmavg.workdir.reading import read_record
from mmavg.workdir.record import RunRecord
from mmavg.workdir.rows import (
    MMENGINE_EMA,
    RAW,
    RAW_TAGS,
    SEARCH_PREFIX,
    File,
    Start,
    Validation,
    parse_rows,
)

Headers = Dict[Path, Header]


def load_record(folder: Path, exists_remotely: Callable[[str], bool] | None = None) -> RunRecord:
    """Read all that is known of a work dir, with only the files that exist."""
    if not folder.is_dir():
        raise InputError(f'The folder {folder} does not exist. Check the path.')
    record = replace(read_whole_record(folder), exists_remotely=exists_remotely).on_disk()
    start = record.latest
    if start and all(row.start != start.id for row in record.milestones):
        record.add(*filter(None, [logged_milestone(record, start)]))
    return record


def read_whole_record(folder: Path) -> RunRecord:
    """Read a work dir's record, and complete it from whatever its trainer wrote."""

    def complete(record: RunRecord) -> None:
        if not complete_from_trainer(record):
            complete_from_logs(record)

    return read_record(folder, complete)


def with_logged_setups(record: RunRecord) -> RunRecord:
    """Copy a record, and take what a start validated on from its config if need be."""
    starts = {
        key: replace(start, setup=start.setup or logged_setup(record.folder, start.log))
        for key, start in record.starts.items()
    }
    return replace(record, starts=starts)


def of_newest_run(paths: Sequence[Path], folder: Path) -> list[Path]:
    """Return those of a folder's checkpoints that lie on the way to the newest one."""
    record = load_record(folder)
    # A search's row of a file says what it scores, and not which training wrote it.
    trainings = {start.id for start in record.trainings}
    saved = (file for file in record.files if file.start in trainings)
    rows = {(record.folder / file.path).resolve(): file for file in saved}
    known = {path: rows[path.resolve()] for path in paths if path.resolve() in rows}
    savers = {file.start for file in known.values()}
    limits = record.lineage(next((s for s in reversed(record.trainings) if s.id in savers), None))

    def leads_to_the_newest(path: Path) -> bool:
        if path in known:
            return (known[path].step or 0) <= limits.get(known[path].start, -1)
        # A file that names a start which the record does not know is another folder's.
        return not (known and read_header(path).log)

    return list(filter(leads_to_the_newest, paths))


def complete_from_logs(record: RunRecord) -> None:
    """Add the rows that the record lacks, from MMEngine's logs and from the files' meta."""
    old_starts, old_validations, old_files = (
        set(record.starts),
        len(record.validations),
        len(record.files),
    )
    folders = log_folders(record.folder)
    recorded = set() if record.is_damaged else {start.log for start in record.starts.values()}
    logs = [read_log(path, stamp) for stamp, path in folders.items() if stamp not in recorded]
    headers = _unknown_files(record, logs)
    starts.import_starts(record, logs, headers, has_logs=bool(folders))
    files = _Files(record, logs, headers)
    # Our own first, since they may hold a checkpoint's score. Then the trainer's before their
    # copies, since of files with equal scores the first is named.
    for path in sorted(
        headers, key=lambda p: (not headers[p].is_result, not files.is_in_series(p))
    ):
        files.add(path, headers[path])
    record.unwritten += [start for start in record.starts.values() if start.id not in old_starts]
    record.unwritten += record.validations[old_validations:]
    record.unwritten += record.files[old_files:]


def _unknown_files(record: RunRecord, logs: list[Log]) -> Headers:
    """Read the header of each checkpoint in the folder that the record lacks."""
    folder = record.folder
    known = set() if record.is_damaged else {(f.path, f.fingerprint) for f in record.files}
    elsewhere = {Path(each, folder.resolve().name) for log in logs for each in log.out_dirs}
    moved = [*folder.glob(f'{checkpoints.SET_ASIDE}/*'), *folder.glob(f'{checkpoints.KEPT}/*')]
    paths = checkpoints.weight_files(folder, [*elsewhere, *moved])
    unknown = (p for p in paths if (record.stored_path(p), fingerprint(p)) not in known)
    headers = {path: read_header(path) for path in unknown}
    return {path: each for path, each in headers.items() if not (each.damage or each.is_export)}


def _series_in(record: RunRecord, logs: list[Log], headers: Headers) -> set[str]:
    """Name the series of the run's checkpoints: by its logs, or else as `average` finds it."""
    if logs:
        return {name for log in logs for name in log.series}
    found = checkpoints.main_series(record.folder, checkpoints.training_series(headers))
    return {*checkpoints.DEFAULT_SERIES, *found}


def _is_named_by_its_epoch(path: Path, header: Header) -> bool:
    """Tell whether a file's name bears out the epoch in its meta."""
    name = checkpoints.split_name(path)
    is_of_save_best = re.match(r'best_.+_(epoch|iter)_\d+', path.name) is not None
    return is_of_save_best or (name is not None and name.step == header.epoch != header.iteration)


class _Files:
    """Gives each file to the start that there is evidence for, or to none."""

    def __init__(self, record: RunRecord, logs: list[Log], headers: Headers) -> None:
        self._record = record
        self._known = {(f.path, f.fingerprint, bool(f.metrics)) for f in record.files}
        self._series = {
            checkpoints.pointed_series(record.folder),
            *_series_in(record, logs, headers),
        }
        self._epoch_lengths = {log.name: log.epoch_length for log in logs}
        self._scores = {(v.start, v.step): v for v in record.validations if v.tag in RAW_TAGS}
        self._scored_steps = {(v.run, v.tag, v.step) for v in record.validations}
        self._has_mmengine_ema = any(header.mmengine_ema for header in headers.values())
        # Each hook of the first release had a run id of its own.
        self._starts_by_hook = {
            run_id: start
            for header in headers.values()
            if (start := starts.saver_of(record, header))
            for run_id in header.run_ids
        }
        for path, header in headers.items():
            if header.epoch and header.iteration and _is_named_by_its_epoch(path, header):
                self._epoch_lengths[header.log] = header.iteration // header.epoch

    def is_in_series(self, path: Path) -> bool:
        """Tell whether a file has the name of one of the run's numbered checkpoints."""
        name = checkpoints.split_name(path)
        return name is not None and name.series in self._series

    def add(self, path: Path, header: Header) -> None:
        """Add the row of a file, if there is evidence for the start that wrote it."""
        if header.rows and header.is_result:
            file = self._described(path, header)
        elif header.info is not None:
            file = self._of_an_early_release(path, header.info, header.plain_best)
        else:
            file = self._checkpoint(path, header)
        if file is None:
            return
        file = replace(
            file, path=self._record.stored_path(path), fingerprint=fingerprint(path) or ''
        )
        if (file.path, file.fingerprint, bool(file.metrics)) not in self._known:
            self._record.add(file)

    def _described(self, path: Path, header: Header) -> File | None:
        """Take the row of one of mmavg's own files from its meta."""
        for row in parse_rows(header.rows, str(path)):
            # Under any other name it is a user's own file, which may have been edited.
            if isinstance(row, File) and row.path == path.name and row.start in self._record.starts:
                self._add_validation(row)
                return row
        return None

    def _add_validation(self, file: File) -> None:
        """Add a file's scores as a validation, since a run without a log has no other."""
        place = file.run, file.tag, file.step or 0
        if (
            file.metrics
            and file.step
            and file.tag != SEARCH_PREFIX
            and place not in self._scored_steps
        ):
            self._scored_steps.add(place)
            row = Validation(file.start, *place, file.metrics, None, file.iteration, file.label)
            self._record.add(replace(row, validation_id=file.validation_id))
            if file.tag in RAW_TAGS:
                self._scores[file.start, file.step] = self._record.validations[-1]

    def _of_an_early_release(
        self, path: Path, info: AveragedInfo, best: dict[str, Any] | None
    ) -> File | None:
        """Make the row of an averaged file from before there were records."""
        prefix = info.prefix or SEARCH_PREFIX
        if path.name not in (f'{prefix}best.pth', f'{prefix}model_{info.step}.pth'):
            return None
        start = self._start_of_averaged(prefix, info)
        if start is None:
            return None
        file = File(start.id, start.run, prefix, info.step, '', '', None, info.label, info.metrics)
        self._add_validation(file)
        if best and all((start.run, t, best['step']) not in self._scored_steps for t in RAW_TAGS):
            raw, ranked_start = best_raw_score(best, start, self._has_mmengine_ema)
            self._add_validation(raw)
            self._record.add(ranked_start)
        return file

    def _start_of_averaged(self, prefix: str, info: AveragedInfo) -> Start | None:
        """Find the start that wrote such a file."""
        record = self._record
        if info.run_id is None:
            return record.latest
        of_run = (s for s in reversed(record.trainings) if info.run_id in (s.run, s.id))
        if start := next(of_run, None) or self._starts_by_hook.get(info.run_id):
            return start
        if info.metrics:  # Then the log's row with the same score tells.
            key, value = next(iter(info.metrics.items()))
            for row in reversed(record.validations):
                is_there = (row.tag, row.step) == (prefix, info.step) and row.start in record.starts
                if is_there and math.isclose(value, row.metrics.get(key, math.nan), rel_tol=1e-6):
                    self._starts_by_hook[info.run_id] = record.starts[row.start]
                    return record.starts[row.start]
        has_evidence = self._starts_by_hook or any(s.log for s in record.starts.values())
        return record.latest if info.prefix and not has_evidence else None

    def _checkpoint(self, path: Path, header: Header) -> File | None:
        """Make the row of a trainer's checkpoint, with the scores of its step."""
        name = checkpoints.split_name(path)
        if header.log or header.start:
            candidates = list(filter(None, [starts.saver_of(self._record, header)]))
        elif self.is_in_series(path) or (header.has_position and not self._epoch_lengths):
            candidates = [each for each in self._record.trainings if starts.is_imported(each)]
        else:
            return None
        if not candidates:
            return None
        if header.has_position:
            step, is_at_its_end = self._position(path, header, candidates[-1].unit)
        else:
            assert name is not None
            step = name.step
            is_at_its_end = ('iter' in name.before) == (candidates[-1].unit == 'iteration')
        # A file that names no start is that of the newest one that reached it.
        start = next(
            (s for s in reversed(candidates) if (s.id, step) in self._scores), candidates[-1]
        )
        tag = MMENGINE_EMA if header.mmengine_ema else RAW
        file = File(start.id, start.run, tag, step, '', '', header.iteration)
        row = self._scores.get((start.id, step)) if is_at_its_end else None
        if row is None and is_at_its_end:  # Known only from a hook's file, maybe a later start's.
            of_run = (
                self._scores.get((s.id, step)) for s in self._record.trainings if s.run == start.run
            )
            row = next((v for v in of_run if v and v.epoch is None and v.iteration is None), None)
        if row is None or (row.iteration and row.iteration == header.iteration):
            return file  # The record joins it to its scores.
        return replace(file, tag=row.tag, metrics=row.metrics, validation_id=row.validation_id)

    def _position(self, path: Path, header: Header, unit: str) -> tuple[int, bool]:
        """Find the step that a file's meta gives, and whether it was saved at that step's end."""
        epoch, iteration = header.epoch or 0, header.iteration or 0
        if unit == 'iteration':
            return iteration, True
        if not iteration or _is_named_by_its_epoch(path, header):
            return epoch, True
        # Saved by iteration, its meta counts the epoch that has just ended as unfinished. Saved by
        # a hook after a validation, it counts the next epoch already.
        length = self._epoch_lengths.get(header.log)
        if length and iteration % length == 0 and abs(iteration // length - epoch) <= 1:
            return iteration // length, True
        name = checkpoints.split_name(path)
        return epoch, name is not None and name.step == epoch
