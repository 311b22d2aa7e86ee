"""A run of another trainer than MMEngine, from what that trainer wrote.

A layout is one function in `_LAYOUTS`. It gets a folder's checkpoints, and returns None if they are
another trainer's.
"""

from __future__ import annotations

import csv
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Callable, Mapping, NamedTuple, Sequence

from mmavg.checkpoint import layouts
from mmavg.checkpoint.format import FOLDER_META
from mmavg.checkpoint.headers import read_header
from mmavg.checkpoint.reading import read_checkpoint, read_trained
from mmavg.utils.errors import InputError
from mmavg.utils.fingerprints import fingerprint
from mmavg.workdir import checkpoints
from mmavg.workdir.metrics import AUTO, Metrics, Preference, is_of_validation, scalars

# What the Trainer adds to an evaluation's scores, and all that is no evaluation's.
_NO_TRAINER_SCORE = re.compile(r'.*_(runtime|per_second|time|mem_\w+_delta)|(?!eval_).*')
# As the name of a `ModelCheckpoint`'s state has its mode.
_MODES = {"'max'": 'greater', "'min'": 'less'}


class NumberedCheckpoint(NamedTuple):
    """A checkpoint with its place in its run."""

    path: Path
    step: int


@dataclass(frozen=True)
class TrainerRun:
    """What a trainer's own files tell of its newest run."""

    saved: list[NumberedCheckpoint]  # Oldest first.
    scores: dict[int, Metrics] = field(default_factory=dict)  # The raw ones, by step.
    unit: str = 'iteration'
    preference: Preference = AUTO
    total: int | None = None  # Of steps, if the trainer tells.
    others: Sequence[Path] = ()  # Checkpoints of other runs in the folder.
    own_ema: str = ''  # Its name, if the scores are those of an average that the trainer kept.


def trainer_run(folder: Path) -> TrainerRun | None:
    """Return the newest run in a folder. None if no layout fits, as for MMEngine's."""
    if (folder / 'last_checkpoint').exists() or any(folder.glob('*/vis_data')):
        return None
    headers = {path: read_header(path) for path in checkpoints.weight_files(folder)}
    paths = [path for path, each in headers.items() if not (each.damage or each.is_result)]
    return next(filter(None, (layout(folder, paths) for layout in _LAYOUTS)), None)


def _newest_run(
    found: Sequence[NumberedCheckpoint],
    leads_to: Callable[[NumberedCheckpoint, NumberedCheckpoint], bool],
) -> tuple[list[NumberedCheckpoint], list[Path]]:
    """Split checkpoints into those of the newest run, oldest first, and the others.

    Times count only where the files themselves tell of several runs, since a copy loses them.
    """
    newest = max(found, key=lambda each: (each.path.stat().st_mtime_ns, each.step))
    own = [a for a in found if leads_to(*sorted([a, newest], key=lambda each: each.step))]
    return sorted(own, key=lambda each: each.step), [a.path for a in found if a not in own]


def eval_key(name: str) -> str:
    """Give a metric's name the Trainer's `eval_`, unless it has that."""
    return name if name.startswith('eval_') else f'eval_{name}'


