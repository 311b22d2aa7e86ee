"""A run's raw and averaged scores, as a table and a plot."""

from __future__ import annotations

import math
from pathlib import Path

from mmavg.averaging.methods import format_method
from mmavg.checkpoint.layouts import STOCK_EMA_KEY
from mmavg.checkpoint.work_dir import (
    averaged_files,
    best_name,
    first_readable,
    numbered_series,
    peek_info,
    training_series,
)
from mmavg.errors import InputError
from mmavg.offline.logs import read_log
from mmavg.offline.plots import plot_run
from mmavg.scoring.metrics import Criterion
from mmavg.scoring.standings import Standing, format_standings, format_table

PLOT_NAME = 'swa_report.png'
_HISTORY_ROWS = 24


def report(folder: Path, plot: Path, metric: str = 'auto', rule: str | None = None) -> str:
    """Write the plot and return the tables."""
    if not folder.is_dir():
        raise InputError(f'The folder {folder} does not exist. Check the path.')
    log = read_log(folder)
    criterion = log.criterion(metric, rule)
    curves = {'': log.curve(criterion)}
    standings = {'': _plain_standing(folder, curves[''], criterion, log.unit)}
    for prefix in log.prefixes:
        curve = log.curve(criterion, prefix)
        if (standing := _averaged_standing(folder, prefix, curve, criterion)) is not None:
            standings[prefix] = standing
        if curve:
            curves[prefix] = curve
    plot_run({standings[prefix].name: c for prefix, c in curves.items()}, log, criterion, plot)

    steps = sorted(log.validations)
    shown = steps[:: -((len(steps) - 1) // _HISTORY_ROWS + 1)][::-1]
    history = format_table(
        [log.unit.title(), *(prefix or 'plain' for prefix in curves)],
        [[step, *(curve.get(step) for curve in curves.values())] for step in shown],
    )
    closing = format_standings(list(standings.values()), criterion, log.unit)
    return f'{criterion.key} at {len(shown)} of {len(steps)} validations\n{history}\n\n{closing}'


def _best_step(curve: dict[int, float], criterion: Criterion) -> int | None:
    return max(curve, key=lambda step: criterion.merit(curve[step]), default=None)


def _plain_standing(
    folder: Path, curve: dict[int, float], criterion: Criterion, unit: str
) -> Standing:
    weights = "stock EMAHook's average" if _ran_stock_ema(folder) else 'raw weights'
    step = _best_step(curve, criterion)
    if step is None:
        return Standing(f'plain ({weights})', None, None, None)
    ending = 'epoch_' if unit == 'epoch' else 'iter_'
    series = (files for stem, files in numbered_series(folder).items() if stem.endswith(ending))
    path = next((str(files[step]) for files in series if step in files), None)
    return Standing(f'plain ({weights})', curve[step], step, path)


def _ran_stock_ema(folder: Path) -> bool:
    paths = (path for files in training_series(folder).values() for path in files.values())
    return STOCK_EMA_KEY in first_readable(paths)


def _averaged_standing(
    folder: Path, prefix: str, curve: dict[int, float], criterion: Criterion
) -> Standing | None:
    """A file is named only with the score that it carries itself."""
    step = _best_step(curve, criterion)
    paths = [folder / best_name(prefix)]
    paths += [path for number, path in averaged_files(folder, prefix).items() if number == step]
    standings = []
    for path in paths:
        info = peek_info(path)
        score = criterion.score(info['metrics']) if info else None
        if info is None or score is None:
            continue
        # A hook's file that the log does not bear out is what an earlier run left in this folder.
        if 'sources' in info or math.isclose(
            score, curve.get(info['step'], math.nan), rel_tol=1e-6
        ):
            name = f'{prefix} {format_method(info["method"])}'
            standings.append(Standing(name, score, info['step'], str(path)))
    if step is not None and not standings:
        return Standing(prefix, curve[step], step, None)
    return max(standings, key=lambda row: criterion.merit(row.score), default=None)
