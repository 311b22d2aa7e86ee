"""A run of another trainer than MMEngine, from what that trainer wrote.

A layout is one function in `_LAYOUTS`. It gets a folder's checkpoints, and returns None if they are
another trainer's.
"""

from __future__ import annotations

import csv
import math
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

from mmavg.checkpoint import layouts
from mmavg.checkpoint.format import FOLDER_META
from mmavg.checkpoint.headers import read_header, read_json
from mmavg.checkpoint.reading import DamagedFileError, read_checkpoint, read_trained
from mmavg.utils.errors import InputError
from mmavg.utils.files import check_size
from mmavg.utils.fingerprints import fingerprint
from mmavg.workdir import checkpoints
from mmavg.workdir.metrics import AUTO, Metrics, Preference, is_of_validation, scalars

# What the Trainer adds to an evaluation's scores, and all that is no evaluation's.
_NO_TRAINER_SCORE = re.compile(r'.*_(runtime|per_second|time|mem_\w+_delta)|(?!eval_).*')
_LONGEST_LINE = 1 << 20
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
    best_step: int | None = None  # Of the checkpoint that the trainer names as its best.
    flaw: str = ''  # Why its scores cannot be read, if they cannot.


def trainer_run(folder: Path) -> TrainerRun | None:
    """Return the newest run in a folder. None if no layout fits, as for MMEngine's."""
    if (folder / 'last_checkpoint').exists() or any(folder.glob('*/vis_data')):
        return None
    found = checkpoints.weight_files(folder, checkpoints.versions_of_the_run(folder))
    headers = {path: read_header(path) for path in found}
    paths = [path for path, each in headers.items() if not (each.damage or each.is_result)]
    for layout in _LAYOUTS:
        if run := layout(folder, paths):
            return run
    return None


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


def _read_state(folder: Path) -> dict[str, Any] | None:
    """Read a folder's `trainer_state.json`. None if it has none, or a kill has cut that short."""
    path = folder / 'trainer_state.json'
    if not path.is_file():
        return None
    try:
        state = read_json(path)
    except DamagedFileError:
        return None
    if not isinstance(state, dict) or not isinstance(state.get('global_step'), (int, float)):
        return None
    history = state.get('log_history') or []
    return {**state, 'log_history': [row for row in history if isinstance(row, dict)]}


def _marks_of(state: Mapping[str, Any]) -> list[int]:
    """Hash each logged row by its finite numbers, however a program has written them since."""
    rows = (scalars(row).items() for row in state['log_history'])
    return [hash(frozenset((k, f'{v:.6g}') for k, v in row if math.isfinite(v))) for row in rows]


def _hugging_face(folder: Path, paths: Sequence[Path]) -> TrainerRun | None:
    """Read a run of the Hugging Face Trainer from its `trainer_state.json` files."""
    marks: dict[NumberedCheckpoint, list[int]] = {}  # Not whole states, each of which is long.
    for path in paths:
        if not (path / FOLDER_META).exists() and (state := _read_state(path)):
            marks[NumberedCheckpoint(path, int(state['global_step']))] = _marks_of(state)
    if not marks:
        return None

    def leads_to(earlier: NumberedCheckpoint, later: NumberedCheckpoint) -> bool:
        return marks[earlier] == marks[later][: len(marks[earlier])]

    saved, others = _newest_run(list(marks), leads_to)
    state = _read_state(saved[-1].path) or {}
    last = _read_state(folder)  # `save_state` tells of the steps after that checkpoint.
    if last is not None and _marks_of(last)[: len(marks[saved[-1]])] == marks[saved[-1]]:
        state = last
    scores: dict[int, Metrics] = {}
    for row in state.get('log_history', []):
        if 'train_runtime' in row:  # Later evaluations may be of other weights or data.
            break
        numbers = scalars(row)
        if (own := scores_in(numbers)) and (step := int(numbers.get('step', 0))):
            scores[step] = {**own, **scores.get(step, {})}
    settings = _attributes(saved[-1].path / 'training_args.bin')
    key = settings.get('metric_for_best_model') or _key_of_best(state, scores) or 'loss'
    rule = {True: 'greater', False: 'less', None: None}.get(settings.get('greater_is_better'))
    best = re.search(r'(\d+)\W*$', str(state.get('best_model_checkpoint')))
    return TrainerRun(
        saved,
        scores,
        preference=Preference(eval_key(key), rule),
        total=int(state.get('max_steps') or 0) or None,
        others=others,
        best_step=int(best[1]) if best else None,
        flaw=_unreadable_state(folder, saved[-1]),
    )


def _unreadable_state(folder: Path, newest: NumberedCheckpoint) -> str:
    """Tell of a later checkpoint whose state no kill has cut short, but which cannot be read."""
    for state in sorted(folder.glob('checkpoint-*/trainer_state.json')):
        name = checkpoints.split_name(state.parent)
        if name is None or name.step <= newest.step or _read_state(state.parent):
            continue
        content = state.read_bytes()
        if content.count(b'{') == content.count(b'}') > 0:
            return f'{state} is no longer the JSON that the Trainer wrote. Restore it.'
    return ''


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
    best: str  # The name of the best file.


