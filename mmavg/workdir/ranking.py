"""The best file of a work dir, as a pure function of its record."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Iterable

from mmavg.checkpoint.format import REFRESHED
from mmavg.workdir.metrics import AUTO, Criterion, Metrics, Preference, choose_criterion
from mmavg.workdir.noise import is_clear_lead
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
    winner: File | None = None  # The best file. None if no score speaks for any.

    @property
    def baseline(self) -> File | None:
        """The best file that the user would have had without averaging."""
        return next(filter(is_baseline, self.files), None)

    @property
    def file(self) -> File | None:
        """What the work dir stands for, even where nothing could be compared."""
        return self.winner or self.baseline or self.unscored

    @property
    def best(self) -> Best | None:
        file = self.file
        if file is None:
            return None
        score = self.criterion.score(file.metrics) if self.criterion else None
        return Best(self.record.locate(file), score, file.tag, file.step)

    @property
    def problems(self) -> list[str]:
        starts = self.record.lineage(self.start)
        unit = self.start.unit if self.start else ''
        rows = (row for row in self.record.problems if row.start in starts)
        return [f'At {unit} {row.step}: {row.message}' for row in rows]


def is_baseline(file: File) -> bool:
    return file.tag in RAW_TAGS or isinstance(file, Baseline)


def _newest_first(record: RunRecord) -> list[Start]:
    return sorted(reversed(record.starts.values()), key=lambda each: each.kind == ASIDE)


def newest_run(record: RunRecord) -> str | None:
    """The newest that has a file on disk, if any has."""
    runs, with_files = [s.run for s in _newest_first(record)], {f.run for f in record.files}
    return next((run for run in runs if run in with_files), runs[0] if runs else None)


def ranked(files: Iterable[File], criterion: Criterion) -> list[File]:
    """Those that have a score, the best first."""

    def standing(file: File) -> tuple[float, bool, int, int]:
        # A tie goes to a file of the training, to an average's best file, to a checkpoint before
        # its copy, and last to the later step.
        is_copy = file.is_best_file or Path(file.path).stem == best_stem(SEARCH_PREFIX)
        lasting = (-1 if file.tag in RAW_TAGS else 1) if is_copy else 0
        score = criterion.signed_score(file.metrics)
        return score, file.tag != SEARCH_PREFIX, lasting, file.step or 0

    scored = (file for file in files if criterion.score(file.metrics) is not None)
    return sorted(scored, key=standing, reverse=True)


def rank_files(record: RunRecord, asked: Preference = AUTO, run: str | None = None) -> Ranking:
    """Name the best file of a record that is `on_disk`, for every command and trainer.

    It is a file of one run: `run`, or else the newest that has a file. Within that run, only scores
    of one validation compete: the newest one that has a scored file.

    A file counts only on evidence: its row, or its own meta. A number in a name counts only for a
    file without meta in the run's own series, and an export never does. If every score is 0, none
    is named, and if none has a score, the latest is.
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
    result = Ranking(record, start, ruling, criterion, ranked(files, criterion), history, unscored)
    return replace(result, winner=_best_file(result, criterion))


def _best_file(result: Ranking, criterion: Criterion) -> File | None:
    """The best average that clearly beats the baseline, or else the baseline."""
    if criterion.rule == 'greater' and not any(criterion.score(f.metrics) for f in result.files):
        return None  # A model that scores 0 has learnt nothing.
    baseline = result.baseline
    leaders: dict[str, File] = {}
    if baseline is None:
        return next(iter(result.files), None)
    for file in result.files[: result.files.index(baseline)]:
        leaders.setdefault(file.tag, file)
    clear = (file for file in leaders.values() if _leads(file, baseline, result, criterion))
    return next(clear, baseline)


def _leads(file: File, baseline: File, result: Ranking, criterion: Criterion) -> bool:
    record, own = result.record, criterion.signed_score(file.metrics)
    is_searched, to_beat = file.tag == SEARCH_PREFIX, criterion.signed_score(baseline.metrics)
    rows = record.history(record.starts[file.start]) if is_searched else result.history
    scores = [
        (row, criterion.signed_score(row.metrics))
        for row in rows
        if criterion.score(row.metrics) is not None
    ]
    raw = {row.step: score for row, score in scores if row.tag in RAW_TAGS}
    pairs = []
    others: list[float] = []
    refreshed: list[float] = []
    for row, score in scores:
        if row.tag != file.tag or score > own:  # A better one's file is gone.
            continue
        if row.step in raw and not row.is_final:
            pairs.append((raw[row.step], score))
        elif not is_searched or score >= to_beat:  # A search also tries what is plainly bad.
            (refreshed if is_searched and row.label.endswith(REFRESHED) else others).append(score)
    if own in refreshed:  # It stands apart, and is no chance variation of the others.
        return is_clear_lead(to_beat, [], refreshed) or is_clear_lead(to_beat, [], others)
    if own not in [*others, *(score for _, score in pairs)]:  # A resume went back before it.
        others.append(own)
    return is_clear_lead(to_beat, pairs, others)


def best_raw(history: list[Validation], criterion: Criterion) -> Validation | None:
    rows = (row for row in history if row.tag in RAW_TAGS)
    scored = [row for row in rows if criterion.score(row.metrics) is not None]
    return max(scored, key=lambda row: criterion.signed_score(row.metrics), default=None)


def name_of(row: Validation | File) -> str:
    if row.tag in RAW_TAGS or isinstance(row, Baseline):
        return method_of(row)
    return f'{row.tag} {row.label}'.strip()


def method_of(row: Validation | File) -> str:
    return row.label or RAW_NAMES.get(row.tag) or f'{row.tag} average'


def summary(result: Ranking) -> tuple[Metrics, dict[str, str]]:
    """The best file for an experiment tracker: its numbers and its texts."""
    file, criterion = result.winner, result.criterion
    if file is None or criterion is None:
        return {}, {}
    numbers = {'verdict/score': (file.metrics or {})[criterion.key], 'verdict/step': file.step or 0}
    texts = {'key': criterion.key, 'method': method_of(file), 'file': result.record.locate(file)}
    return numbers, {f'verdict/{name}': text for name, text in texts.items()}
