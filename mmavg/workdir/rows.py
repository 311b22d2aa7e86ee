"""The rows of a work dir's record, which is a JSON Lines file.

Each has `format`, its class's name in lower case as `row`, and that class's fields, of which
`_STORED_AS` renames some. A broken row is skipped. It is made up for from the logs, and from the
copy of its rows that each of mmavg's files has in its meta.

A new field goes to the end of its class and has a default, which the rows of earlier releases get.
"""

# No postponed annotations here: msgspec checks each row against them, on Python 3.8 too.
import io
import json
import os
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import IO, Iterable, Iterator, List, Optional, Union, get_args

import msgspec

from mmavg.utils.version import FORMAT, check_format
from mmavg.workdir.checkpoints import RECORD_NAME
from mmavg.workdir.metrics import Metrics, Preference
from mmavg.workdir.validation_id import ValidationSetup

# A row's tag says which weights it is about: an average's prefix, or one of these two, which are
# what a trainer's own validation scores.
RAW, MMENGINE_EMA = RAW_TAGS = ('raw', 'stock EMA')
SEARCH_PREFIX = 'swa_search_'
# A start trains, or searches. A search on other data than the run's stands aside.
TRAINING, SEARCH, ASIDE = 'training', 'search', 'aside'
_LONGEST_LINE = 1 << 24
_STORED_AS = {
    'tag': 'weights',
    'validation_id': 'yardstick',
    'setup': 'measure',
    'old_setup': 'setup',
    'is_final': 'closing',
}


def best_stem(tag: str) -> str:
    """Name the best file of those weights, without its ending."""
    return {RAW: 'raw_', MMENGINE_EMA: 'stock_ema_'}.get(tag, tag) + 'best'


@dataclass(frozen=True)
class Start:
    """A fresh training, or a resume of its `parent` at `step`. A run is all starts of one `run`."""

    id: str
    run: str
    unit: str  # What a step is: 'epoch' or 'iteration'.
    log: str = ''
    parent: Optional[str] = None
    step: int = 0
    key: str = 'auto'
    rule: Optional[str] = None
    old_setup: Optional[str] = None  # What an earlier release stored in place of that id.
    time: Optional[float] = None  # Later than that of the start before, whatever the clock says.
    kind: str = TRAINING
    scope: str = ''
    validation_id: Optional[str] = None  # Only scores with the same one compete.
    setup: Optional[ValidationSetup] = None
    phase_begin: Optional[int] = None  # The epochs before its SWA phase, if it has one.
    phase_shift: int = 0  # The epochs by which that phase has moved from where the config has it.

    @property
    def preference(self) -> Preference:
        """The key that it ranks files by."""
        return Preference(self.key, self.rule, self.scope)


@dataclass(frozen=True)
class Validation:
    """The scores of one pass."""

    start: str  # The one that trained these weights.
    run: str
    tag: str
    step: int
    metrics: Metrics
    epoch: Optional[int] = None
    iteration: Optional[int] = None
    label: str = ''  # An average's method, in words.
    is_final: bool = False  # One of the evaluations that pick a width at the end.
    validation_id: Optional[str] = None


@dataclass(frozen=True)
class File:
    """A file with weights, as it was when it was written."""

    start: str
    run: str
    tag: str
    step: Optional[int]
    path: str  # Relative, if it is inside the work dir.
    fingerprint: str  # Its size and a checksum of its end. A file counts only while they match.
    iteration: Optional[int] = None
    label: str = ''
    # None for a training checkpoint, which is saved before the validation that scores it.
    metrics: Optional[Metrics] = None
    validation_id: Optional[str] = None
    title: str = ''  # An average's short name, such as 'SWA'.
    is_trainers_best: bool = False  # Whether its trainer names it as the best checkpoint.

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
    total: Optional[int]
    unit: str
    rate: Optional[float] = None  # The learning rate.
    is_end: bool = False


@dataclass(frozen=True)
class Evaluation:
    """What `test` or `compare` found for a file. It never enters the ranking."""

    path: str
    fingerprint: str
    split: str
    key: Optional[str]
    metrics: Metrics
    against: Optional[str] = None  # The other file of a comparison.
    difference: Optional[float] = None  # This file's score minus the other's.
    interval: Optional[List[float]] = None


Row = Union[Start, Validation, File, Baseline, Problem, Milestone, Evaluation]
_ROW_TYPES = {each.__name__.lower(): each for each in get_args(Row)}


def json_rows(stream: IO[bytes]) -> Iterator[dict]:
    """Yield the objects of a JSON Lines file. A broken line gives an empty one."""
    while line := stream.readline(_LONGEST_LINE):
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if line.strip():
            yield row if isinstance(row, dict) else {}


def read_rows(stream: IO[bytes], name: str) -> List[Optional[Row]]:
    """Read a record's rows, with None for each that is damaged or of no known kind."""
    return [_row_of(stored, name) for stored in json_rows(stream)]


def parse_rows(text: str, name: str) -> List[Row]:
    """Read the rows that a file has in its meta, and leave out damaged ones."""
    return list(filter(None, read_rows(io.BytesIO(text.encode()), name)))


def _row_of(stored: dict, name: str) -> Optional[Row]:
    """Convert a stored object to its row, or to None if it is damaged."""
    if type(stored.get('format')) is not int:
        return None
    check_format(stored['format'], name)
    kind = str(stored.get('row'))
    if kind not in _ROW_TYPES:
        return None
    keys = {each.name: _STORED_AS.get(each.name, each.name) for each in fields(_ROW_TYPES[kind])}
    values = {field: stored[key] for field, key in keys.items() if key in stored}
    if values.get('rule') not in ('greater', 'less', None):
        return None
    # An earlier release's row lacks the last fields. A gap before those is damage.
    if list(values) != list(keys)[: len(values)]:
        return None
    try:
        return msgspec.convert(values, _ROW_TYPES[kind])
    except msgspec.ValidationError:
        return None


def format_rows(rows: Iterable[Row]) -> str:
    """Write rows as lines of JSON."""
    lines = []
    for row in rows:
        stored = {_STORED_AS.get(key, key): value for key, value in asdict(row).items()}
        lines.append(json.dumps({'row': type(row).__name__.lower(), 'format': FORMAT, **stored}))
    return ''.join(f'{line}\n' for line in lines)


def append_rows(folder: Path, rows: Iterable[Row]) -> None:
    """Add rows to the end of a work dir's record."""
    with open(folder / RECORD_NAME, 'a+b') as stream:
        stream.seek(max(0, stream.seek(0, os.SEEK_END) - 1))
        if stream.read(1) not in (b'', b'\n'):  # A kill has cut the last row short.
            stream.write(b'\n')
        stream.write(format_rows(rows).encode())
