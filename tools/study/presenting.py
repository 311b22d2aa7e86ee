"""The study's tables and plot. A difference is taken within each seed."""

from __future__ import annotations

from pathlib import Path
from statistics import mean, stdev
from typing import Dict, Iterable, List

from mmavg.tables import format_table

from mmavg.offline.plots import COLOURS, GREY, picture
from study.runs import RUNS, Scores

Results = Dict[str, List[Scores]]
_SCHEDULES = {
    'constant': 'Held constant (`--hold-lr`)',
    'partial': 'Cosine down to 30%',
    'cooldown': 'Cool-down in the last sixth',
    'cyclic': 'Cyclic phase (`--swa 8`)',
}


def _spread(values: Iterable[float], sign: str = '') -> str:
    values = list(values)
    return f'{mean(values):{sign}.1f} ± {stdev(values):.1f}'


def _regimes(results: Results) -> Results:
    return {RUNS[name].regime: seeds for name, seeds in results.items() if RUNS[name].regime}


def _gains(results: Results) -> str:
    rows = []
    for regime, seeds in _regimes(results).items():
        best = max(seeds[0].fixed, key=lambda title: mean(s.fixed[title] for s in seeds))
        rows.append(
            (
                regime,
                _spread(s.raw for s in seeds),
                _spread(s.verdict for s in seeds),
                _spread((s.verdict - s.raw for s in seeds), '+'),
                ', '.join(f'{s.verdict - s.raw:+.1f}' for s in seeds),
                best,
                _spread((s.verdict - s.fixed[best] for s in seeds), '+'),
            )
        )
    header = ['Regime', 'Last raw', "Verdict's file", 'Gain', 'Gain by seed']
    return format_table([*header, 'Best fixed setting', 'Verdict against it'], rows)


def _fixed(results: Results) -> str:
    regimes = _regimes(results)
    titles = list(next(iter(regimes.values()))[0].fixed)
    rows = [
        [
            regime,
            *(
                f'{mean(s.fixed[t] - s.raw for s in seeds):+.1f}' if t in seeds[0].fixed else None
                for t in titles
            ),
        ]
        for regime, seeds in regimes.items()
    ]
    return format_table(['Regime', *titles], rows)


def _recipes(results: Results) -> str:
    rows = []
    for name, seeds in results.items():
        run = RUNS[name]
        if run.schedule in _SCHEDULES:
            pairs = list(zip(seeds, results[f'{run.detector.lower()}_stock']))
            rows.append(
                (
                    run.detector,
                    _SCHEDULES[run.schedule],
                    _spread((ours.verdict - stock.raw for ours, stock in pairs), '+'),
                    ', '.join(f'{ours.verdict - stock.raw:+.1f}' for ours, stock in pairs),
                    _spread((ours.verdict_val - stock.verdict_val for ours, stock in pairs), '+'),
                )
            )
    header = ['Detector', 'Schedule, with `--average`', 'Test, over the stock schedule', 'By seed']
    return format_table(
        [*header, 'Val, over the stock schedule with `--average`'], sorted(rows, reverse=True)
    )


def tables(results: Results) -> str:
    return (
        f'## `--average`\n\n{_gains(results)}\n\n'
        f'## Fixed settings, over the last raw model\n\n{_fixed(results)}\n\n'
        f'## Other schedules at equal compute\n\n{_recipes(results)}\n'
    )


def plot(results: Results, path: Path) -> None:
    regimes = _regimes(results)
    with picture(path, height=4) as figure:
        axes = figure.subplots()
        for y, seeds in enumerate(regimes.values()):
            for offset, label, colour, gains in (
                (-0.15, '--average', COLOURS[0], [s.verdict - s.raw for s in seeds]),
                (0.15, 'SWA', GREY, [s.fixed['SWA'] - s.raw for s in seeds]),
            ):
                axes.plot(
                    gains,
                    [y + offset] * len(gains),
                    'o',
                    color=colour,
                    fillstyle='none',
                    label=None if y else label,
                )
                axes.plot(mean(gains), y + offset, '|', color=colour, markersize=14, mew=2.5)
        axes.axvline(0, color='black', linewidth=0.8)
        axes.set_yticks(range(len(regimes)), list(regimes))
        axes.invert_yaxis()
        axes.set_xlabel('Test AP over the last raw model (circles: seeds; bar: mean)')
        figure.legend(loc='outside upper center', ncols=2, frameon=False)
