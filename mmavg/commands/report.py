"""A run's state, scores and best file, as tables, a plot or plain data."""

from __future__ import annotations

import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mmavg.commands.result import Result, for_json, preference
from mmavg.commands.side_by_side import side_by_side
from mmavg.commands.targets import NO_SCORES, record_of
from mmavg.utils.errors import InputError, WriteError, check_choice, one_line
from mmavg.utils.files import PathLike
from mmavg.utils.text import format_table
from mmavg.workdir.checkpoints import RECORD_NAME, record_folder
from mmavg.workdir.importer.progress import learning_rates
from mmavg.workdir.metrics import Criterion
from mmavg.workdir.numbers import format_difference, format_score
from mmavg.workdir.ranking import Best, Ranking, name_of, rank_files
from mmavg.workdir.rows import RAW_TAGS, Evaluation, Validation
from mmavg.workdir.status import state_of, status_line
from mmavg.workdir.wording import last_line, ranking_details

PLOT_NAME = 'swa_report.png'
_HISTORY_ROWS = 24


@dataclass
class Report(Result):
    """The report on one run. `report` describes its fields."""

    key: str | None
    rule: str | None
    deploy: Best | None
    validations: list[dict[str, Any]]
    status: str
    progress: list[int] | None
    problems: list[str]
    tests: list[dict[str, Any]]


def report(
    work_dir: PathLike,
    *others: PathLike,
    out: PathLike | None = None,
    metric: str = 'auto',
    rule: str | None = None,
) -> Any:
    """Tell how far a run is, what it scored, and which checkpoint is its best.

    Scores come from mmavg's record, or else from MMEngine's `vis_data/scalars.json`, Lightning's
    `metrics.csv` and checkpoints, the Trainer's `trainer_state.json` or timm's `summary.csv`.
    Accelerate and diffusers keep none, so their runs need `search`. A resume replaces the scores
    beyond its start.

    The `Report` of one run has:

    - `status`: `running`, `stopped`, `finished`, or `unknown` if nothing tells the run's length.
      Without POSIX file locks, a running one reads as stopped.
    - `progress`: `[done, total]` in epochs, or in steps for a loop without epochs.
    - `key` and `rule`: what the files are ranked by.
    - `deploy`: the best checkpoint's `path`, `score`, `step` and `weights`, which is `raw`,
      `stock EMA` or a prefix.
    - `validations`: each with `step`, `epoch`, `iteration`, `weights`, `method`, `score`,
      `metrics`, and `closing` for a final evaluation.
    - `tests`: each result of `test` and `compare`, with `path`, `split`, `key`, `score`, `metrics`,
      `against`, `difference` and `interval`. They never enter the ranking.
    - `problems`: the failures that the run survived.

    Several runs give `key`, `rule` and `runs`, each with `path`, `key`, `score`, `deploy`,
    `status`, `progress` and `measures_otherwise`: why its score cannot be compared, if it
    cannot. Only MMEngine's configs tell of other validation data.

    Args:
        work_dir: The folder of a run, which need not have used mmavg.
        *others: Further runs.
        out: A .png, .svg or .pdf file for a plot of the scores.
        metric: The key of the score that ranks checkpoints. By default it is inferred.
        rule: Whether a `'greater'` or a `'less'` score is better. By default it is inferred.

    Examples:
        >>> report = mmavg.report('run')
        >>> report.status
        'finished'
        >>> report.deploy.path
        '...run/....pth'
    """
    if others and out is not None:
        raise InputError('A plot is of one run. Leave --out out, or give one work dir.')
    if others:
        return side_by_side([work_dir, *others], preference(metric, rule))
    if out is not None:
        check_choice('The ending of --out', Path(out).suffix, ('.png', '.svg', '.pdf'))
    folder = record_folder(work_dir)
    result = rank_files(record_of(folder), preference(metric, rule))
    criterion, state = result.criterion, state_of(result.record)
    if criterion is None and not (folder / RECORD_NAME).is_file():
        raise InputError(f'{folder} {NO_SCORES}')
    evaluations, curve = _evaluations(result), _of_the_training(result)
    closing = ranking_details(result)
    if out is not None and criterion and _curves(result, criterion):
        is_default = Path(out) == Path(work_dir) / PLOT_NAME
        closing.append(try_to_plot(result, criterion, Path(out).expanduser(), is_default))
    closing.append(last_line(result))
    parts = [status_line(result.record), *_tables(curve, evaluations), '\n'.join(closing)]
    return Report(
        '\n\n'.join(parts),
        criterion.key if criterion else None,
        criterion.rule if criterion else None,
        result.best if result.winner else None,
        [_validation(row, curve.criterion) for row in curve.history],
        state.status,
        state.progress,
        result.problems,
        [_test(result, row) for row in evaluations],
    )


def _of_the_training(result: Ranking) -> Ranking:
    """Rank the training's own rows, if a search with its own validation names the best."""
    record = result.record
    if result.history or record.latest is None:
        return result
    starts = {each.id: each for each in record.trainings}
    files = [file for file in record.files if file.start in starts]
    with suppress(InputError):
        return rank_files(replace(record, starts=starts, files=files))
    return result


