"""The best file of a work dir, as a pure function of its record."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Iterable

from mmavg.workdir.metrics import AUTO, Criterion, Metrics, Preference, choose_criterion
from mmavg.workdir.record import RunRecord
from mmavg.workdir.rows import (
    ASIDE,
    MMENGINE_EMA,
    RAW,
    RAW_TAGS,
    SEARCH_PREFIX,
    TRAINING,
    Baseline,
    File,
    Start,
    Validation,
    best_stem,
)

RAW_NAMES = {RAW: 'raw weights', MMENGINE_EMA: "average of MMEngine's EMAHook"}


@dataclass(frozen=True)
class Best:
    """The best file of a run."""

    path: str
    score: float | None  # None if nothing was scored.
    weights: str  # 'raw', 'stock EMA' or an average's prefix.
    step: int | None


@dataclass(frozen=True)
class Ranking:
    """A run's files in the order of their scores, and the one to use."""

    record: RunRecord
    start: Start | None = None  # The newest training on the ruling validation_id, or else search.
    validation_id: str | None = None
    criterion: Criterion | None = None  # None if nothing was scored.
    files: list[File] = field(default_factory=list)  # Those with a score, the best first.
    history: list[Validation] = field(default_factory=list)  # Of `start`, on that validation.
    unscored: File | None = None  # The best guess without scores: the latest average or checkpoint.

    @property
    def winner(self) -> File | None:
        """The file with the best score. None if no file has a score."""
        return self.files[0] if self.files else None

    @property
    def baseline(self) -> File | None:
        """The best file that the user would have had without averaging."""
        return next(filter(is_baseline, self.files), None)

    @property
    def file(self) -> File | None:
        """What the work dir stands for, even where nothing could be compared."""
        return self.winner or self.unscored

    @property
    def best(self) -> Best | None:
        """That file as users see it."""
        return None if self.file is None else self.shown(self.file)

    def shown(self, file: File) -> Best:
        """Describe one of the run's files as users see it."""
        score = self.criterion.score(file.metrics) if self.criterion else None
        return Best(self.record.locate(file), score, file.tag, file.step)

    @property
    def problems(self) -> list[str]:
        """The failures that the run survived, each as a sentence."""
        starts = self.record.lineage(self.start)
        unit = self.start.unit if self.start else ''
        rows = (row for row in self.record.problems if row.start in starts)
        return [f'At {unit} {row.step}: {row.message}' for row in rows]


def is_baseline(file: File) -> bool:
    """Tell whether the user would have had that file without averaging."""
    return file.tag in RAW_TAGS or isinstance(file, Baseline)


def _newest_first(record: RunRecord) -> list[Start]:
    return sorted(reversed(record.starts.values()), key=lambda each: each.kind == ASIDE)


def newest_run(record: RunRecord) -> str | None:
    """Find the newest run that has a file on disk, or else the newest."""
    runs, with_files = [s.run for s in _newest_first(record)], {f.run for f in record.files}
    return next((run for run in runs if run in with_files), runs[0] if runs else None)


def ranked(files: Iterable[File], criterion: Criterion) -> list[File]:
    """Sort the files that have a score, the best first."""

    scored = [file for file in files if criterion.score(file.metrics) is not None]
    # The steps that the trainer itself has chosen, as `save_best` does by a file's name.
    chosen = {f.step for f in scored if f.is_trainers_best or Path(f.path).name.startswith('best_')}

    def standing(file: File) -> tuple[float, bool, bool, bool, bool, int]:
        # A tie goes to what the user would have had anyway, then to a file of the training, to
        # the trainer's own choice, to an average's best file, to a checkpoint before its copy, and
        # last to the later step.
        is_copy = file.is_best_file or Path(file.path).stem == best_stem(SEARCH_PREFIX)
        is_preferred = not is_copy if file.tag in RAW_TAGS else is_copy
        score = criterion.signed_score(file.metrics)
        is_chosen = file.tag in RAW_TAGS and file.step in chosen
        return (
            score,
            is_baseline(file),
            file.tag != SEARCH_PREFIX,
            is_chosen,
            is_preferred,
            file.step or 0,
        )

    return sorted(scored, key=standing, reverse=True)


def rank_files(record: RunRecord, asked: Preference = AUTO, run: str | None = None) -> Ranking:
    """Name the best file of a record that is `on_disk`, for every command and trainer.

    It is a file of one run: `run`, or else the newest that has a file. Within that run, only scores
    of one validation compete: the newest one that has a scored file.

    A file counts only on evidence: its row, or its own meta. A number in a name counts only for a
    file without meta in the run's own series, and an export never does. If no file has a
    score, the latest is named.
    """
    run = run or newest_run(record)
    own = [file for file in record.files if file.run == run]
    starts = [each for each in _newest_first(record) if each.run == run]
    if not starts:
        return Ranking(record)
    scored = {file.validation_id for file in own if file.metrics}
    ruling = next((s for s in starts if s.validation_id in scored), starts[0]).validation_id
    alike = [each for each in starts if each.validation_id == ruling]
    start = next((each for each in alike if each.kind == TRAINING), alike[0])
    files = [file for file in own if file.validation_id == ruling]
    history = record.history(start, ruling) if start.kind == TRAINING else []
    unscored = max(
        own,
        key=lambda file: (file.step or 0, file.tag not in RAW_TAGS, file.iteration or 0),
        default=None,
    )
    scores = [row.metrics for row in history] + [file.metrics or {} for file in files]
    criterion = choose_criterion(scores, asked, start.preference)
    if criterion is None:
        return Ranking(record, start, ruling, None, [], history, unscored)
    return Ranking(record, start, ruling, criterion, ranked(files, criterion), history, unscored)


def name_of(row: Validation | File) -> str:
    """Name a row's weights for a table: an average's prefix and its method."""
    if row.tag in RAW_TAGS or isinstance(row, Baseline):
        return method_of(row)
    return f'{row.tag} {row.label}'.strip()


def method_of(row: Validation | File) -> str:
    """Put the way in which a row's weights were made into words."""
    return row.label or RAW_NAMES.get(row.tag) or f'{row.tag} average'


def summary(result: Ranking) -> tuple[Metrics, dict[str, str]]:
    """Return the best file for an experiment tracker: its numbers and its texts."""
    file, criterion = result.winner, result.criterion
    if file is None or criterion is None:
        return {}, {}
    numbers = {'verdict/score': (file.metrics or {})[criterion.key], 'verdict/step': file.step or 0}
    texts = {'key': criterion.key, 'method': method_of(file), 'file': result.record.locate(file)}
    return numbers, {f'verdict/{name}': text for name, text in texts.items()}
