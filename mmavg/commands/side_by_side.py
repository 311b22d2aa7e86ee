"""Several runs in one table: their scores, their best files and the settings that differ."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

from mmavg.checkpoint.config_text import saved_settings
from mmavg.checkpoint.reading import read_checkpoint
from mmavg.commands.result import Result
from mmavg.commands.targets import record_of
from mmavg.utils.errors import InputError
from mmavg.utils.files import PathLike
from mmavg.utils.text import format_score, format_table
from mmavg.utils.unbuilt import Unbuilt
from mmavg.workdir.checkpoints import record_folder, trainer_folder
from mmavg.workdir.importer import with_logged_setups
from mmavg.workdir.importer.logs import logged_settings
from mmavg.workdir.metrics import Preference
from mmavg.workdir.ranking import Ranking, rank_files
from mmavg.workdir.status import state_of
from mmavg.workdir.trainers import trainer_run

# They differ between any two runs, or may hold a password.
_NOT_SHOWN = ('work_dir', 'output_dir', 'output', 'logging_dir', 'run_name', 'experiment', 'resume')
_NEVER_SHOWN = ('visualizer', 'vis_backends', 'hub_token', 'password', 'secret', 'api_key', '://')
_MOST_SHOWN = 4  # In the table. `--json` has them all.


@dataclass
class Runs(Result):
    """`runs` has the best first, and last those whose scores do not compare with the others'."""

    key: str | None
    rule: str | None
    runs: list[dict[str, Any]]


class _Run(NamedTuple):
    path: str
    ranking: Ranking
    settings: dict[str, Any]


def side_by_side(work_dirs: Sequence[PathLike], asked: Preference) -> Runs:
    runs = [_read(each, asked) for each in work_dirs]
    scored = [run for run in runs if run.ranking.winner]
    # Those that measure what most do are ranked.
    usual = max(scored, key=lambda a: sum(not _mismatch(a, b) for b in scored), default=None)
    criterion = usual.ranking.criterion if usual else None
    marks = {run.path: _mismatch(run, usual) if usual and run in scored else '' for run in runs}

    def standing(run: _Run) -> tuple[bool, bool, float]:
        winner, own = run.ranking.winner, run.ranking.criterion
        return (
            not winner,
            bool(marks[run.path]),
            -own.signed_score(winner.metrics) if winner and own else 0,
        )

    runs.sort(key=standing)
    known = [run.settings for run in runs if run.settings]
    names = sorted({n for each in known for n in each if any(o.get(n) != each[n] for o in known)})
    rows = [_row(run, names, marks[run.path]) for run in runs]
    key, rule = (criterion.key, criterion.rule) if criterion else (None, None)
    return Runs(_text(rows, key, names), key, rule, rows)


def _read(work_dir: PathLike, asked: Preference) -> _Run:
    record = with_logged_setups(record_of(folder := record_folder(work_dir)))
    if not record.starts:
        raise InputError(f'{work_dir} has no run. Give the work dir of each.')
    try:
        ranking = rank_files(record, asked)
    except InputError:  # It lacks the key that was asked for, which its mark will say.
        ranking = rank_files(record)
    return _Run(str(work_dir), ranking, dict(_flat(_settings(folder, ranking))))


def _settings(folder: Path, ranking: Ranking) -> Mapping[str, Any]:
    with suppress(InputError):
        if run := trainer_run(trainer_folder(folder)):
            return run.settings
        if ranking.start and (logged := logged_settings(folder, ranking.start.log)):
            return logged
        if ranking.best:
            return saved_settings(read_checkpoint(ranking.best.path, lazy=True, skip_objects=True))
    return {}


def _flat(value: Any, name: str = '') -> Iterator[tuple[str, Any]]:
    """By dotted names, as `--cfg-options` has them."""
    if isinstance(value, Unbuilt):  # An enum has its value, and OmegaConf's nodes their content.
        state = value.state if isinstance(value.state, dict) else {}
        inner = state.get('_content', state.get('_val', state or dict(value)))
        yield from _flat(value.arguments[0] if len(value.arguments) == 1 else inner, name)
        return
    is_nested = isinstance(value, (list, tuple)) and any(isinstance(v, Mapping) for v in value)
    if isinstance(value, Mapping) or is_nested:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if key not in _NOT_SHOWN and not str(key).startswith('_'):
                yield from _flat(item, f'{name}.{key}' if name else str(key))
    elif not any(word in f'{name} {value}'.lower() for word in _NEVER_SHOWN):
        yield name, value if isinstance(value, (bool, int, float, str, type(None))) else str(value)


def _mismatch(run: _Run, other: _Run) -> str:
    """Why the first one's score does not measure what the other's does, as far as can be told."""
    ours, theirs = run.ranking, other.ranking
    if ours.criterion and ours.criterion != theirs.criterion:
        return f'the key {ours.criterion.key}, of which {ours.criterion.rule} is better'
    first, second = (each.start.setup if each.start else None for each in (ours, theirs))
    # Another model or input size is what such a table is for.
    first = first and replace(first, model=None, tensors=None)
    return ' and '.join(first.differences(second)) if first and second else ''


def _row(run: _Run, names: Sequence[str], mark: str) -> dict[str, Any]:
    ranking = run.ranking
    best, state = ranking.best if ranking.winner else None, state_of(ranking.record)
    return {
        'path': run.path,
        'key': ranking.criterion.key if ranking.criterion else None,
        'score': best.score if best else None,
        'deploy': asdict(best) if best else None,
        'status': state.status,
        'progress': state.progress,
        'settings': {name: run.settings.get(name) for name in names if run.settings},
        'measures_otherwise': mark or None,
    }


def _text(rows: Sequence[dict[str, Any]], key: str | None, names: Sequence[str]) -> str:
    # A setting that every run has tells more than one that comes with another part of a model.
    counts = Counter(name for row in rows for name, v in row['settings'].items() if v is not None)
    shown = sorted(names, key=lambda name: (-counts[name], name.count('.'), name))[:_MOST_SHOWN]
    cells = [
        [
            row['path'],
            format_score(row['score']) + ' *' * bool(row['measures_otherwise']),
            Path(row['deploy']['path']).name if row['deploy'] else None,
            row['status'],
            *(str(row['settings'].get(name, '-'))[:40] for name in shown),
        ]
        for row in rows
    ]
    lines = [format_table(['Run', key or 'Score', 'Best file', 'Status', *shown], cells)]
    lines += [
        f'* {row["path"]} was scored with {row["measures_otherwise"]}, so it does not compare.'
        for row in rows
        if row['measures_otherwise']
    ]
    if rest := len(names) - len(shown):
        lines.append(f'{rest} more settings differ. --json lists them.')
    return '\n'.join(lines)
