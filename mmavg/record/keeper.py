"""Writing in a work dir: rows go into its record, and no good file is overwritten."""

from __future__ import annotations

import logging
from dataclasses import replace
from itertools import count
from pathlib import Path

from mmengine.logging import print_log

from mmavg.errors import InputError
from mmavg.files import fingerprint
from mmavg.record.importing import complete
from mmavg.record.rows import File, Row, RunRecord, append_rows, read_record
from mmavg.record.verdict import verdict

SET_ASIDE = 'set_aside'


class Keeper:
    def __init__(self, folder: Path, store_imported: bool = True) -> None:
        """Imported rows are stored with the first new one, unless their run may still go on."""
        self.record = read_record(folder)
        try:
            imported = complete(self.record)
        except InputError:
            raise
        except (
            Exception
        ) as error:  # Whatever an earlier tool left must not keep a run from starting.
            print_log(
                f'Could not read the earlier runs in {folder}: {error!r}',
                'current',
                logging.WARNING,
            )
            self.record, imported = read_record(folder), []
        self._unwritten = imported if store_imported else []

    def add(self, *rows: Row) -> None:
        """Rows that cannot be written stay in memory, and go out with the next."""
        self.record.add(*rows)
        self._unwritten += rows
        try:
            append_rows(self.record.folder, self._unwritten)
            self._unwritten = []
        except OSError as error:
            print_log(f'Could not add to the run record: {error}', 'current', logging.WARNING)

    def current(self) -> RunRecord:
        """The record as a reader finds it, with what other commands have added."""
        record = read_record(self.record.folder)
        record.add(*self._unwritten)
        complete(record)
        return record.on_disk()

    def row_of(self, path: Path) -> File | None:
        """The row of the file that lies at `path` now."""
        place = self.record.stored_path(path), fingerprint(path)
        rows = (file for file in reversed(self.record.files))
        return next((file for file in rows if (file.path, file.fingerprint) == place), None)

    def is_best(self, path: Path) -> bool:
        """Whether the verdict names this file, or would for the run that wrote it."""
        row = self.row_of(path)
        if row is None:
            return False
        record = self.record.on_disk()
        alone = {s.id: replace(s, setup=None) for s in record.starts.values() if s.run == row.run}
        try:
            best = verdict(replace(record, starts=alone)).deploy
        except InputError:  # There is no key to rank by.
            return False
        return best is not None and best.path == row.path

    def set_aside(self, path: Path) -> None:
        row = self.row_of(path)
        start = self.record.starts.get(row.start) if row else None
        name = start.log if start and start.log else 'unknown'
        folders = (path.parent / SET_ASIDE / (f'{name}_{n}' if n else name) for n in count())
        target = next(each / path.name for each in folders if not (each / path.name).exists())
        target.parent.mkdir(parents=True, exist_ok=True)
        if row is not None:  # The rows first: a kill then leaves one that fits either place.
            twins = (f for f in self.record.files if f.path == row.path)
            self.add(*(replace(f, path=self.record.stored_path(target)) for f in list(twins)))
        path.rename(target)
        print_log(f'The earlier {path.name} is set aside as {target}.', 'current', logging.WARNING)
