"""The study's tables and plot. A difference is taken within each seed."""

from __future__ import annotations

import re
from itertools import product
from pathlib import Path
from statistics import mean, stdev
from typing import Iterable

from mmavg.commands.plots import COLOURS, GREY, picture
from mmavg.utils.text import format_table
from study.replaying import advice_calls, gains_on_test, shortened_search
from study.results import (
    DATA,
    DETECTORS,
    FRACTIONS,
    HOOKS,
    QUARTER,
    SCHEDULES,
    SNOO,
    TUNING_SEED,
    Result,
    Results,
    Run,
    load_hook_tests,
    tuned_rate,
)

SETTINGS = list(product(DATA, DETECTORS))
VAL, TEST = 0, 1
_NAMES = {'bccd': 'BCCD', 'cards': 'Cards'}


def _title(data: str, detector: str) -> str:
    return f'{_NAMES[data]}, {detector}'


def _seeds(results: Results, *arm: str, rate: float | None = None) -> dict[Run, Result]:
    """The fresh seeds of a data set, a detector and a schedule, by default at its tuned rate."""
    wanted = (*arm, rate or tuned_rate(results, *arm))
    runs = (run for run in sorted(results) if run[:4] == wanted and run.seed != TUNING_SEED)
    return {run: results[run] for run in runs}


def _test(
    results: Results, arm: tuple[str, ...], file: str, rate: float | None = None
) -> list[float]:
    return [each.files[file][TEST] for each in _seeds(results, *arm, rate=rate).values()]


def _minus(ours: Iterable[float], theirs: Iterable[float]) -> list[float]:
    return [a - b for a, b in zip(ours, theirs)]


def _spread(values: list[float], sign: str = '+') -> str:
    return f'{mean(values):{sign}.1f} ± {stdev(values):.1f}'


def _with_means(header: list[str], columns: list[list[list[float]]], first_sign: str = '+') -> str:
    """A row for each setting, from the seeds' values. A column may lack a setting."""
    signs = [first_sign, *'+' * len(columns)]
    rows = [
        [_title(*setting), *(_spread(c[n], s) if c[n] else None for c, s in zip(columns, signs))]
        for n, setting in enumerate(SETTINGS)
    ]
    means = (f'{mean(map(mean, filter(None, c))):{s}.2f}' for c, s in zip(columns, signs))
    return format_table(header, [*rows, ['Mean', *means]])


def schedules(results: Results) -> str:
    control = [_test(results, (*each, 'decay'), 'last raw') for each in SETTINGS]
    arms = {
        'Decay, averaged': ('decay', 'verdict'),
        'Held, raw': ('held', 'last raw'),
        'Held, averaged': ('held', 'verdict'),
        'Cooled, averaged': ('cooled', 'verdict'),
    }
    gains = [
        [_minus(_test(results, (*s, schedule), file), base) for s, base in zip(SETTINGS, control)]
        for schedule, file in arms.values()
    ]
    return _with_means(['Test AP', 'Tuned decay, raw', *arms], [control, *gains], '')


def fractions(results: Results) -> str:
    def gains(setting: tuple[str, str], fraction: float) -> list[float]:
        rate = fraction * tuned_rate(results, *setting, 'decay')
        control = _test(results, (*setting, 'decay'), 'last raw')
        return _minus(_test(results, (*setting, 'held'), 'verdict', rate), control)

    header = ['Gain over the tuned decay', *(f'{each:.0%} of its peak' for each in FRACTIONS)]
    return _with_means(header, [[gains(s, each) for s in SETTINGS] for each in FRACTIONS])


def _mean_curve(results: Results, arm: tuple[str, ...], kind: str) -> dict[float, float]:
    curves = [dict(map(tuple, getattr(each, kind))) for each in _seeds(results, *arm).values()]  # type: ignore[arg-type]
    return {epoch: mean(curve[epoch] for curve in curves) for epoch in curves[0]}


def rates(results: Results) -> str:
    rows = []
    for setting in SETTINGS:
        tuned = [tuned_rate(results, *setting, each) for each in SCHEDULES]
        last, goal = max(_mean_curve(results, (*setting, 'decay'), 'raw').items())
        held = _mean_curve(results, (*setting, 'held'), 'averaged')
        reached = next((f'{e:g} of {last:g}' for e in held if held[e] >= goal), 'Never')
        worst = min(
            mean(_minus(*(_test(results, (*setting, each), f) for f in ('verdict', 'last raw'))))
            for each in SCHEDULES
        )
        rows.append([_title(*setting), *(f'{rate:g}' for rate in tuned), reached, f'{worst:+.1f}'])
    header = ['Tuned peak rate', 'Decay', 'Held', 'Cooled', 'Epochs to match the decay']
    return format_table([*header, 'Averaged against its own raw, worst'], rows)


