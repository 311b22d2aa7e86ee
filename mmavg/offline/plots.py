"""The pictures of `mmavg report` and `mmavg search`."""

from __future__ import annotations

import math
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterator, Mapping, NamedTuple, Sequence

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter

from mmavg.files import atomic_write
from mmavg.record.metrics import Criterion

if TYPE_CHECKING:
    from mmavg.offline.candidates import Candidate

# Okabe and Ito's colour-blind-safe palette. Markers differ too, for print.
GREY, COLOURS = '#555555', ('#0072B2', '#D55E00', '#009E73', '#CC79A7', '#E69F00', '#56B4E9')
_MARKERS = 'osD^vPX'
_RING: dict[str, Any] = dict(color='black', fillstyle='none', markersize=14)
_LEGEND: dict[str, Any] = dict(loc='outside lower center', ncols=2, frameon=False, fontsize=10)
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


class Mark(NamedTuple):
    name: str
    step: int
    score: float


def plot_run(
    curves: Mapping[str, Mapping[int, float]],
    rates: Sequence[tuple[float, float]],
    deploy: Mark | None,
    criterion: Criterion,
    unit: str,
    path: Path,
) -> None:
    """`curves` are scores by step, the plain one first."""
    names = [*curves, *([deploy.name] if deploy else [])]
    with picture(path, height=5.4 + 0.13 * len(names)) as figure:
        heights = (3, 1) if rates else (1,)
        panels = figure.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False)
        top, bottom = panels[0, 0], panels[-1, 0]
        styles = zip(cycle(COLOURS), cycle(_MARKERS))
        for index, curve in enumerate(curves.values()):
            colour, marker = next(styles) if index else (GREY, '.')
            every = max(1, len(curve) // 30)
            line = '-' if index else '--'
            points = (list(curve), list(curve.values()))
            top.plot(*points, line, color=colour, marker=marker, markevery=every)
        if deploy is not None:
            top.plot(deploy.step, deploy.score, 'o', **_RING)
        # Below the axes, where it hides no curve. It drops labels that start with an underscore.
        legend = figure.legend(top.get_lines(), ['-'] * len(names), **_LEGEND)
        for text, name in zip(legend.get_texts(), names):
            text.set_text(name)
        top.set_ylabel(_axis_name(criterion))
        _zoom_past_the_start(top, [*curves.values(), {math.inf: deploy.score} if deploy else {}])
        if rates:
            bottom.plot(*zip(*rates), color=GREY, linewidth=1.2)
            bottom.set(ylabel='Learning rate', ylim=(0, 1.1 * max(y for _, y in rates) or 1))
        bottom.set_xlabel(unit.title())
        bottom.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        figure.align_ylabels()


def _axis_name(criterion: Criterion) -> str:
    return criterion.key + '\n(lower is better)' * (criterion.rule == 'less')


def _zoom_past_the_start(axes: Axes, curves: Sequence[Mapping[Any, float]]) -> None:
    """The first scores are so far off that they would hide the differences."""
    end = max((step for curve in curves for step in curve if step < math.inf), default=0)
    late = [y for curve in curves for step, y in curve.items() if step > end / 4]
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
        'rebuilt': ('Power EMA from stored averages', COLOURS[4], 'P', '-'),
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
            axes.plot(winner.window, scored[winner], 'o', label='Winner', **_RING)
        axes.set_xscale('log', base=2)
        axes.xaxis.set_major_formatter('{x:g}')
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set_xlabel('Window in checkpoints (for a power EMA: the mean with the same spread)')
        axes.set_ylabel(f'Validation {_axis_name(criterion)}')
        figure.legend(**{**_LEGEND, 'ncols': 3})