@lru_cache(maxsize=1 << 12)
def _monitors(path: Path, content: str | None) -> list[_Monitor]:
    """Read what each `ModelCheckpoint` with a monitor stored in a Lightning checkpoint."""
    found = []
    for name, state in (read_trained(path).get('callbacks') or {}).items():
        if isinstance(state, dict) and state.get('monitor') and 'best_k_models' in state:
            kept = {re.split(r'[\\/]', k)[-1]: float(v) for k, v in state['best_k_models'].items()}
            rule = next((rule for mode, rule in _MODES.items() if mode in str(name)), None)
            best = re.split(r'[\\/]', str(state.get('best_model_path')))[-1]
            found.append(_Monitor(state['monitor'], rule, kept, best))
    return [each for each in found if each.key not in ('step', 'epoch', 'global_step')]


def _lightning(folder: Path, paths: Sequence[Path]) -> TrainerRun | None:
    """Read a Lightning run from its checkpoints and its `metrics.csv`."""
    steps = {path: read_header(path).stated_step for path in paths if path.suffix == '.ckpt'}
    found = [NumberedCheckpoint(path, step) for path, step in steps.items() if step is not None]
    if not found:
        return None
    monitors = {each: _monitors(each.path.absolute(), fingerprint(each.path)) for each in found}

    def leads_to(earlier: NumberedCheckpoint, later: NumberedCheckpoint) -> bool:
        first, second = (read_header(each.path).run_id for each in (earlier, later))
        if first is not None and second is not None:
            return first == second
        # A file that a monitor kept stays in its list until it is deleted.
        name, lists = earlier.path.name, {each.key: each.kept for each in monitors[later]}
        return all(name in lists.get(m.key, [name]) for m in monitors[earlier] if name in m.kept)

    saved, others = _newest_run(found, leads_to)
    saved, rewritten = _one_for_each_step(saved)
    scores: dict[int, Metrics] = {}
    flaw = ''
    try:
        scores = _lightning_curve(folder, [(each, m) for each in saved for m in monitors[each]])
    except InputError as error:  # The checkpoints can be averaged without their scores.
        flaw = str(error)
    monitor = next(iter(monitors[saved[-1]]), None)
    best = [each.step for each in saved if monitor and each.path.name == monitor.best]
    return TrainerRun(
        saved,
        scores,
        preference=Preference(monitor.key, monitor.rule) if monitor else AUTO,
        others=others + rewritten,
        own_ema=layouts.own_ema_name(read_trained(saved[-1].path)),
        best_step=best[0] if best else None,
        flaw=flaw,
    )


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
        try:
            for row in _csv_rows(path, 'step', partial(_is_lightning_score, keys)):
                step = int(row.pop('step')) + 1  # A logger counts from 0.
                curve.setdefault(step, {}).update(row)
        except InputError:
            if path in beside or versions == [path]:
                raise
        agrees = [_has(curve.get(step, {}), each) for step, each in own.items()]
        # A log that lies elsewhere must bear a checkpoint out, or be the only one in its folder.
        if path in beside or any(agrees) or (versions == [path] and folder in path.parents):
            scores.update(curve)
    for step, each in own.items():
        scores[step] = scores[step] if _has(scores.get(step, {}), each) else each
    return scores


def _is_lightning_score(monitored: set[str], key: str) -> bool:
    return (key in monitored or is_of_validation(key)) and '_step' not in key


def _has(row: Metrics, scores: Metrics) -> bool:
    return all(abs(row.get(k, float('inf')) - v) <= 1e-6 * abs(v) for k, v in scores.items())


def _csv_rows(path: Path, counter: str, is_score: Callable[[str], bool]) -> Iterator[Metrics]:
    """Yield the scores and the `counter` of each row that has scores, reading one row at a time."""
    if not path.is_file():
        return
    check_size(path, checkpoints.MAX_LOG_BYTES, 'Remove its older training rows.')
    remedy = 'Save it as its trainer did: in UTF-8, with commas between the values.'
    with open(path, encoding='utf-8-sig', errors='replace', newline='') as stream:
        rows = csv.reader(iter(partial(stream.readline, _LONGEST_LINE), ''))
        try:
            names = [name.strip() for name in next(filter(None, rows), [counter])]
            if counter not in names:
                beginning = ','.join(names)[:60]
                raise InputError(f'{path} has no column {counter} in {beginning!r}. {remedy}')
            columns = [index for index, name in enumerate(names) if is_score(name)]
            for cells in rows:
                if cells and [cell.strip() for cell in cells] == names:  # A resume repeats them.
                    continue
                if any(cell.strip() for cell in cells[len(names) :]):
                    raise ValueError('it has more values than there are columns')
                if len(cells) < len(names):  # A kill has cut it short.
                    continue
                scores = {names[i]: float(cells[i]) for i in columns if cells[i].strip()}
                if scores:
                    yield {**scores, counter: int(float(cells[names.index(counter)]))}
        except InputError:
            raise
        except (csv.Error, ValueError) as error:
            raise InputError(
                f'Cannot read line {rows.line_num} of {path} ({error}). {remedy}'
            ) from None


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
    scores: dict[int, Metrics] = {}
    flaw = ''
    try:
        for row in _csv_rows(folder / 'summary.csv', 'epoch', lambda key: key.startswith('eval_')):
            scores[int(row.pop('epoch')) + 1] = row
    except InputError as error:
        flaw = str(error)
    newest = read_trained(saved[-1].path)
    settings = dict(getattr(newest.get('args'), 'state', None) or {})
    preference = Preference(f'eval_{settings.get("eval_metric", "top1")}')
    return TrainerRun(
        saved,
        scores,
        'epoch',
        preference,
        total=settings.get('epochs'),
        own_ema=layouts.own_ema_name(newest),
        best_step=next((each.step for each in found if 'model_best' in each.path.name), None),
        flaw=flaw,
    )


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