def candidates(results: Results) -> str:
    """What the verdict's file would gain if it could be the candidate, where that wins on val."""

    def gains(setting: tuple[str, str], name: str) -> list[float]:
        by_seed = zip(*(_seeds(results, *setting, each).values() for each in SCHEDULES))
        return [
            mean(
                max(run.files['verdict'], run.files[name], key=lambda pair: pair[VAL])[TEST]
                - run.files['verdict'][TEST]
                for run in runs
            )
            for runs in by_seed
            if name in runs[0].files
        ]

    def over_held(schedule: str) -> list[list[float]]:
        return [
            _minus(*(_test(results, (*setting, each), 'verdict') for each in (schedule, 'held')))
            for setting in SETTINGS
        ]

    columns = {'Cooling': over_held('cooled'), 'Cooling with SNOO': over_held(SNOO)}
    for name in ('half and half', 'step beyond', 'raw, refreshed'):
        columns[name.capitalize()] = [gains(setting, name) for setting in SETTINGS]
    return _with_means(['Gain in test AP', *columns], list(columns.values()))


def search(results: Results) -> str:
    rows = []
    for schedule in SCHEDULES:
        runs = [each for s in SETTINGS for each in _seeds(results, *s, schedule).values()]
        passes, costs = zip(*(shortened_search(run, schedule == 'decay') for run in runs))
        whole = mean(len(run.closing) for run in runs)
        cells = f'{whole:.1f}', f'{mean(passes):.1f}', max(passes), f'{mean(costs):.2f}'
        rows.append([schedule.title(), *cells])
    return format_table(
        ['Schedule', 'Passes, whole', 'Stopped early', 'At most', 'Val AP lost'], rows
    )


def advice(results: Results) -> str:
    runs = (each for setting in SETTINGS for each in _seeds(results, *setting, 'held').values())
    calls = [call for run in runs for call in advice_calls(run)]
    return format_table(['Advice', 'Given', 'Right'], [['Still rising', len(calls), sum(calls)]])


def noise(results: Results) -> str:
    gains = [gains_on_test(each) for each in results.values() if each.files]
    rows = [
        [name, len(found), f'{mean(found):+.2f}', sum(gain < 0 for gain in found)]
        for name, found in zip(('The highest score', "mmavg's rule"), zip(*gains))
    ]
    return format_table(['File chosen by', 'Runs', 'Mean gain in test AP', 'Runs that lose'], rows)


def hooks(tests: dict[Run, dict[str, float]], schedule: str) -> str:
    def column(name: str) -> list[list[float]]:
        return [
            [tests[run][name] for run in sorted(tests) if run[:3] == (*setting, schedule)]
            for setting in SETTINGS
        ]

    raw = column('raw')
    titles = {**{name: f'`{name}Hook`' for name in HOOKS}, 'best': 'The named file'}
    if schedule == 'decay':
        titles[QUARTER] = '`SWAHook(begin=0.75)`'
    gains = [list(map(_minus, column(name), raw)) for name in titles]
    return _with_means(['Test AP', 'Last raw', *titles.values()], [raw, *gains], '')


def with_tables(page: str, results: Results, docs: Path) -> str:
    """Each table follows a comment with its name."""
    tests = load_hook_tests(docs / 'hooks.jsonl')
    tables = {f'hooks, {each}': hooks(tests, each) for each in ('decay', 'held')}
    for table in (schedules, fractions, rates, noise, candidates, search, advice):
        tables[table.__name__] = table(results)
    for name, text in tables.items():
        mark = f'<!-- {name} -->\n'
        page = re.sub(rf'{mark}(\|.*\n)*', f'{mark}{text}\n', page)
    return page


def plot(results: Results, path: Path) -> None:
    curves = (
        ('Tuned decay, raw', 'decay', 'raw', GREY, '.--'),
        ('Held, raw', 'held', 'raw', COLOURS[1], 'x:'),
        ('Held, averaged', 'held', 'averaged', COLOURS[0], 'o-'),
    )
    with picture(path, height=6) as figure:
        for axes, setting in zip(figure.subplots(2, 2).flat, SETTINGS):
            for label, schedule, kind, colour, style in curves:
                curve = _mean_curve(results, (*setting, schedule), kind)
                axes.plot(list(curve), list(curve.values()), style, color=colour, label=label)
            axes.set(title=_title(*setting), xticks=list(curve))
        figure.supxlabel('Epoch', size=11)
        figure.supylabel('Validation AP, mean over seeds', size=11)
        figure.legend(
            *axes.get_legend_handles_labels(), loc='outside upper center', ncols=3, frameon=False
        )


def write(results: Results, docs: Path) -> None:
    page = docs / 'accuracy.md'
    text = with_tables(page.read_text(encoding='utf-8'), results, docs)
    page.write_text(text, encoding='utf-8')
    plot(results, docs / 'accuracy.png')
