"""A validation's scores and a run's best file, as the user reads them."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping

from mmavg.utils.text import format_table
from mmavg.workdir.metrics import Criterion, Metrics, infer_rule
from mmavg.workdir.numbers import format_difference, format_score
from mmavg.workdir.ranking import Ranking, is_baseline, method_of, name_of
from mmavg.workdir.rows import RAW, RAW_TAGS, File, Start, Validation


def validation_line(when: str, criterion: Criterion, scores: Mapping[str, Metrics]) -> str:
    """Write a line such as `epoch 12  bbox_mAP  raw 0.357  SWA 0.362 (+0.005)`.

    `scores` are by the name of their weights, and the first are the raw ones.
    """
    key = criterion.key
    short_key = key.rpartition('/')[2]
    raw_name, *average_names = scores
    raw = criterion.score(scores[raw_name])
    parts = [when, short_key if infer_rule(short_key) else key]
    parts.append(f'{raw_name} {format_score(raw, key)}')
    for name in average_names:
        score = criterion.score(scores[name])
        if score is None:
            continue
        part = f'{name} {format_score(score, key)}'
        if raw is not None:
            part += f' ({format_difference(score - raw, key)})'
        parts.append(part)
    return '  '.join(parts)


def format_ranking(result: Ranking) -> str:
    """Write a run's result: the table, the notes, and last the line that names the best file."""
    return '\n'.join([*ranking_details(result), last_line(result)])


def ranking_details(result: Ranking) -> list[str]:
    """List what comes before the last line: a table of the best scores, and notes on it."""
    criterion, start = result.criterion, result.start
    if criterion is None or start is None:
        return ranking_notes(result)
    return [_table(result, start, criterion), *ranking_notes(result)]


def ranking_notes(result: Ranking) -> list[str]:
    """List the run's failures, and the scores and files that could not compete."""
    criterion, start = result.criterion, result.start
    notes = [f'Survived a failure. {each}' for each in result.problems]
    if criterion is None or start is None:
        return notes
    latest = result.record.latest
    if result.history and latest is not None and latest != start:
        notes.append('The newest training has no scored file yet, so this is of an earlier one.')
    notes += _left_out(result, start)
    notes += _better_earlier_run(result, start, criterion)
    if criterion.warning:
        notes.append(f'Warning: {criterion.warning}')
    return notes + _lost_best(result, start, criterion)


def last_line(result: Ranking) -> str:
    """Name the best file with its score, and give the best score of the other side."""
    criterion, winner = result.criterion, result.winner
    if criterion is None:
        latest = f' The latest file is {result.best.path}' if result.best else ''
        return f'No scores, so nothing was compared.{latest}'
    if winner is None:
        return 'No scored file was kept.'
    key = criterion.key
    score = format_score(criterion.score(winner.metrics), key)
    weights = ', '.join(filter(None, [_title(winner), _when(winner, result)]))
    use = f'Use {result.record.locate(winner)}: {key} {score} ({weights})'
    if not is_baseline(winner):
        rivals = _rivals_of_the_average(result)
        return ', '.join([use, *(_gain(winner, row, name, key) for name, row in rivals)]) + '.'
    average = next((file for file in result.files if not is_baseline(file)), None)
    if average is None:
        return f'{use}.'
    other = f'The best average, {Path(average.path).name}, has '
    other += format_score(criterion.score(average.metrics), key)
    if (phase_start := _phase_start(result)) is not None:
        other += ', ' + _gain(average, phase_start, _phase_start_name(phase_start, result), key)
    return f'{use}. {other}.'


def _rivals_of_the_average(result: Ranking) -> list[tuple[str, File | Validation]]:
    """Name the weights that a winning average has beaten, each once."""
    rivals: list[tuple[str, File | Validation]] = []
    phase_start, baseline = _phase_start(result), result.baseline
    if phase_start is not None:
        rivals.append((_phase_start_name(phase_start, result), phase_start))
    if baseline is not None and (phase_start is None or phase_start.step != baseline.step):
        name = f'the {baseline.label}' if baseline.label else f'the best {method_of(baseline)}'
        when = _when(baseline, result)
        rivals.append((f'{name} ({when})' if when else name, baseline))
    return rivals


