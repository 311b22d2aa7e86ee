"""A validation's scores and a run's best file, as the user reads them."""

from __future__ import annotations

from typing import Mapping

from mmavg.utils.text import format_difference, format_score, format_table
from mmavg.workdir.metrics import Criterion, Metrics, infer_rule
from mmavg.workdir.ranking import Ranking, is_baseline, method_of, name_of
from mmavg.workdir.rows import RAW_TAGS, File, Start, Validation


def validation_line(when: str, criterion: Criterion, scores: Mapping[str, Metrics]) -> str:
    """`epoch 12  bbox_mAP  raw 0.357  SWA 0.362 (+0.005)`. The first of `scores` is the raw one."""
    (name, raw), *averages = ((name, criterion.score(each)) for name, each in scores.items())
    short = criterion.key.rpartition('/')[2]
    key = short if infer_rule(short) else criterion.key
    parts = [when, key, f'{name} {"no score" if raw is None else f"{raw:.4g}"}']
    for name, score in averages:
        if score is not None:
            gain = '' if raw is None else f' ({score - raw:+.3g})'
            parts.append(f'{name} {score:.4g}{gain}')
    return '  '.join(parts)


def format_ranking(result: Ranking, advice: str | None = None) -> str:
    """Each kind of weights at its best, what was left out or went wrong, and the file to use."""
    criterion, start = result.criterion, result.start
    problems = [f'Survived a failure. {each}' for each in result.problems]
    if criterion is None or start is None:
        guess = f' Test before using: {result.best.path}' if result.best else ''
        return '\n'.join([*problems, f'No scores, so nothing was compared.{guess}'])
    logged = [row for row in result.history if criterion.score(row.metrics) is not None]
    logged.sort(key=lambda row: criterion.signed_score(row.metrics), reverse=True)
    best: dict[str, Validation | File] = {}
    kept_first: list[Validation | File] = [*result.files, *logged]
    for row in kept_first:
        best.setdefault(row.tag, row)
    rows = [
        (name_of(row), criterion.score(row.metrics), row.step, getattr(row, 'path', 'not kept'))
        for row in sorted(best.values(), key=lambda row: (row.tag not in RAW_TAGS, row.tag))
    ]
    header = ['Weights', f'Best {criterion.key}', start.unit.title(), 'File']
    lines = [format_table(header, rows), *problems, *_left_out(result, start)]
    lines += _uncertain_lead(result, criterion) + _better_earlier_run(result, start, criterion)
    if criterion.warning:
        lines.append(f'Warning: {criterion.warning}')
    to_beat = criterion.signed_score(result.files[0].metrics if result.files else None)
    if logged and criterion.signed_score(logged[0].metrics) > to_beat:
        lines.append(
            f'The best score, {format_score(criterion.score(logged[0].metrics))}, is that of '
            f'{name_of(logged[0])} at {start.unit} {logged[0].step}, whose file was not kept.'
        )
    if advice:
        lines.append(f'Advice: {advice}')
    return '\n'.join([*lines, recommendation(result, criterion)])


def recommendation(result: Ranking, criterion: Criterion) -> str:
    """In one sentence, which file to use and what it gained."""
    file, baseline = result.winner, result.baseline
    if not result.files:
        return 'No scored file was kept.'
    if file is None:
        return f'Every {criterion.key} is 0, so no file is better than another.'
    score = (file.metrics or {})[criterion.key]
    scored = f'{criterion.key} {format_score(score)}'
    use, weights = f'Use {result.record.locate(file)}:', _described(file, result)
    if baseline is None:
        return f'{use} {weights}, with {scored}.'
    if file is not baseline:
        gain = format_difference(score - (baseline.metrics or {})[criterion.key])
        return f'{use} {weights}, with {scored}, {gain} against {_described(baseline, result)}.'
    rows = (row for row in result.history if row.tag not in RAW_TAGS)
    if all(map(is_baseline, result.files)) and not any(rows):
        return f'{use} {weights}, with {scored}.'
    return f'{use} averaging gave no measurable gain over {weights}, with {scored}.'


def _described(file: File, result: Ranking) -> str:
    when = f' ({result.record.starts[file.start].unit} {file.step})' if file.step else ''
    return f'the {method_of(file)}{when}'


def _left_out(result: Ranking, start: Start) -> list[str]:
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


def _uncertain_lead(result: Ranking, criterion: Criterion) -> list[str]:
    """Why the table's highest score is not that of the file to use."""
    baseline = result.baseline
    if baseline is None or result.winner is not baseline:
        return []
    leader = result.files[0]
    lead = criterion.signed_score(leader.metrics) - criterion.signed_score(baseline.metrics)
    if lead <= 0:
        return []
    return [
        f'{result.record.locate(leader)} leads by {format_score(lead)}, which is within the noise '
        "of this run's scores. A test split can tell whether the lead holds."
    ]


def _better_earlier_run(result: Ranking, start: Start, criterion: Criterion) -> list[str]:
    files = [f for f in result.record.files if f.validation_id == result.validation_id]
    # Of equal scores, this run's counts.
    best = max(
        files, key=lambda f: (criterion.signed_score(f.metrics), f.run == start.run), default=None
    )
    if best is None or best.run == start.run or criterion.score(best.metrics) is None:
        return []
    return [
        'An earlier run in this folder scored better on the same validation: '
        f'{format_score(criterion.score(best.metrics))}, in {result.record.locate(best)}.'
    ]
