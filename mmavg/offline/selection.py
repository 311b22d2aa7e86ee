"""Choosing which saved checkpoints to average."""

from __future__ import annotations

import math
from functools import reduce
from pathlib import Path
from typing import Sequence

from mmavg.averaging.memory import WeightMemory
from mmavg.checkpoint.work_dir import split_name, training_series
from mmavg.errors import InputError, check_int
from mmavg.offline.logs import read_log


def checkpoints_in(folder: Path) -> list[Path]:
    """A work dir's training checkpoints, oldest first."""
    if not folder.is_dir():
        raise InputError(f'The folder {folder} does not exist. Check the path.')
    series = training_series(folder)
    if not series:
        raise InputError(f'{folder} has no checkpoints such as epoch_1.pth. Check the path.')
    if len(series) > 1:
        names = ' and '.join(f'{stem}N' for stem in series)
        raise InputError(f'{folder} has both {names} files. Name the files, or move one kind away.')
    return list(next(iter(series.values())).values())


def in_training_order(paths: Sequence[Path]) -> list[Path]:
    """Files of one numbered series by number, since a shell puts epoch_10 before epoch_9."""
    seen = set()
    for path in paths:
        if not path.is_file():
            raise InputError(f'{path} is no file. Give checkpoints, or one folder.')
        if path.resolve() in seen:
            raise InputError(f'{path} is given twice. Use --weights to give it more weight.')
        seen.add(path.resolve())
    stems = {(split_name(path) or [None])[0] for path in paths}
    return sorted(paths, key=step_of) if len(stems) == 1 and None not in stems else list(paths)


def step_of(path: Path) -> int:
    parts = split_name(path)
    if parts is None:
        raise InputError(f'{path} has no number in its name. Name the files to average instead.')
    return parts[1]


def last(paths: Sequence[Path], k: int) -> list[Path]:
    if check_int('--last', k, 1) > len(paths):
        raise InputError(
            f'--last {k} needs {k} checkpoints, but there are {len(paths)}: {span(paths)}.'
        )
    return list(paths[-k:])


def in_range(paths: Sequence[Path], first: int, final: int) -> list[Path]:
    if first > final:
        raise InputError(f'--range {first} {final} is empty. Give the lower end first.')
    steps = {step_of(path): path for path in paths}
    # A run saves at multiples of an interval, and once more at its end.
    interval = reduce(math.gcd, sorted(steps)[:-1], 0) or 1
    inner = range(first - first % interval + interval, final, interval)
    for step in (first, final, *inner[: len(steps) + 1]):
        if step not in steps:
            stem = (split_name(paths[0]) or [''])[0]
            missing = paths[0].with_name(f'{stem}{step}{paths[0].suffix}')
            raise InputError(
                f'--range {first} {final} needs {missing}, which is missing. Choose another '
                'range, or name the files.'
            )
    return [path for step, path in steps.items() if first <= step <= final]


def best(paths: Sequence[Path], k: int, metric: str, rule: str | None) -> list[Path]:
    log = read_log(paths[0].parent)
    criterion = log.criterion(metric, rule)
    scores = log.curve(criterion)
    memory = WeightMemory(check_int('--best', k, 1), eviction='worst')
    for index, path in enumerate(paths):
        if step_of(path) in scores:
            memory.update(index, {}, error=-criterion.merit(scores[step_of(path)]))
    if len(memory) < k:
        raise InputError(
            f'--best {k} needs {k} checkpoints with a logged {criterion.key}, but '
            f'{paths[0].parent} has {len(memory)}. Lower it, or use `mmavg search`.'
        )
    return [paths[index] for index in memory.get_attr('step')]


def span(paths: Sequence[Path]) -> str:
    names = [path.name for path in paths]
    return ', '.join(names if len(names) < 5 else [*names[:2], '...', names[-1]])
