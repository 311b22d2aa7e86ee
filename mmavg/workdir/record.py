"""The run record: a JSON Lines file with a row for each thing that happened in a work dir."""

from __future__ import annotations

import io
import json
import math
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import datetime
from pathlib import Path
from typing import IO, Any, Iterable, Iterator, Union

from mmavg.checkpoint.format import from_stored
from mmavg.utils.files import PathLike, fingerprint, is_remote
from mmavg.utils.version import FORMAT, check_format
from mmavg.workdir.checkpoints import RECORD_NAME
from mmavg.workdir.metrics import Metrics, Preference
from mmavg.workdir.validation_id import ValidationSetup

# A row's tag says which weights it is about: one of these, or an average's prefix.
RAW, STOCK_EMA = UNPREFIXED = ('raw', 'stock EMA')
SEARCH_PREFIX = 'swa_search_'
# A start trains, or searches. A search on other data than the run's stands aside.
TRAINING, SEARCH, ASIDE = 'training', 'search', 'aside'
_LONGEST_LINE = 1 << 24


def best_stem(tag: str) -> str:
    return {RAW: 'raw_', STOCK_EMA: 'stock_ema_'}.get(tag, tag) + 'best'


def time_of(stamp: str) -> float:
    """Of a log's name, such as 20250131_235959; 0 for any other text."""
    with suppress(ValueError):
        return datetime.strptime(stamp, '%Y%m%d_%H%M%S').timestamp()
    return 0


@dataclass(frozen=True)
class Start:
    """A fresh training, or a resume of its `parent` at `step`. A run is all starts of one `run`."""

    id: str
    run: str
    unit: str  # What a step is: 'epoch' or 'iteration'.
    log: str = ''
    parent: str | None = None
    step: int = 0
    key: str = 'auto'
    rule: str | None = None
    setup: str | None = None  # What an earlier release stored in place of a yardstick.
    time: float | None = None  # Later than that of the start before, whatever the clock says.
    kind: str = TRAINING
    scope: str = ''
    yardstick: str | None = None  # Only scores with the same one compete.
    measure: ValidationSetup | None = None
    # How to finish this training, and how to make it longer. `$folder` is the work dir.
    resume: str = ''
    longer: str = ''

    @property
    def preference(self) -> Preference:
        return Preference(self.key, self.rule, self.scope)


@dataclass(frozen=True)
class Validation:
    start: str  # The one that trained these weights.
    run: str
    tag: str
    step: int
    metrics: Metrics
    epoch: int | None = None
    iteration: int | None = None
    label: str = ''  # An average's method, in words.
    closing: bool = False  # One of the passes that pick a width at the end.
    yardstick: str | None = None  # None: that of its start.


@dataclass(frozen=True)
class File:
    start: str
    run: str
    tag: str
    step: int | None
    path: str  # Relative, if it is inside the work dir.
    fingerprint: str
    iteration: int | None = None
    label: str = ''
    # None for a training checkpoint, which is saved before the validation that scores it.
    metrics: Metrics | None = None
    yardstick: str | None = None

    @property
    def is_best_file(self) -> bool:
        """Whether it has the name under which mmavg keeps the best of its kind."""
        return best_stem(self.tag) in (Path(self.path).stem, Path(self.path).name)


@dataclass(frozen=True)
class Baseline(File):
    """A file that the user had anyway, with the score that this start found for it."""


@dataclass(frozen=True)
class Problem:
    """A failure that the run survived."""

    start: str
    step: int
    message: str


@dataclass(frozen=True)
class Milestone:
    """How far a start has come: `done` of `total` epochs or iterations."""

    start: str
    step: int
    done: int
    total: int | None
    unit: str
    rate: float | None = None  # The learning rate, and its highest value so far in the run.
    peak_rate: float | None = None
    is_end: bool = False


@dataclass(frozen=True)
class Evaluation:
    """What `test` or `compare` found for a file. It never enters the verdict."""

    path: str
    fingerprint: str
    split: str
    key: str | None
    metrics: Metrics
    against: str | None = None  # The other file of a comparison.
    difference: float | None = None  # This file's score minus the other's.
    interval: list[float] | None = None


