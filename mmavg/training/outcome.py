"""A finished run's best file, for as long as a program keeps asking for it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Callable

from torch import nn

from mmavg.averaging.weights import Weights
from mmavg.utils.errors import InputError
from mmavg.utils.files import fingerprint
from mmavg.workdir.ranking import Best, Ranking
from mmavg.workdir.record import read_record


@dataclass(frozen=True)
class Outcome:
    named: Best
    fingerprint: str
    work_dir: Path

    @classmethod
    def of(cls, result: Ranking | None) -> Outcome | None:
        if result is None or result.best is None or result.file is None:
            return None
        return cls(result.best, result.file.fingerprint, result.record.folder)

    @property
    def best(self) -> Best:
        """A later run in the folder may have set the file aside, and taken its name."""
        if fingerprint(self.named.path) == self.fingerprint:
            return self.named
        record = read_record(self.work_dir)
        alike = (file for file in record.files if file.fingerprint == self.fingerprint)
        moved = next(filter(record.exists, alike), None)
        return replace(self.named, path=record.locate(moved)) if moved else self.named


def load_into(
    model: nn.Module | None, outcome: Outcome | None, read: Callable[[Path], Weights]
) -> None:
    if outcome is None or model is None:
        raise InputError('No file is named yet. Finish the training first.')
    path = Path(outcome.best.path)
    if fingerprint(path) != outcome.fingerprint:
        raise InputError(
            f'{path} was removed or replaced after it was scored. Restore it, or see which files '
            'are left with `mmavg report`.'
        )
    read(path).copy_to(model)
