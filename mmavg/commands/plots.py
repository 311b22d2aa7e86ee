"""The pictures of `mmavg report` and `mmavg search`."""

from __future__ import annotations

from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterator, Mapping, NamedTuple, Sequence

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter

from mmavg.utils.files import atomic_write
from mmavg.utils.text import format_score
from mmavg.workdir.metrics import Criterion

if TYPE_CHECKING:
    from mmavg.commands.candidates import Candidate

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
    final: Sequence[Mark],
    best: Mark | None,
    criterion: Criterion,
    unit: str,
    path: Path,
) -> None:
    """`curves` are scores by step, the raw one first. `final` are the last passes."""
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
        top.set_ylabel(_axis_name(criterion))
        if rates:
            bottom.plot(*zip(*rates), color=GREY, linewidth=1.2)
            bottom.set(ylabel='Learning\nrate', ylim=(0, 1.1 * max(y for _, y in rates) or 1))
        bottom.set_xlabel(unit.title())
        bottom.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        above.align_ylabels()
        for part in below:
            _draw_final(part.subplots(), final, best, f'{criterion.key} at {unit}')


def _draw_curves(axes: Axes, curves: Mapping[str, Mapping[int, float]], best: Mark | None) -> None:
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


def _draw_final(axes: Axes, passes: Sequence[Mark], best: Mark | None, title: str) -> None:
    """On a scale of their own, since they differ by less than the curves can show."""
    for row, each in enumerate(passes):
        axes.plot(each.score, row, 'o', color=COLOURS[0])
        axes.annotate(
            format_score(each.score),
            (each.score, row),
            (11, -3),
            textcoords='offset points',
            size=9,
        )
    winners = [row for row, each in enumerate(passes) if best and each[1:] == best[1:]]
    for row in winners[:1]:
        axes.plot(passes[row].score, row, 'o', **_RING)
    axes.set_yticks(range(len(passes)), [each.name for each in passes], size=10)
    axes.set(xlabel=f'Final evaluations: {title} {passes[0].step}', ylim=(len(passes) - 0.4, -0.6))
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.margins(x=0.2)


def _axis_name(criterion: Criterion) -> str:
    return f'{criterion.key}\n(lower is better)' if criterion.rule == 'less' else criterion.key


def plot_search(
    scores: Mapping[Candidate, float | None], winner: Candidate, criterion: Criterion, path: Path
) -> None:
    kinds = {
        'single': ('Single checkpoints', GREY, '.', ''),
        'stock': ("MMEngine's EMA", COLOURS[3], '^', ''),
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