Row = Union[Start, Validation, File, Baseline, Problem, Milestone, Evaluation]
_ROW_TYPES: dict[str, Any] = {each.__name__.lower(): each for each in Row.__args__}  # type: ignore[attr-defined]
# What rows had at first. They have all of their other fields, or none.
_FIRST_FIELDS = {'start': 9, 'validation': 9, 'file': 9}


@dataclass
class RunRecord:
    folder: Path
    starts: dict[str, Start] = field(default_factory=dict)  # Oldest first.
    validations: list[Validation] = field(default_factory=list)
    files: list[File] = field(default_factory=list)
    baselines: list[Baseline] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    milestones: list[Milestone] = field(default_factory=list)
    evaluations: list[Evaluation] = field(default_factory=list)
    is_damaged: bool = False

    def add(self, *rows: Row) -> None:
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
        return max([clock, *((start.time or 0) + 1e-3 for start in self.starts.values())])

    @property
    def trainings(self) -> list[Start]:
        return [start for start in self.starts.values() if start.kind == TRAINING]

    @property
    def latest(self) -> Start | None:
        return next(reversed(self.trainings), None)

    def yardsticks(self) -> dict[str, str]:
        """By start. Those of an earlier release have one for their last run and its set-up."""
        old = [start for start in self.starts.values() if start.yardstick is None]
        last = {start.run: start.setup or start.run for start in old[-1:]}
        return {
            start.id: start.yardstick or last.get(start.run) or start.setup or start.run
            for start in self.starts.values()
        }

    def lineage(self, start: Start | None) -> dict[str, float]:
        """The starts on the way to a start's end, each with the step at which it was left."""
        limits: dict[str, float] = {}
        limit = math.inf
        while start is not None and start.id not in limits:
            limits[start.id], limit = limit, min(limit, start.step)
            start = self.starts.get(start.parent or '')
        return limits

    def history(self, start: Start | None, yardstick: str | None = None) -> list[Validation]:
        """The validations of a start's lineage by step, on one yardstick or on any."""
        limits, of_start = self.lineage(start), self.yardsticks()
        unique = {
            (row.step, row.tag, row.closing and row.label): row
            for row in self.validations
            if row.step <= limits.get(row.start, -1)
            if yardstick in (None, row.yardstick or of_start[row.start])
        }
        return sorted(unique.values(), key=lambda row: row.step)

    def course(self, start: Start | None) -> list[Milestone]:
        """The milestones of a start's lineage, oldest first."""
        limits = self.lineage(start)
        return [row for row in self.milestones if row.step <= limits.get(row.start, -1)]

    def stored_path(self, path: PathLike) -> str:
        if is_remote(path):
            return str(path)
        place, folder = Path(path).parent.resolve() / Path(path).name, self.folder.resolve()
        return (place.relative_to(folder) if folder in place.parents else place).as_posix()

    def locate(self, file: File | Evaluation) -> str:
        """A path that opens from the current folder."""
        return file.path if is_remote(file.path) else str(self.folder / file.path)

    def exists(self, file: File | Evaluation) -> bool:
        """Whether the file is still as it was written."""
        if not is_remote(file.path):
            return fingerprint(self.folder / file.path) == file.fingerprint
        try:
            from mmengine import fileio

            return fileio.exists(file.path)
        except Exception:  # The backend's package or credentials may be missing on this machine.
            return False

    def scored_files(self) -> list[File]:
        """Each content of each path with its scores: once for each yardstick, or once without."""
        of_start = self.yardsticks()
        scores: dict[tuple[str, int | None], list[Validation]] = {}
        for row in self.validations:
            if row.tag in UNPREFIXED and row.iteration:
                scores.setdefault((row.start, row.iteration), []).append(row)
        # A remote file has no fingerprint, so only its latest row can be trusted.
        latest = {file.path: file for file in self.files if is_remote(file.path)}
        found: dict[tuple[str, str], dict[str | None, File]] = {}
        for file in self.files:
            if file.start not in of_start or latest.get(file.path, file) is not file:
                continue
            known = found.setdefault((file.path, file.fingerprint), {})
            known.setdefault(None, replace(file, metrics=None, yardstick=None))
            rows: list[Any] = [file] if file.metrics else []
            if file.metrics is None:
                rows = scores.get((file.start, file.iteration), [])
            for row in rows:
                yardstick = row.yardstick or of_start[row.start]
                known[yardstick] = replace(
                    file, step=row.step, metrics=row.metrics, yardstick=yardstick
                )
        for file in (each for each in self.baselines if each.start in of_start):
            known = found.setdefault((file.path, file.fingerprint), {})
            own = known.setdefault(None, file)  # A checkpoint stays its training's.
            known.setdefault(
                file.yardstick, replace(own, metrics=file.metrics, yardstick=file.yardstick)
            )
        return [
            file
            for known in found.values()
            for yardstick, file in known.items()
            if yardstick or len(known) == 1
        ]

    def on_disk(self) -> RunRecord:
        """This record with only the files that exist, as `scored_files` gives them."""
        return replace(self, files=list(filter(self.exists, self.scored_files())), baselines=[])


