"""The run record: a JSON Lines file with a row for each start, validation and written file."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Iterable, Iterator, Union

from mmengine import fileio

from mmavg.checkpoint.format import from_stored
from mmavg.files import PathLike, fingerprint, is_remote
from mmavg.record.metrics import Metrics, Wanted
from mmavg.version import FORMAT, check_format

RECORD_NAME = 'mmavg_record.jsonl'
# A row's `weights` is one of these, or an average's prefix.
RAW, STOCK_EMA = PLAIN = ('raw', 'stock EMA')
_LONGEST_LINE = 1 << 24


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
    setup: str | None = None  # Two runs that share it score the same model on the same data.

    @property
    def wanted(self) -> Wanted:
        return Wanted(self.key, self.rule)


@dataclass(frozen=True)
class Validation:
    start: str
    run: str
    weights: str
    step: int
    metrics: Metrics
    epoch: int | None = None
    iteration: int | None = None
    label: str = ''  # An average's method, in words.
    closing: bool = False  # One of AutoAverageHook's last passes.


@dataclass(frozen=True)
class File:
    start: str
    run: str
    weights: str
    step: int | None
    path: str  # Relative, if it is inside the work dir.
    fingerprint: str
    iteration: int | None = None
    label: str = ''
    # None for a training checkpoint, which is saved before the validation that scores it.
    metrics: Metrics | None = None


Row = Union[Start, Validation, File]
_ROW_TYPES = {'start': Start, 'validation': Validation, 'file': File}


@dataclass
class RunRecord:
    folder: Path
    starts: dict[str, Start] = field(default_factory=dict)
    validations: list[Validation] = field(default_factory=list)
    files: list[File] = field(default_factory=list)

    def add(self, *rows: Row) -> None:
        for row in rows:
            if isinstance(row, Start):
                self.starts[row.id] = row
            elif isinstance(row, Validation):
                self.validations.append(row)
            else:
                self.files.append(row)

    @property
    def latest(self) -> Start | None:
        return next(reversed(self.starts.values()), None)

    def history(self, start: Start | None = None) -> list[Validation]:
        """The validations on the way to a start's end. A resume outdates those beyond its step."""
        limits: dict[str, float] = {}
        limit, start = float('inf'), start or self.latest
        while start is not None and start.id not in limits:
            limits[start.id], limit = limit, min(limit, start.step)
            start = self.starts.get(start.parent or '')
        rows = (row for row in self.validations if row.step <= limits.get(row.start, -1))
        unique = {(row.step, row.weights, row.closing and row.label): row for row in rows}
        return sorted(unique.values(), key=lambda row: row.step)

    def stored_path(self, path: PathLike) -> str:
        if is_remote(path):
            return str(path)
        absolute, folder = Path(os.path.abspath(path)), Path(os.path.abspath(self.folder))
        return str(absolute.relative_to(folder) if folder in absolute.parents else absolute)

    def locate(self, file: File) -> str:
        """A path that opens from the current folder."""
        return file.path if is_remote(file.path) else str(self.folder / file.path)

    def on_disk(self) -> RunRecord:
        """This record with only the files that are still as written, once each, with scores."""
        present = {path: _fingerprint(self.folder, path) for path in {f.path for f in self.files}}
        scores = {(v.start, v.iteration): v for v in self.validations if v.weights in PLAIN}
        files: dict[str, File] = {}
        for file in self.files:
            if present[file.path] != file.fingerprint:
                continue
            scored = scores.get((file.start, file.iteration)) if file.iteration else None
            if file.metrics is None and scored is not None:
                file = replace(file, metrics=scored.metrics, step=scored.step)
            # A remote file has no fingerprint, so only its latest row can be trusted.
            if file.metrics or file.path not in files or is_remote(file.path):
                files[file.path] = file
        return replace(self, files=list(files.values()))


def _fingerprint(folder: Path, path: str) -> str | None:
    if not is_remote(path):
        return fingerprint(folder / path)
    try:
        return '' if fileio.exists(path) else None
    except Exception:  # The backend's package or credentials may be missing on this machine.
        return None


def json_rows(stream: IO[bytes]) -> Iterator[dict]:
    """The objects of a JSON Lines file. A line that a kill or a bad disk broke is skipped."""
    while line := stream.readline(_LONGEST_LINE):
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(row, dict):
            yield row


def read_record(folder: Path) -> RunRecord:
    record, path = RunRecord(folder), folder / RECORD_NAME
    if path.is_file():
        with open(path, 'rb') as stream:
            for row in json_rows(stream):
                if row.get('row') in _ROW_TYPES:
                    check_format(row.get('format'), str(path))
                    record.add(from_stored(_ROW_TYPES[row['row']], row))
    return record


def append_rows(folder: Path, rows: Iterable[Row]) -> None:
    tagged = ({'row': type(row).__name__.lower(), 'format': FORMAT, **vars(row)} for row in rows)
    text = ''.join(f'{json.dumps(row)}\n' for row in tagged).encode()
    with open(folder / RECORD_NAME, 'a+b') as stream:
        stream.seek(max(0, stream.tell() - 1))
        was_cut = stream.read(1) not in (b'', b'\n')
        stream.write(b'\n' * was_cut + text)
