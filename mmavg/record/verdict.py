"""The best file that a work dir has, and that in words."""

from __future__ import annotations

from dataclasses import dataclass, field

from mmavg.record.metrics import AUTO, Criterion, Metrics, Preference, choose_criterion
from mmavg.record.rows import (
    ASIDE,
    RAW,
    SEARCH_PREFIX,
    STOCK_EMA,
    TRAINING,
    UNPREFIXED,
    File,
    RunRecord,
    Start,
    Validation,
)
from mmavg.text import format_table

UNPREFIXED_NAMES = {RAW: 'raw weights', STOCK_EMA: "stock EMAHook's average"}


@dataclass(frozen=True)
class Best:
    """The file that a verdict names."""

    path: str
    score: float | None  # None if nothing was scored.
    weights: str  # 'raw', 'stock EMA' or an average's prefix.
    step: int | None


@dataclass(frozen=True)
class Verdict:
    record: RunRecord
    start: Start | None = None  # The newest training on the ruling yardstick, or else search.
    yardstick: str | None = None
    criterion: Criterion | None = None  # None if nothing was scored.
    ranking: list[File] = field(default_factory=list)  # The files with a score, the best first.
    history: list[Validation] = field(default_factory=list)  # Of `start`, on that yardstick.
    unscored: File | None = None  # The best guess without scores: the latest average or checkpoint.

    @property
    def deploy(self) -> File | None:
        return self.ranking[0] if self.ranking else None

    @property
    def best(self) -> Best | None:
        file = self.deploy or self.unscored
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


def verdict(record: RunRecord, asked: Preference = AUTO) -> Verdict:
    """Rank the files of a record that is `on_disk`. Every command names the first of them.

    Only scores with one yardstick compete: the newest one that has a scored file.
    """
    if not record.starts:
        return Verdict(record)
    of_start = record.yardsticks()
    newest_first = sorted(reversed(record.starts.values()), key=lambda each: each.kind == ASIDE)
    scored = {file.yardstick for file in record.files if file.metrics}
    with_files = {file.run for file in record.files}
    eligible = (
        [each for each in newest_first if of_start[each.id] in scored]
        or [each for each in newest_first if each.run in with_files]
        or newest_first
    )
    yardstick = of_start[eligible[0].id]
    alike = [each for each in eligible if of_start[each.id] == yardstick]
    start = next((each for each in alike if each.kind == TRAINING), alike[0])
    files = [file for file in record.files if file.yardstick == yardstick]
    history = record.history(start, yardstick)
    unscored = max(
        (file for file in record.files if file.run == start.run),
        key=lambda file: (file.step or 0, file.tag not in UNPREFIXED, file.iteration or 0),
        default=None,
    )
    scores = [row.metrics for row in history] + [file.metrics or {} for file in files]
    criterion = choose_criterion(scores, asked, start.preference)
    if criterion is None:
        return Verdict(record, start, yardstick, None, [], history, unscored)

    def standing(file: File) -> tuple[float, bool, bool, int, int]:
        # A tie goes to this run, to a file of the training, to an average's best file, to a
        # checkpoint before `raw_best`, and last to the later step.
        lasting = (-1 if file.tag in UNPREFIXED else 1) if file.is_best_file else 0
        trained = file.tag != SEARCH_PREFIX
        goodness = criterion.goodness(file.metrics)
        return goodness, file.run == start.run, trained, lasting, file.step or 0

    usable = [file for file in files if criterion.score(file.metrics) is not None]
    ranking = sorted(usable, key=standing, reverse=True)
    return Verdict(record, start, yardstick, criterion, ranking, history, unscored)


def best_unprefixed(history: list[Validation], criterion: Criterion) -> Validation | None:
    rows = (row for row in history if row.tag in UNPREFIXED)
    scored = [row for row in rows if criterion.score(row.metrics) is not None]
    return max(scored, key=lambda row: criterion.goodness(row.metrics), default=None)


def name_of(row: Validation | File) -> str:
    if row.tag in UNPREFIXED:
        return UNPREFIXED_NAMES[row.tag]
    return f'{row.tag} {row.label}'.strip()


