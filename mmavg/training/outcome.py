"""A run's best file, for as long as a program keeps asking for it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Callable

from torch import nn

from mmavg.averaging.weights import Weights
from mmavg.utils.errors import InputError
from mmavg.utils.fingerprints import fingerprint
from mmavg.utils.zero import adopt_loaded_weights
from mmavg.workdir.metrics import Metrics
from mmavg.workdir.ranking import Best, Ranking, is_baseline, rank_files
from mmavg.workdir.reading import read_record
from mmavg.workdir.rows import File


@dataclass(frozen=True)
class Outcome:
    """A run's best file, with what is needed to find it again."""

    named: Best
    fingerprint: str
    work_dir: Path
    metrics: Metrics
    average: Outcome | None = None  # The best average's file, whether or not it has won.

    @classmethod
    def of(cls, result: Ranking | None) -> Outcome | None:
        """Take the best file from a ranking, if that has one."""
        if result is None or result.file is None:
            return None
        files = result.files or [result.file]
        average = next((cls._of_file(f, result) for f in files if not is_baseline(f)), None)
        return replace(cls._of_file(result.file, result), average=average)

    @classmethod
    def _of_file(cls, file: File, result: Ranking) -> Outcome:
        return cls(result.shown(file), file.fingerprint, result.record.folder, file.metrics or {})

    @classmethod
    def on_disk(cls, work_dir: Path, run: str) -> Outcome | None:
        """Read the best file of a run that has not ended, or that another process has trained."""
        try:
            return cls.of(rank_files(read_record(work_dir).on_disk(), run=run))
        except InputError:  # There is no key to rank by.
            return None

    @property
    def best(self) -> Best:
        """The file where it lies now. A later run may have set it aside, and taken its name."""
        if fingerprint(self.named.path) == self.fingerprint:
            return self.named
        record = read_record(self.work_dir)
        alike = (file for file in record.files if file.fingerprint == self.fingerprint)
        moved = next(filter(record.exists, alike), None)
        return replace(self.named, path=record.locate(moved)) if moved else self.named


def load_into(model: nn.Module, outcome: Outcome | None, read: Callable[[Path], Weights]) -> None:
    """Put the best file's weights into the model, if the file is still as it was scored."""
    if outcome is None:
        raise InputError('The run has no file yet. Finish the training first.')
    read_checked(outcome, read).copy_to(model)
    adopt_loaded_weights(model)


def read_checked(outcome: Outcome, read: Callable[[Path], Weights]) -> Weights:
    """Open a run's file, and refuse it if it is no longer the one that was written."""
    path = Path(outcome.best.path)
    if fingerprint(path) != outcome.fingerprint:
        raise InputError(
            f'{path} was removed or replaced after it was scored. Restore it, or see which files '
            'are left with `mmavg report`.'
        )
    return read(path)