def scores_in(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Select the scores among the entries of one of the Trainer's logged rows."""
    return {key: value for key, value in metrics.items() if not _NO_TRAINER_SCORE.fullmatch(key)}


def _hugging_face(folder: Path, paths: Sequence[Path]) -> TrainerRun | None:
    """Read a run of the Hugging Face Trainer from its `trainer_state.json` files."""
    states = {}
    for path in paths:
        if (path / FOLDER_META).exists():
            continue
        with suppress(OSError, ValueError, KeyError):  # A kill may have cut it short.
            state = json.loads((path / 'trainer_state.json').read_bytes())
            states[NumberedCheckpoint(path, state['global_step'])] = state
    if not states:
        return None

    def leads_to(earlier: NumberedCheckpoint, later: NumberedCheckpoint) -> bool:
        first, second = (states[each].get('log_history', []) for each in (earlier, later))
        return json.dumps(first) == json.dumps(second[: len(first)])  # A loss may be NaN.

    saved, others = _newest_run(list(states), leads_to)
    state = states[saved[-1]]
    scores: dict[int, Metrics] = {}
    with suppress(OSError, ValueError):  # `save_state` tells of the steps after that checkpoint.
        last = NumberedCheckpoint(folder, 0)
        states[last] = json.loads((folder / 'trainer_state.json').read_bytes())
        state = states[last] if leads_to(saved[-1], last) else state
    for row in state.get('log_history', []):
        if 'train_runtime' in row:  # Later evaluations may be of other weights or data.
            break
        own = scores_in(scalars(row))
        if own and row.get('step'):
            scores[row['step']] = {**own, **scores.get(row['step'], {})}
    settings = _attributes(saved[-1].path / 'training_args.bin')
    key = settings.get('metric_for_best_model') or _key_of_best(state, scores) or 'loss'
    rule = {True: 'greater', False: 'less'}.get(settings.get('greater_is_better'))  # type: ignore[arg-type]
    preference = Preference(eval_key(key), rule)
    return TrainerRun(saved, scores, 'iteration', preference, state.get('max_steps'), others)


def _key_of_best(state: Mapping[str, Any], scores: Mapping[int, Metrics]) -> str | None:
    rows = (item for row in scores.values() for item in row.items())
    return next((key for key, value in rows if value == state.get('best_metric')), None)


def _attributes(path: Path) -> dict[str, Any]:
    """Read the attributes of the object in a file, without building it."""
    with suppress(InputError):
        return dict(getattr(read_checkpoint(path, skip_objects=True), 'state', None) or {})
    return {}


class _Monitor(NamedTuple):
    """What a `ModelCheckpoint` knew when a file was written."""

    key: str
    rule: str | None
    kept: dict[str, float]  # By the files' names.


@lru_cache(maxsize=1 << 12)
def _monitors(path: Path, content: str | None) -> list[_Monitor]:
    """Read what each `ModelCheckpoint` with a monitor stored in a Lightning checkpoint."""
    found = []
    for name, state in (read_trained(path).get('callbacks') or {}).items():
        if isinstance(state, dict) and state.get('monitor') and 'best_k_models' in state:
            kept = {re.split(r'[\\/]', k)[-1]: float(v) for k, v in state['best_k_models'].items()}
            rule = next((rule for mode, rule in _MODES.items() if mode in str(name)), None)
            found.append(_Monitor(state['monitor'], rule, kept))
    return [each for each in found if each.key not in ('step', 'epoch', 'global_step')]


def _lightning(folder: Path, paths: Sequence[Path]) -> TrainerRun | None:
    """Read a Lightning run from its checkpoints and its `metrics.csv`."""
    steps = {path: read_header(path).stated_step for path in paths if path.suffix == '.ckpt'}
    found = [NumberedCheckpoint(path, step) for path, step in steps.items() if step is not None]
    if not found:
        return None
    monitors = {each: _monitors(each.path.absolute(), fingerprint(each.path)) for each in found}

    def leads_to(earlier: NumberedCheckpoint, later: NumberedCheckpoint) -> bool:
        if len({read_header(each.path).run_id for each in (earlier, later)} - {None}) > 1:
            return False
        # A file that a monitor kept stays in its list until it is deleted.
        name, lists = earlier.path.name, {each.key: each.kept for each in monitors[later]}
        return all(name in lists.get(m.key, [name]) for m in monitors[earlier] if name in m.kept)

    saved, others = _newest_run(found, leads_to)
    saved, rewritten = _one_for_each_step(saved)
    scores = _lightning_curve(folder, [(each, m) for each in saved for m in monitors[each]])
    newest = read_trained(saved[-1].path)
    preference = next((Preference(m.key, m.rule) for m in monitors[saved[-1]]), AUTO)
    ema = "Lightning's WeightAveraging" if layouts.has_own_ema(newest) else ''
    return TrainerRun(saved, scores, 'iteration', preference, None, others + rewritten, ema)


def _one_for_each_step(
    saved: Sequence[NumberedCheckpoint],
) -> tuple[list[NumberedCheckpoint], list[Path]]:
    """Keep one file for each step, and return an earlier run's files beside those.

    A run that finds a name taken adds `-v1`, and is the newer one.
    """

    def version(each: NumberedCheckpoint) -> int:
        match = re.search(r'-v(\d+)$', each.path.stem)
        return int(match[1]) if match else 0

    first = max((each for each in saved if not _is_a_copy(each)), key=version, default=saved[0])
    end = max(each.step for each in saved if version(each) == version(first) or each is first)
    # An earlier run's files go on beyond the newer one's end, unless they were written later.
    time = first.path.stat().st_mtime_ns
    own = [
        e for e in saved if e.step <= end or not version(first) or e.path.stat().st_mtime_ns > time
    ]
    by_step = {e.step: e for e in sorted(own, key=lambda e: (version(e), not _is_a_copy(e)))}
    kept = sorted(by_step.values(), key=lambda each: each.step)
    return kept, [
        each.path for each in saved if each not in kept and version(each) < version(first)
    ]


def _is_a_copy(saved: NumberedCheckpoint) -> bool:
    return saved.path.name.startswith(('last', 'model_best'))


def _lightning_curve(
    folder: Path, known: Sequence[tuple[NumberedCheckpoint, _Monitor]]
) -> dict[int, Metrics]:
    """Read the scores by step from the CSVLogger's file and from monitored checkpoints."""
    own = {s.step: {m.key: m.kept[s.path.name]} for s, m in known if s.path.name in m.kept}
    keys, scores = {monitor.key for _, monitor in known}, {}
    beside = [folder / 'metrics.csv']
    if folder.name == 'checkpoints':
        beside.append(folder.parent / 'metrics.csv')
    versions = [
        *folder.glob('*/version_*/metrics.csv'),
        *folder.parent.glob('*/version_*/metrics.csv'),
    ]
    for path in (*beside, *sorted(versions, key=lambda each: (len(str(each)), each))):
        curve: dict[int, Metrics] = {}
        for row in _csv_rows(path):
            found = {k: v for k, v in row.items() if k in keys or is_of_validation(k)}
            found = {k: v for k, v in found.items() if '_step' not in k}
            if found and 'step' in row:  # A logger counts from 0.
                curve.setdefault(int(row['step']) + 1, {}).update(found)
        agrees = [_has(curve.get(step, {}), each) for step, each in own.items()]
        # A log that lies elsewhere must bear a checkpoint out, or be the only one in its folder.
        if path in beside or any(agrees) or (versions == [path] and folder in path.parents):
            scores.update(curve)
    for step, each in own.items():
        scores[step] = scores[step] if _has(scores.get(step, {}), each) else each
    return scores


def _has(row: Metrics, scores: Metrics) -> bool:
    return all(abs(row.get(k, float('inf')) - v) <= 1e-6 * abs(v) for k, v in scores.items())


def _csv_rows(path: Path) -> list[Metrics]:
    """Read the numbers in each row of a CSV file. A missing file has no rows."""
    rows: list[Metrics] = []
    text = path.read_text(encoding='utf-8-sig') if path.is_file() else ''
    for row in csv.DictReader(text.splitlines()):
        rows.append({})
        for key, value in row.items():
            with suppress(TypeError, ValueError):
                rows[-1][key] = float(value)
    return rows


def _timm(folder: Path, paths: Sequence[Path]) -> TrainerRun | None:
    """Read a run of timm's train.py from its checkpoints and its `summary.csv`."""
    steps = {path: read_header(path).stated_step for path in paths if path.suffix == '.tar'}
    found = [
        NumberedCheckpoint(p, step)
        for p, step in steps.items()
        if step is not None and 'recovery' not in p.name
    ]
    if not found:
        return None
    by_step = {s.step: s for s in sorted(found, key=_is_a_copy, reverse=True)}
    saved = [by_step[step] for step in sorted(by_step)]
    rows = (row for row in _csv_rows(folder / 'summary.csv') if 'epoch' in row)
    scores = {
        int(r['epoch']) + 1: {k: v for k, v in r.items() if k.startswith('eval_')} for r in rows
    }
    newest = read_trained(saved[-1].path)
    settings = dict(getattr(newest.get('args'), 'state', None) or {})
    preference = Preference(f'eval_{settings.get("eval_metric", "top1")}')
    ema = "timm's EMA" if layouts.has_own_ema(newest) else ''
    return TrainerRun(saved, scores, 'epoch', preference, settings.get('epochs'), (), ema)


def _accelerate(folder: Path, paths: Sequence[Path]) -> TrainerRun | None:
    """Read the numbered folders of Accelerate's `save_state`, which hold no scores."""
    series = checkpoints.training_series(p for p in paths if any(p.glob('random_states_*.pkl')))
    if len(series) > 1:
        both = ' and '.join(series)
        raise InputError(f'{folder} has both {both} folders. Name them, or move one kind away.')
    for name, numbered in series.items():
        saved = [
            NumberedCheckpoint(path, int(re.findall(r'\d+', path.name)[-1])) for path in numbered
        ]
        return TrainerRun(saved, unit='epoch' if name.startswith('epoch') else 'iteration')
    return None


_LAYOUTS = (_hugging_face, _lightning, _timm, _accelerate)
