"""The pictures of `mmavg report` and `mmavg search`."""

from __future__ import annotations

from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any, Iterator, Mapping

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter

from mmavg.files import atomic_write
from mmavg.offline.candidates import Candidate
from mmavg.offline.logs import RunLog
from mmavg.scoring.metrics import Criterion

# Okabe and Ito's colour-blind-safe palette. Markers differ too, for print.
GREY, COLOURS = '#555555', ('#0072B2', '#D55E00', '#009E73', '#CC79A7', '#E69F00', '#56B4E9')
_MARKERS = 'osD^vPX'
_STYLE = {
    'font.size': 11,
    'axes.grid': True,
    'grid.alpha': 0.25,
    'axes.spines.top': False,
    'axes.spines.right': False,
    'lines.markersize': 4.5,
    'text.parse_math': False,  # Metric keys may hold a $.
}


@contextmanager
def picture(path: Path, height: float = 5) -> Iterator[Figure]:
    with rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(8.5, height), dpi=110, layout='constrained')
        yield figure
        with atomic_write(path) as stream:
            figure.savefig(stream, format=path.suffix[1:])


def plot_run(
    curves: Mapping[str, Mapping[int, float]], log: RunLog, criterion: Criterion, path: Path
) -> None:
    """`curves` are scores by step, the plain one first."""
    with picture(path, height=5.6) as figure:
        top, bottom = figure.subplots(2, sharex=True, height_ratios=(3, 1))
        styles = zip(cycle(COLOURS), cycle(_MARKERS))
        for index, curve in enumerate(curves.values()):
            colour, marker = next(styles) if index else (GREY, '.')
            every = max(1, len(curve) // 30)
            line = '-' if index else '--'
            points = (list(curve), list(curve.values()))
            top.plot(*points, line, color=colour, marker=marker, markevery=every)
        # Set afterwards, since a legend drops labels that start with an underscore.
        for text, name in zip(top.legend(['-'] * len(curves)).get_texts(), curves):
            text.set_text(name)
        top.set_ylabel(criterion.key)
        _zoom_past_the_start(top, curves, max(log.validations))
        bottom.plot(*zip(*log.learning_rates), color=GREY, linewidth=1.2)
        bottom.set(xlabel=log.unit.title(), ylabel='Learning rate', ylim=(0, None))
        bottom.xaxis.set_major_locator(MaxNLocator(integer=True))


def _zoom_past_the_start(axes: Any, curves: Mapping[str, Mapping[int, float]], end: int) -> None:
    """The first scores are so far off that they would hide the differences."""
    late = [y for curve in curves.values() for step, y in curve.items() if step > end / 4]
    if len(late) > 4 and (margin := (max(late) - min(late)) / 8):
        axes.set_ylim(min(late) - margin, max(late) + margin)


def plot_search(
    scores: Mapping[Candidate, float | None], winner: Candidate, criterion: Criterion, path: Path
) -> None:
    kinds = {
        'single': ('Single checkpoints', GREY, '.', ''),
        'stock': ('Stock EMA', COLOURS[3], '^', ''),
        'last': ('Mean of the last k', COLOURS[0], 'o', '-'),
        'power': ('Power EMA', COLOURS[1], 's', '-'),
        'soup': ('Greedy soup trials', COLOURS[2], 'D', ''),
    }
    scored = {each: score for each, score in scores.items() if score is not None}
    with picture(path) as figure:
        axes = figure.subplots()
        for kind, (label, colour, marker, line) in kinds.items():
            points = sorted((each.window, y) for each, y in scored.items() if each.kind == kind)
            if points:
                axes.plot(*zip(*points), marker + line, color=colour, label=label)
        if winner in scored:
            ring: Any = dict(color='black', fillstyle='none', markersize=14, label='Winner')
            axes.plot(winner.window, scored[winner], 'o', **ring)
        axes.set_xscale('log', base=2)
        axes.xaxis.set_major_formatter('{x:g}')
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set_xlabel('Window in checkpoints (for a power EMA: the mean with the same spread)')
        axes.set_ylabel(f'{criterion.key} on the validation set')
        axes.legend()
