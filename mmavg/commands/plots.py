"""The pictures of `mmavg report` and `mmavg search`."""

from __future__ import annotations

from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mmavg.utils.files import atomic_write
from mmavg.workdir.metrics import Criterion
from mmavg.workdir.numbers import format_score

# Okabe and Ito's colour-blind-safe palette. Markers differ too, for print.
GREY, COLOURS = '#555555', ('#0072B2', '#D55E00', '#009E73', '#CC79A7', '#E69F00', '#56B4E9')
_MARKERS = 'osD^vPX'
_FEWEST_TO_ZOOM = 4  # Validations. Of fewer, no part of the curve is hidden.
_RING: dict[str, Any] = dict(color='black', fillstyle='none', markersize=14)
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
    """Yield a figure in mmavg's style, and save it at `path` afterwards."""
    with rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(8.5, height), dpi=110, layout='constrained')
        yield figure
        with atomic_write(path) as stream:
            figure.savefig(stream, format=path.suffix[1:])


class Mark(NamedTuple):
    """A named score at a step."""

    name: str
    step: int
    score: float


def plot_run(
    curves: Mapping[str, Mapping[int, float]],
    rates: Sequence[tuple[float, float]],
    final: Sequence[Mark],
    best: Mark | None,
    criterion: Criterion,
    unit: str,
    path: Path,
) -> None:
    """Plot a run's scores, its learning rate and its final evaluations.

    `curves` are scores by step, the raw one first.
    """
    heights = [3.2, *([0.9] if rates else []), *([0.2 + 0.27 * len(final)] if final else [])]
    with picture(path, height=1.3 + sum(heights)) as figure:
        parts: Any = (
            figure.subfigures(2, height_ratios=[sum(heights[:-1]) + 0.7, heights[-1] + 0.6])
            if final
            else [figure]
        )
        above, *below = parts
        heights = heights[: 2 if rates else 1]
        panels = above.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False)
        top, bottom = panels[0, 0], panels[-1, 0]
        _draw_curves(top, curves, best)
        _zoom_in(top, curves, best)
        top.set_ylabel(_axis_name(criterion))
        if rates:
            bottom.plot(*zip(*rates), color=GREY, linewidth=1.2)
            bottom.set(ylabel='Learning\nrate', ylim=(0, 1.1 * max(y for _, y in rates) or 1))
        bottom.set_xlabel(unit.title())
        bottom.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        above.align_ylabels()
        for part in below:
            axes = part.subplots()
            winner = next((m.name for m in final if best and m[1:] == best[1:]), None)
            _draw_rows(axes, {each.name: each.score for each in final}, winner, criterion.key)
            axes.set_xlabel(f'Final evaluations: {criterion.key} at {unit} {final[0].step}')


def _draw_curves(axes: Axes, curves: Mapping[str, Mapping[int, float]], best: Mark | None) -> None:
    """Draw the curves, with a ring around the best file's score."""
    styles = zip(cycle(COLOURS), cycle(_MARKERS))
    for index, curve in enumerate(curves.values()):
        colour, marker = next(styles) if index else (GREY, '.')
        line, every = '-' if index else '--', max(1, len(curve) // 30)
        axes.plot(
            list(curve), list(curve.values()), line, color=colour, marker=marker, markevery=every
        )
    if best is not None:
        axes.plot(best.step, best.score, 'o', **_RING)
    axes.margins(y=0.08)
    names = [*curves, *([best.name] if best else [])]
    # Given the names, it would drop those that start with an underscore.
    legend = axes.legend(axes.get_lines(), ['-'] * len(names), frameon=False, fontsize=10)
    for text, name in zip(legend.get_texts(), names):
        text.set_text(name)


def _zoom_in(axes: Axes, curves: Mapping[str, Mapping[int, float]], best: Mark | None) -> None:
    """Fit the score's axis to the second half of the run.

    The first scores are often near 0, and beside them a lead of a few points would not show.
    """
    steps = sorted({step for curve in curves.values() for step in curve})
    late_steps = set(steps[len(steps) // 2 :])
    scores = [y for curve in curves.values() for step, y in curve.items() if step in late_steps]
    if best is not None:
        scores.append(best.score)
    low, high = min(scores), max(scores)
    if len(steps) >= _FEWEST_TO_ZOOM and low < high:
        margin = 0.2 * (high - low)
        axes.set_ylim(low - margin, high + margin)


def _draw_rows(axes: Axes, scores: Mapping[str, float], winner: str | None, key: str) -> None:
    """Draw one row for each named score, with a ring around the winner's."""
    for row, (name, score) in enumerate(scores.items()):
        axes.plot(score, row, 'o', color=COLOURS[0])
        label = format_score(score, key)
        axes.annotate(label, (score, row), (11, -3), textcoords='offset points', size=9)
        if name == winner:
            axes.plot(score, row, 'o', **_RING)
    axes.set_yticks(range(len(scores)), list(scores), size=10)
    axes.set_ylim(len(scores) - 0.4, -0.6)
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.margins(x=0.2)


def _axis_name(criterion: Criterion) -> str:
    return f'{criterion.key}\n(lower is better)' if criterion.rule == 'less' else criterion.key


def plot_search(scores: Mapping[str, float], criterion: Criterion, path: Path) -> None:
    """Plot one row for each candidate of a search. `scores` are by name, the winner's first."""
    with picture(path, height=1 + 0.27 * len(scores)) as figure:
        axes = figure.subplots()
        _draw_rows(axes, scores, next(iter(scores), None), criterion.key)
        axes.set_xlabel(f'Validation {_axis_name(criterion)}')
