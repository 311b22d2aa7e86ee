"""A command's `DIR | CKPT`: the file that it stands for, and that file's run."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from mmavg.utils.errors import InputError
from mmavg.utils.files import PathLike, is_remote
from mmavg.utils.fingerprints import fingerprint
from mmavg.utils.text import notices
from mmavg.workdir.checkpoints import RECORD_NAME, UNPUSHED, is_checkpoint, record_folder
from mmavg.workdir.importer import load_record
from mmavg.workdir.importer.logs import log_folders
from mmavg.workdir.metrics import AUTO, Criterion, Metrics, Preference, choose_criterion
from mmavg.workdir.ranking import rank_files
from mmavg.workdir.record import RunRecord
from mmavg.workdir.rows import Evaluation, File, append_rows
from mmavg.workdir.wording import last_line

NO_SCORES = (
    f'has no validation scores: no {RECORD_NAME}, which `mmavg train` and the hooks keep, and none '
    "in a trainer's log, such as */vis_data/scalars.json, trainer_state.json or metrics.csv. "
    '`mmavg search` can score its files.'
)


def record_of(folder: Path) -> RunRecord:
    """Read all that is known of a work dir, with only the files that exist."""
    return load_record(folder, _exists_remotely)


def _exists_remotely(uri: str) -> bool:
    """Tell whether a remote file exists. Only MMEngine saves there, and can reach it."""
    if find_spec('mmengine') is None:
        return False
    from mmavg.integrations.mmengine.loading import exists_remotely

    return exists_remotely(uri)


@dataclass(frozen=True)
class Target:
    """The file that a command is to use. The other fields are None if no run knows it."""

    path: str
    record: RunRecord | None = None
    row: File | None = None
    criterion: Criterion | None = None

    @property
    def preference(self) -> Preference:
        """The key that its run is ranked by."""
        return Preference(self.criterion.key, self.criterion.rule) if self.criterion else AUTO

    def note_test(self, split: str, metrics: Metrics) -> None:
        """Keep a test's scores with the run."""
        criterion = None
        with suppress(InputError):  # The scores are worth keeping without a key.
            criterion = choose_criterion([metrics], AUTO, self.preference)
        self.note(Evaluation('', '', split, criterion.key if criterion else None, metrics))

    def note(self, evaluation: Evaluation) -> None:
        """Keep a result with the run."""
        if self.record is None or self.row is None:
            return
        row = replace(evaluation, path=self.row.path, fingerprint=fingerprint(self.path) or '')
        folder = self.record.folder
        if Path(self.path).is_dir() and not (folder / RECORD_NAME).exists():  # As a search does.
            folder, row = folder / UNPUSHED, replace(row, path=f'../{row.path}')
        try:
            folder.mkdir(exist_ok=True)
            append_rows(folder, [row])
        except OSError as error:
            notices.info(f'Note: the result is not kept in {self.record.folder}: {error.strerror}.')


def resolve(target: PathLike, asked: Preference = AUTO) -> Target:
    """Take a checkpoint as it is, and a work dir for its best file."""
    path = Path(target).expanduser()
    if is_remote(target):
        return Target(str(target))
    if not path.is_dir() or is_checkpoint(path):
        return _in_its_run(path, asked)
    record = record_of(record_folder(path))
    result = rank_files(record, asked)
    if (file := result.file) and result.criterion and result.files:
        notices.info(last_line(result))
    elif file:
        notices.info(
            f'{target} has no scored file, so nothing was compared. Its latest is '
            f'{record.locate(file)}.'
        )
    else:
        raise InputError(f'{target} has no checkpoint. Give the work dir of a run, or a file.')
    return Target(record.locate(file), record, file, result.criterion)


def _in_its_run(path: Path, asked: Preference) -> Target:
    """Look a checkpoint up in the run whose folder it lies in."""
    folder = record_folder(path.parent) if path.is_dir() else path.parent
    is_foreign = path.is_dir() or path.suffix in ('.ckpt', '.tar')
    if path.exists() and (is_foreign or (folder / RECORD_NAME).is_file() or log_folders(folder)):
        with suppress(InputError, OSError):  # The file is of use whatever lies around it.
            result = rank_files(record_of(folder), asked)
            for file in (*result.files, *result.record.files):
                if os.path.abspath(result.record.locate(file)) == os.path.abspath(path):
                    return Target(str(path), result.record, file, result.criterion)
    return Target(str(path))