def _phase_start(result: Ranking) -> File | Validation | None:
    """Find the scores of the weights that the run's SWA phase began with, once it has begun."""
    start, criterion = result.start, result.criterion
    if start is None or start.phase_begin is None or criterion is None:
        return None
    if all(row.step <= start.phase_begin for row in result.history):
        return None
    rows: list[File | Validation] = [row for row in result.history if row.tag in RAW_TAGS]
    rows += [file for file in result.files if is_baseline(file)]  # It may be another run's.
    for row in rows:
        if (row.step or 0) == start.phase_begin and criterion.score(row.metrics) is not None:
            return row
    return None


def _phase_start_name(row: File | Validation, result: Ranking) -> str:
    return f'the start of the SWA phase ({_when(row, result) or row.label})'


def _gain(file: File, rival: File | Validation, rival_name: str, key: str) -> str:
    difference = (file.metrics or {})[key] - (rival.metrics or {})[key]
    return f'{format_difference(difference, key)} against {rival_name}'


def _title(file: File) -> str:
    if file.tag == RAW and not file.label:
        return 'raw'
    return file.title or method_of(file)


def _when(row: File | Validation, result: Ranking) -> str:
    """Write a row's place in its run, such as `epoch 12`. It is empty if the row has none."""
    if not row.step:
        return ''
    return f'{result.record.starts[row.start].unit} {row.step}'


def _validations_by_score(result: Ranking, criterion: Criterion) -> list[Validation]:
    scored = [row for row in result.history if criterion.score(row.metrics) is not None]
    return sorted(scored, key=lambda row: criterion.signed_score(row.metrics), reverse=True)


def _table(result: Ranking, start: Start, criterion: Criterion) -> str:
    """Tabulate each kind of weights at its best: its best file, or else its best validation."""
    best: dict[str, Validation | File] = {}
    kept_first: list[Validation | File] = [*result.files, *_validations_by_score(result, criterion)]
    for row in kept_first:
        best.setdefault(row.tag, row)
    cells = []
    for row in sorted(best.values(), key=lambda row: (row.tag not in RAW_TAGS, row.tag)):
        score = format_score(criterion.score(row.metrics), criterion.key)
        path = row.path if isinstance(row, File) else 'not kept'
        cells.append((name_of(row), score, row.step, path))
    return format_table(['Weights', f'Best {criterion.key}', start.unit.title(), 'File'], cells)


def _lost_best(result: Ranking, start: Start, criterion: Criterion) -> list[str]:
    """Tell of a validation that scored better than every file that is left."""
    to_beat = criterion.signed_score(result.winner.metrics if result.winner else None)
    row = next(iter(_validations_by_score(result, criterion)), None)
    if row is None or criterion.signed_score(row.metrics) <= to_beat:
        return []
    score = format_score(criterion.score(row.metrics), criterion.key)
    return [
        f'The best score, {score}, is that of {name_of(row)} at {start.unit} {row.step}, whose '
        'file was not kept.'
    ]


def _left_out(result: Ranking, start: Start) -> list[str]:
    """Tell of this run's files that were scored on another validation."""
    record = result.record
    competing = {file.path for file in result.files}
    others = [
        file
        for file in record.files
        if file.metrics and file.run == start.run and file.validation_id != result.validation_id
    ]
    if not (paths := sorted({file.path for file in others} - competing)):
        return []
    validation_ids = {file.validation_id for file in others}
    causes = {
        cause: None
        for other in record.starts.values()
        if other.validation_id in validation_ids and other.setup and start.setup
        for cause in start.setup.differences(other.setup)
    }
    names = ', '.join(paths if len(paths) < 4 else [*paths[:2], f'and {len(paths) - 2} more'])
    cause = ' or '.join(causes) or 'other data or settings'
    return [f'Left out, since they were scored with {cause}: {names}.']


def _better_earlier_run(result: Ranking, start: Start, criterion: Criterion) -> list[str]:
    """Tell of an earlier run's file that scored better on the same validation."""
    files = [f for f in result.record.files if f.validation_id == result.validation_id]
    # Of equal scores, this run's counts.
    best = max(
        files, key=lambda f: (criterion.signed_score(f.metrics), f.run == start.run), default=None
    )
    if best is None or best.run == start.run or criterion.score(best.metrics) is None:
        return []
    return [
        'An earlier run in this folder scored better on the same validation: '
        f'{format_score(criterion.score(best.metrics), criterion.key)}, in '
        f'{result.record.locate(best)}.'
    ]
