"""Reading a work dir's record from disk."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Callable

from mmavg.checkpoint.headers import read_header
from mmavg.utils.fingerprints import fingerprint
from mmavg.workdir.checkpoints import RECORD_NAME
from mmavg.workdir.earlier_releases import complete_fingerprints, with_validation_ids
from mmavg.workdir.record import RunRecord
from mmavg.workdir.rows import File, Row, Start, parse_rows, read_rows


def read_record(folder: Path, complete: Callable[[RunRecord], object] | None = None) -> RunRecord:
    """Read the record of a work dir, in today's form whichever release wrote it.

    `complete` may add rows that the file lacks, before they are all converted.
    """
    record, path = RunRecord(folder), folder / RECORD_NAME
    if path.is_file():
        with open(path, 'rb') as stream:
            rows = read_rows(stream, str(path))
        record.add(*filter(None, rows))
        named = {row.start for row in record.validations} | {row.start for row in record.files}
        record.is_damaged = None in rows or not named <= record.starts.keys()
        complete_fingerprints(record)
    if complete is not None:
        complete(record)
    return with_validation_ids(record)


def recover_from_files(record: RunRecord) -> None:
    """Add the lost rows of mmavg's own files, each of which has a copy of them in its meta."""
    known = {(file.path, file.fingerprint) for file in record.files if file.start in record.starts}
    for path in (*record.folder.glob('[!.]*_best*'), *record.folder.glob('[!.]*model_[0-9]*')):
        content = fingerprint(path)
        if content is None or (path.name, content) in known:
            continue
        rows = parse_rows(read_header(path).rows, str(path))
        for row in rows:
            # Under any other name it is a user's own file, which may have been edited.
            if isinstance(row, File) and row.path == path.name:
                starts = [r for r in rows if isinstance(r, Start) and r.id not in record.starts]
                found: list[Row] = [*starts, replace(row, fingerprint=content)]
                record.add(*found)
                record.unwritten += found