def method_of(row: Validation | File) -> str:
    return UNPREFIXED_NAMES.get(row.tag) or row.label or f'{row.tag} average'


def summary(result: Verdict) -> tuple[Metrics, dict[str, str]]:
    """The verdict for an experiment tracker: its numbers and its texts."""
    file, criterion = result.deploy, result.criterion
    if file is None or criterion is None:
        return {}, {}
    numbers = {'verdict/score': (file.metrics or {})[criterion.key], 'verdict/step': file.step or 0}
    texts = {'key': criterion.key, 'method': method_of(file), 'file': result.record.locate(file)}
    return numbers, {f'verdict/{name}': text for name, text in texts.items()}


def format_verdict(result: Verdict, advice: str | None = None) -> str:
    """Each kind of weights at its best, what was left out or went wrong, and the file to deploy."""
    criterion, deploy, start = result.criterion, result.deploy, result.start
    problems = [f'Survived a failure. {each}' for each in result.problems]
    if criterion is None or start is None:
        guess = f' Test before deploying: {result.best.path}' if result.best else ''
        return '\n'.join([*problems, f'No scores, so nothing was compared.{guess}'])
    logged = [row for row in result.history if criterion.score(row.metrics) is not None]
    logged.sort(key=lambda row: criterion.goodness(row.metrics), reverse=True)
    best: dict[str, Validation | File] = {}
    kept_first: list[Validation | File] = [*result.ranking, *logged]
    for row in kept_first:
        best.setdefault(row.tag, row)
    rows = [
        (name_of(row), criterion.score(row.metrics), row.step, getattr(row, 'path', 'not kept'))
        for row in sorted(best.values(), key=lambda row: (row.tag not in UNPREFIXED, row.tag))
    ]
    header = ['Weights', f'Best {criterion.key}', start.unit.title(), 'File']
    lines = [format_table(header, rows), *problems, *_left_out(result, start)]
    if criterion.warning:
        lines.append(f'Warning: {criterion.warning}')
    to_beat = criterion.goodness(deploy.metrics if deploy else None)
    if logged and criterion.goodness(logged[0].metrics) > to_beat:
        lines.append(
            f'The best score, {criterion.score(logged[0].metrics):.4f}, is that of '
            f'{name_of(logged[0])} at {start.unit} {logged[0].step}, whose file was not kept.'
        )
    if advice:
        lines.append(f'Advice: {advice}')
    if deploy is None:
        return '\n'.join([*lines, 'No scored file was kept.'])
    winner = _winner(result, start, deploy, criterion)
    return '\n'.join([*lines, winner, f'Deploy: {result.record.locate(deploy)}'])


def _left_out(result: Verdict, start: Start) -> list[str]:
    record, of_start = result.record, result.record.yardsticks()
    competing = {file.path for file in result.ranking}
    others = [f for f in record.files if f.metrics and f.yardstick != result.yardstick]
    if not (paths := sorted({file.path for file in others} - competing)):
        return []
    yardsticks = {file.yardstick for file in others}
    causes = {
        cause: None
        for other in record.starts.values()
        if of_start[other.id] in yardsticks and other.measure and start.measure
        for cause in start.measure.differences(other.measure)
    }
    names = ', '.join(paths if len(paths) < 4 else [*paths[:2], f'and {len(paths) - 2} more'])
    cause = ' or '.join(causes) or 'other data or settings'
    return [f'Left out, since they were scored with {cause}: {names}.']


def _winner(result: Verdict, start: Start, deploy: File, criterion: Criterion) -> str:
    text = f'Best: the {method_of(deploy)}'
    if deploy.step is not None:
        text += f', at {result.record.starts[deploy.start].unit} {deploy.step}'
    if deploy.run != start.run and deploy.tag != SEARCH_PREFIX:
        text += ' of an earlier run in this folder'
    rival = best_unprefixed(result.history, criterion)
    if rival is not None and deploy.tag not in UNPREFIXED:
        gain = (deploy.metrics or {})[criterion.key] - rival.metrics[criterion.key]
        name = 'raw model' if rival.tag == RAW else 'stock EMA'
        text += f', {gain:+.4f} against the best {name} ({start.unit} {rival.step})'
    return f'{text}.'
