"""Choosing which saved checkpoints to average."""

from __future__ import annotations

import math
from functools import reduce
from pathlib import Path
from typing import Sequence

from mmavg.checkpoint.headers import read_header
from mmavg.commands.targets import NO_SCORES
from mmavg.utils.errors import InputError, check_int
from mmavg.utils.text import notices
from mmavg.workdir import checkpoints
from mmavg.workdir.checkpoints import split_name
from mmavg.workdir.importer import load_record, of_newest_run
from mmavg.workdir.metrics import Preference
from mmavg.workdir.ranking import rank_files
from mmavg.workdir.rows import RAW_TAGS
from mmavg.workdir.trainers import trainer_run


def checkpoints_in(folder: Path) -> list[Path]:
    """Return the training checkpoints of a work dir's newest run, oldest first."""
    if run := trainer_run(folder):
        if run.others:
            notices.warning(f'Left out {span(run.others)}: from another run in that folder.')
        return [each.path for each in run.saved]
    series = checkpoints.training_series(checkpoints.weight_files(folder))
    if not any(read_header(paths[-1]).has_position for paths in series.values()):
        elsewhere = {(folder / file.path).parent for file in load_record(folder).files}
        series = checkpoints.training_series(checkpoints.weight_files(folder, elsewhere))
    if not series and any(folder.glob('*/rank0.pth')):
        raise InputError(
            f"The checkpoints in {folder} are FSDP's shards. Train with state_dict_cfg='full' in "
            "the strategy, or use the hooks' averaged files, which are whole."
        )
    if not series:
        raise InputError(f'{folder} has no checkpoints such as epoch_1.pth. Check the path.')
    names = checkpoints.main_series(folder, series)
    if len(names) > 1:
        both = ' and '.join(names)
        raise InputError(f'{folder} has both {both} files. Name the files, or move one kind away.')
    paths = series[names[0]]
    newest = of_newest_run(paths, folder)
    if others := sorted(set(paths) - set(newest), key=known_step_of):
        notices.warning(f'Left out {span(others)}: from an earlier run, or outdated by a resume.')
    return newest


def in_training_order(paths: Sequence[Path], must_tell: bool, allow_mismatch: bool) -> list[Path]:
    """Sort files by their steps if they tell them. A shell puts epoch_10 before epoch_9."""
    seen = set()
    for path in paths:
        if not checkpoints.is_checkpoint(path):
            raise InputError(f'{path} is no file. Give checkpoints, or one folder.')
        if path.resolve() in seen:
            raise InputError(f'{path} is given twice. Use --weights to give it more weight.')
        seen.add(path.resolve())
    series = {name and name.series for name in map(split_name, paths)}
    steps = {read_header(path).stated_step for path in paths} - {None}
    if len(steps) < len(paths) and (len(series) > 1 or None in series):
        if must_tell and len(paths) > 1:
            raise InputError(
                f'Nothing in {span(paths)} tells which is the newest. Name just those to average.'
            )
        return list(paths)
    ordered = sorted(paths, key=known_step_of)
    is_one_series = len({p.parent for p in paths}) == 1 and not read_header(paths[0]).is_result
    newest = _of_newest_run(ordered, paths[0].parent) if is_one_series else ordered
    if others := sorted(set(ordered) - set(newest), key=known_step_of):
        mix = f'The files mix two runs: {span(others)} did not lead to the newest one.'
        if not allow_mismatch:
            raise InputError(f'{mix} Leave them out, or pass --allow-mismatch.')
        notices.warning(mix)
    return ordered


def _of_newest_run(paths: Sequence[Path], folder: Path) -> list[Path]:
    """Select those of a folder's checkpoints that one run has written, whatever its trainer."""
    if (run := trainer_run(folder)) is None:
        return of_newest_run(paths, folder)
    others = {path.resolve() for path in run.others}
    return [path for path in paths if path.resolve() not in others] or list(paths)


def known_step_of(path: Path) -> int:
    """Return a checkpoint's step, and refuse one that does not tell it."""
    if (step := checkpoints.step_of(path)) is None:
        raise InputError(f'{path} has no number in its name. Name the files to average instead.')
    return step


def last(paths: Sequence[Path], k: int) -> list[Path]:
    """Select the newest `k` checkpoints."""
    if check_int('--last', k, 1) > len(paths):
        raise InputError(
            f'--last {k} needs {k} checkpoints, but there are {len(paths)}: {span(paths)}.'
        )
    return list(paths[-k:])


def in_range(paths: Sequence[Path], first: int, final: int) -> list[Path]:
    """Select the checkpoints from `first` to `final`, and refuse a gap."""
    if first > final:
        raise InputError(f'--range {first} {final} is empty. Give the lower end first.')
    names = {path: split_name(path) for path in paths}
    steps = {name.step: path for path, name in names.items() if name}
    steps = steps if len(steps) == len(paths) else {known_step_of(path): path for path in paths}
    # A run saves at multiples of an interval, and once more at its end.
    interval = reduce(math.gcd, sorted(steps)[:-1], 0) or 1
    inner = range(first - first % interval + interval, final, interval)
    for step in (first, final, *inner[: len(steps) + 1]):
        if step not in steps:
            before, _, after = split_name(paths[0]) or ('', 0, '')
            missing = paths[0].with_name(f'{before}{step}{after}')
            raise InputError(
                f'--range {first} {final} needs {missing}, which is missing. Choose another '
                'range, or name the files.'
            )
    return [path for step, path in steps.items() if first <= step <= final]


def by_score(paths: Sequence[Path], folder: Path, asked: Preference) -> list[Path]:
    """Return those of `paths` that the run scored, the best first."""
    record = load_record(checkpoints.record_folder(folder))
    result = rank_files(record, asked)
    if (criterion := result.criterion) is None:
        raise InputError(f'{folder} {NO_SCORES}')
    given = {path.resolve(): path for path in paths}
    files = [Path(record.locate(file)) for file in result.files if file.tag in RAW_TAGS]
    if run := trainer_run(folder):  # Its checkpoints are in no record of a run with mmavg.
        logged = {**run.scores, **{v.step: v.metrics for v in result.history if v.tag in RAW_TAGS}}
        scored = [each for each in run.saved if criterion.score(logged.get(each.step)) is not None]
        scored.sort(key=lambda each: criterion.signed_score(logged[each.step]), reverse=True)
        files = [each.path for each in scored] or files
    return [given[path.resolve()] for path in files if path.resolve() in given]


def best(paths: Sequence[Path], k: int, folder: Path, asked: Preference) -> list[Path]:
    """Select the `k` checkpoints with the best logged scores, oldest first."""
    ranked = by_score(paths, folder, asked)
    if len(ranked) < check_int('--best', k, 1):
        raise InputError(
            f'--best {k} needs {k} checkpoints with a score, but {folder} has {len(ranked)}. '
            'Lower it, or use `mmavg search`.'
        )
    return sorted(ranked[:k], key=paths.index)


def span(paths: Sequence[Path]) -> str:
    """Name some files in brief."""
    names = [path.name for path in paths]
    return ', '.join(names if len(names) < 5 else [*names[:2], '...', names[-1]])