def _validation(row: Validation, criterion: Criterion | None) -> dict[str, Any]:
    """Turn a validation's row into its entry in the report."""
    return {
        'step': row.step,
        'epoch': row.epoch,
        'iteration': row.iteration,
        'weights': row.tag,
        'method': row.label or None,
        'closing': row.is_final,
        'score': criterion and criterion.score(row.metrics),
        'metrics': for_json(row.metrics),
    }


def _evaluations(result: Ranking) -> list[Evaluation]:
    """List the latest test or comparison of each kind, of files that are unchanged."""
    rows = filter(result.record.exists, result.record.evaluations)
    return list({(row.path, row.split, row.key, row.against): row for row in rows}.values())


def _test(result: Ranking, row: Evaluation) -> dict[str, Any]:
    """Turn such a row into its entry in the report."""
    metrics = for_json(row.metrics)
    return {
        'path': result.record.locate(row),
        'split': row.split,
        'key': row.key,
        'score': metrics.get(row.key or ''),
        'metrics': metrics,
        'against': row.against,
        'difference': row.difference,
        'interval': row.interval,
    }


def _curves(result: Ranking, criterion: Criterion) -> dict[str, dict[int, float]]:
    """Collect the scores by step for each tag, the raw one first."""
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for row in result.history:
        if not row.is_final and (score := criterion.score(row.metrics)) is not None:
            curves[row.tag][row.step] = score
    return dict(sorted(curves.items(), key=lambda item: item[0] not in RAW_TAGS))


def _final_evaluations(result: Ranking, criterion: Criterion) -> list[Validation]:
    """List those of the latest end, with the regular pass that they tried to beat."""
    rows = [row for row in result.history if criterion.score(row.metrics) is not None]
    places = [(row.tag, row.step) for row in rows if row.is_final]
    return [row for row in rows if (row.tag, row.step) in places[-1:]]


def _tables(result: Ranking, evaluations: list[Evaluation]) -> list[str]:
    """Tabulate the validations, the final evaluations and the tests."""
    criterion, start, tables = result.criterion, result.start, []
    if criterion and start and (curves := _curves(result, criterion)):
        steps = sorted({step for curve in curves.values() for step in curve})
        shown = steps[:: -((len(steps) - 1) // _HISTORY_ROWS + 1)][::-1]
        key = criterion.key
        rows = [
            [step, *(_cell(curve.get(step), key) for curve in curves.values())] for step in shown
        ]
        history = format_table([start.unit.title(), *curves], rows)
        tables.append(f'{criterion.key} at {len(shown)} of {len(steps)} validations\n{history}')
        if passes := _final_evaluations(result, criterion):
            header = [f'Final evaluations at {start.unit} {passes[0].step}', criterion.key]
            tables.append(
                format_table(header, [(p.label, _cell(p.metrics[key], key)) for p in passes])
            )
    if evaluations:
        header = ['Tested file', 'Split', 'Key', 'Score', 'Compared']
        tables.append(format_table(header, list(map(_evaluation_cells, evaluations))))
    return tables


def _cell(score: float | None, key: str) -> str | None:
    return None if score is None else format_score(score, key)


def _evaluation_cells(row: Evaluation) -> list[object]:
    """Write one test or comparison as a table's row."""
    key, compared = row.key or '', None
    if row.difference is not None:
        compared = f'{format_difference(row.difference, key)} against {row.against}'
    if compared and row.interval:
        low, high = (format_difference(end, key) for end in row.interval)
        compared += f', 95% interval {low} to {high}'
    return [row.path, row.split, row.key, _cell(row.metrics.get(key), key), compared]


def try_to_plot(result: Ranking, criterion: Criterion, path: Path, is_optional: bool) -> str:
    """Plot the run's scores, and return the line that says where the plot is, or why not."""
    try:
        _plot(result, criterion, path)
    except (InputError, WriteError) as error:
        if not is_optional:
            raise
        return f'Note: there is no plot. {one_line(error)} --out puts it elsewhere.'
    return f'Plot: {path}'


def _plot(result: Ranking, criterion: Criterion, path: Path) -> None:
    """Plot the run's scores."""
    if find_spec('matplotlib') is None:
        raise InputError('A plot needs a package: pip install matplotlib.')
    from mmavg.commands.plots import Mark, plot_run

    start, file, curves = result.start, result.winner, _curves(result, criterion)
    assert start is not None
    names = {row.tag: name_of(row) for row in result.history if not row.is_final}
    mark = None
    if file is not None and file.metrics:
        step = file.step or max(max(curve) for curve in curves.values())
        mark = Mark(f'Best: {os.path.basename(file.path)}', step, file.metrics[criterion.key])
    passes = _final_evaluations(result, criterion)
    plot_run(
        {names[tag]: curve for tag, curve in curves.items()},
        learning_rates(result.record, start),
        [Mark(row.label, row.step, row.metrics[criterion.key]) for row in passes],
        mark,
        criterion,
        start.unit,
        path,
    )