def json_rows(stream: IO[bytes]) -> Iterator[dict]:
    """The objects of a JSON Lines file. A line that a kill or a bad disk broke is an empty one."""
    while line := stream.readline(_LONGEST_LINE):
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if line.strip():
            yield row if isinstance(row, dict) else {}


def read_record(folder: Path) -> RunRecord:
    record, path = RunRecord(folder), folder / RECORD_NAME
    if path.is_file():
        with open(path, 'rb') as stream:
            rows = [_checked(row, str(path)) for row in json_rows(stream)]
        record.add(*filter(None, rows))
        named = {row.start for row in record.validations} | {row.start for row in record.files}
        record.is_damaged = None in rows or not named <= record.starts.keys()
    return record


def parse_rows(text: str, name: str) -> list[Row]:
    return list(filter(None, (_checked(row, name) for row in json_rows(io.BytesIO(text.encode())))))


def _checked(stored: dict, name: str) -> Row | None:
    """None for a row that lacks a field, has a value of another type, or is of no known kind."""
    if type(stored.get('format')) is not int:
        return None
    check_format(stored['format'], name)
    kind = str(stored.get('row'))
    if kind not in _ROW_TYPES:
        return None
    stored = {'tag' if key == 'weights' else key: value for key, value in stored.items()}
    names = [each.name for each in fields(_ROW_TYPES[kind])]
    present = [each for each in names if each in stored]
    if present not in (names, names[: _FIRST_FIELDS.get(kind)]):
        return None
    if not _has_its_types(_ROW_TYPES[kind], stored):
        return None
    if stored.get('measure') is not None:
        stored['measure'] = from_stored(ValidationSetup, stored['measure'])
    return from_stored(_ROW_TYPES[kind], stored)


def _has_its_types(row_type: type, stored: dict) -> bool:
    return stored.get('rule') in ('greater', 'less', None) and all(
        any(_is_a(stored[each.name], name) for name in str(each.type).split(' | '))
        for each in fields(row_type)
        if each.name in stored
    )


def _is_a(value: Any, annotation: str) -> bool:
    if annotation == 'Metrics':
        return isinstance(value, dict) and all(_is_a(each, 'float') for each in value.values())
    if annotation == 'ValidationSetup':
        return isinstance(value, dict) and _has_its_types(ValidationSetup, value)
    if annotation.startswith('list['):
        return isinstance(value, list) and all(_is_a(each, annotation[5:-1]) for each in value)
    found = 'None' if value is None else type(value).__name__
    return found == annotation or (found, annotation) == ('int', 'float')


def format_rows(rows: Iterable[Row]) -> str:
    lines = []
    for row in rows:
        stored = {'weights' if key == 'tag' else key: value for key, value in asdict(row).items()}
        lines.append(json.dumps({'row': type(row).__name__.lower(), 'format': FORMAT, **stored}))
    return ''.join(f'{line}\n' for line in lines)


def append_rows(folder: Path, rows: Iterable[Row]) -> None:
    with open(folder / RECORD_NAME, 'a+b') as stream:
        stream.seek(max(0, stream.seek(0, os.SEEK_END) - 1))
        if stream.read(1) not in (b'', b'\n'):  # A kill has cut the last row short.
            stream.write(b'\n')
        stream.write(format_rows(rows).encode())
