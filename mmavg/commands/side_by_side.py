"""Several runs in one table: their scores and their best files."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Sequence

from mmavg.commands.result import Result
from mmavg.commands.targets import record_of
from mmavg.utils.errors import InputError
from mmavg.utils.files import PathLike
from mmavg.utils.text import format_table
from mmavg.workdir.checkpoints import record_folder
from mmavg.workdir.importer import with_logged_setups
from mmavg.workdir.importer.logs import logged_settings
from mmavg.workdir.metrics import Preference
from mmavg.workdir.numbers import format_score
from mmavg.workdir.ranking import Ranking, rank_files
from mmavg.workdir.status import state_of
from mmavg.workdir.validation_id import ValidationSetup, task_of


@dataclass
class Runs(Result):
    """The report on several runs.

    `runs` has the best first, and last those whose scores do not compare with the others'.
    """

    key: str | None
    rule: str | None
    runs: list[dict[str, Any]]


@dataclass
class _Run:
    path: str
    ranking: Ranking
    task: ValidationSetup  # What it was scored on.
    mismatch: str = ''  # Why its score does not compare with the others'.


def side_by_side(work_dirs: Sequence[PathLike], asked: Preference) -> Runs:
    """Rank runs by their best scores. Those that measure something else than most are marked."""
    runs = [_read(each, asked) for each in work_dirs]
    scored = [run for run in runs if run.ranking.winner is not None]
    key = rule = None
    if scored:
        usual = max(scored, key=lambda run: len([b for b in scored if not _mismatch(run, b)]))
        for run in scored:
            run.mismatch = _mismatch(run, usual)
        assert usual.ranking.criterion is not None
        key, rule = usual.ranking.criterion.key, usual.ranking.criterion.rule
    rows = [_row(run) for run in sorted(runs, key=_place)]
    return Runs(_text(rows, key), key, rule, rows)


def _read(work_dir: PathLike, asked: Preference) -> _Run:
    """Read and rank one run."""
    record = with_logged_setups(record_of(record_folder(work_dir)))
    if not record.starts:
        raise InputError(f'{work_dir} has no run. Give the work dir of each.')
    try:
        ranking = rank_files(record, asked)
    except InputError:  # It lacks the key that was asked for, which its mark will say.
        ranking = rank_files(record)
    return _Run(str(work_dir), ranking, _task(ranking))


def _task(ranking: Ranking) -> ValidationSetup:
    """Find what a run was scored on: its annotations by the record, and the rest by its config."""
    start = ranking.start
    if start is None or start.setup is None:
        return ValidationSetup()
    task = ValidationSetup()
    settings = logged_settings(ranking.record.folder, start.log)
    if settings.get('val_dataloader'):
        task = task_of(settings['val_dataloader'], settings.get('val_evaluator'))
    return replace(task, labels=start.setup.labels, files=start.setup.files)


def _mismatch(run: _Run, other: _Run) -> str:
    """Say why one run's score does not measure what another's does. It is empty if it does."""
    criterion = run.ranking.criterion
    if criterion is not None and criterion != other.ranking.criterion:
        return f'the key {criterion.key}, of which {criterion.rule} is better'
    return ' and '.join(run.task.differences(other.task))


def _place(run: _Run) -> tuple[int, float]:
    """Sort the comparable runs first, then the marked ones, then those without a score."""
    winner, criterion = run.ranking.winner, run.ranking.criterion
    if winner is None or criterion is None:
        return 2, 0
    group = 1 if run.mismatch else 0
    return group, -criterion.signed_score(winner.metrics)


def _row(run: _Run) -> dict[str, Any]:
    """Turn a run into its entry in the report."""
    ranking = run.ranking
    best = ranking.best if ranking.winner else None
    state = state_of(ranking.record)
    return {
        'path': run.path,
        'key': ranking.criterion.key if ranking.criterion else None,
        'score': best.score if best else None,
        'deploy': asdict(best) if best else None,
        'status': state.status,
        'progress': state.progress,
        'measures_otherwise': run.mismatch or None,
    }


def _text(rows: Sequence[dict[str, Any]], key: str | None) -> str:
    """Write the table, with a footnote for each run that does not compare."""
    cells, footnotes = [], []
    for row in rows:
        score = format_score(row['score'], row['key'] or '')
        if mismatch := row['measures_otherwise']:
            score += ' *'
            footnotes.append(f'* {row["path"]} was scored with {mismatch}, so it does not compare.')
        file = Path(row['deploy']['path']).name if row['deploy'] else None
        cells.append([row['path'], score, file, row['status']])
    table = format_table(['Run', key or 'Score', 'Best file', 'Status'], cells)
    return '\n'.join([table, *footnotes])
