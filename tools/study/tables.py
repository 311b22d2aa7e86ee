"""The study's tables. In a page, each stands under a comment with its name."""

from __future__ import annotations

import re
from functools import partial
from pathlib import Path
from statistics import mean, median, stdev
from typing import List, Sequence

from mmavg.integrations.mmengine.phase_lr import DEFAULT_SHARE
from study.design import (
    HOOKS,
    PHASE_PEAKS,
    SEEDS,
    TASKS,
    Results,
    Run,
    Score,
    last,
    tuned_rate,
)
from study.replaying import SEARCHES, final_passes, named

PAGES = 'README.md', 'docs/accuracy.md'
DETECTORS, PHASE = ('fcos-bccd', 'fcos-cards', 'rtmdet-bccd'), 'rtmdet-phase'
OTHERS = 'classifier', 'language'
SCHEDULES = 'decay', 'constant'
Table = List[List[str]]


class Tables:
    """All gains are on the test split, and pair runs of one seed."""

    def __init__(self, results: Results) -> None:
        self.results = results

    def runs(self, task: str, schedule: str, peak: float = 0) -> list[list[Score]]:
        rate = tuned_rate(self.results, task)
        return [self.results[Run(task, schedule, rate, seed, peak)] for seed in SEEDS]

    def raw(self, task: str, schedule: str, peak: float = 0) -> list[float]:
        return [last(scores).test for scores in self.runs(task, schedule, peak)]

    def hook_gains(self, hook: str, schedule: str, tasks: Sequence[str] = DETECTORS) -> list[float]:
        runs = [scores for task in tasks for scores in self.runs(task, schedule)]
        return [last(scores, f'{hook.lower()}_').test - last(scores).test for scores in runs]

    def gains_over_the_decay(self, schedule: str, tasks: Sequence[str]) -> list[float]:
        """Of the file that `--average` names."""
        return [
            named(scores, TASKS[task].sign).test - control
            for task in tasks
            for scores, control in zip(self.runs(task, schedule), self.raw(task, 'decay'))
        ]

    def phase_gains(self, peak: float, over: Sequence[float]) -> list[float]:
        return _minus([last(each, 'swa_').test for each in self.runs(PHASE, 'phase', peak)], over)

    def phase_on_val(self, peak: float) -> float:
        return mean(last(each, 'swa_').val for each in self.runs(PHASE, 'phase', peak))

    def search_gains(self, search: str, tasks: Sequence[str] = DETECTORS) -> list[float]:
        """Over each run's last raw model, under both schedules."""
        return [
            named(scores, TASKS[task].sign, search).test - last(scores).test
            for task in tasks
            for schedule in SCHEDULES
            for scores in self.runs(task, schedule)
        ]

    def which(self) -> Table:
        def gain(gains: Sequence[float], unit: str = 'AP') -> str:
            low, middle, high = (_signed(f(gains), unit == 'loss') for f in (min, median, max))
            return f'{middle} {unit} ({low} to {high})'

        def hook(name: str, schedule: str) -> str:
            return f'{gain(self.hook_gains(name, schedule))} over the raw weights'

        def automatic(schedule: str, tasks: Sequence[str] = DETECTORS, unit: str = 'AP') -> str:
            return f'{gain(self.gains_over_the_decay(schedule, tasks), unit)} over a tuned decay'

        before, longer = (
            gain(self.phase_gains(DEFAULT_SHARE, self.raw(PHASE, schedule)))
            for schedule in ('decay', 'longer decay')
        )
        classifier = partial(automatic, tasks=['classifier'], unit='points of accuracy')
        language = partial(automatic, tasks=['language'], unit='loss')
        as_average = 'As `--average`'
        search = '3 copies, up to 4 final validations'
        return [
            ['Your situation', 'Write', 'Measured gain', 'Cost'],
            ['A constant learning rate', '`mmavg.EMAHook`', hook('EMA', 'constant'), '1 copy'],
            ['', '`mmavg.LAWAHook`', hook('LAWA', 'constant'), '11 copies'],
            ['', '`mmavg.SWAHook`', hook('SWA', 'constant'), '1 copy'],
            ['A decay that you keep', '`mmavg.EMAHook`', hook('EMA', 'decay'), '1 copy'],
            ['', '`--average`', automatic('decay'), search],
            ['A decay that you can drop', '`--hold-lr`', automatic('constant'), as_average],
            [
                'A detector that has converged',
                '`--swa 12 --resume`',
                f'{before} over it, {longer} over a longer decay',
                '1 copy, 12 epochs',
            ],
            ['A classifier in Lightning', '`AutoAverage()`', classifier('decay'), as_average],
            ['', '`hold_lr=True`', classifier('constant'), as_average],
            [
                'A language model in the Trainer',
                '`auto_average(trainer)`',
                language('decay'),
                as_average,
            ],
            ['', '`hold_lr=True`', language('constant'), as_average],
        ]

    def hooks(self) -> Table:
        return [['Detector', 'Schedule', 'Last raw', *HOOKS]] + [
            [
                TASKS[task].title,
                schedule,
                _spread(self.raw(task, schedule)).lstrip('+'),
                *(_spread(self.hook_gains(hook, schedule, [task])) for hook in HOOKS),
            ]
            for schedule in SCHEDULES
            for task in DETECTORS
        ]

    def schedules(self) -> Table:
        rows = [
            ['', 'Peak', 'Decay, raw', 'Decay, averaged', 'Constant, raw', 'Constant, averaged']
        ]
        for task in (*DETECTORS, *OTHERS):
            control = self.raw(task, 'decay')
            columns = (
                control,
                self.gains_over_the_decay('decay', [task]),
                _minus(self.raw(task, 'constant'), control),
                self.gains_over_the_decay('constant', [task]),
            )
            first, *gains = (_spread(each, TASKS[task].is_loss) for each in columns)
            rate = tuned_rate(self.results, task)
            rows.append([TASKS[task].title, f'{rate:g}', first.lstrip('+'), *gains])
        return rows

    def phase(self) -> Table:
        before, longer = self.raw(PHASE, 'decay'), self.raw(PHASE, 'longer decay')
        header = [
            'Peak',
            'Val AP',
            f'Over its start ({mean(before):.1f})',
            'Over its last raw',
            f'Over the longer decay ({mean(longer):.1f})',
        ]
        return [header] + [
            [
                f'1/{1 / peak:g}',
                f'{self.phase_on_val(peak):.2f}',
                *(
                    _spread(self.phase_gains(peak, over))
                    for over in (before, self.raw(PHASE, 'phase', peak), longer)
                ),
            ]
            for peak in PHASE_PEAKS
        ]

    def search(self) -> Table:
        runs = [each for task in DETECTORS for s in SCHEDULES for each in self.runs(task, s)]
        rows = [['', 'Copies', 'Validations', 'AP', 'Accuracy', 'Loss']]
        for name, passes in SEARCHES.items():
            tried = [len(final_passes(each, name)) for each in runs]
            rows.append(
                [
                    name,
                    '1' if passes == 0 else '3',
                    f'{mean(count + 1 if count else 0 for count in tried):.1f}',  # The last is raw.
                    f'{mean(self.search_gains(name)):+.2f}',
                    f'{mean(self.search_gains(name, ["classifier"])):+.2f}',
                    f'{mean(self.search_gains(name, ["language"])):+.3f}',
                ]
            )
        return rows

    def filled_in(self, page: str) -> str:
        def table(match: re.Match[str]) -> str:
            header, *rows = getattr(self, match[1])()
            lines = (f'| {" | ".join(row)} |\n' for row in (header, ['---'] * len(header), *rows))
            return f'<!-- {match[1]} -->\n{"".join(lines)}'

        return re.sub(r'<!-- (\w+) -->\n(?:\|.*\n)*', table, page)


def _minus(scores: Sequence[float], others: Sequence[float]) -> list[float]:
    return [one - other for one, other in zip(scores, others)]


def _signed(value: float, is_loss: bool) -> str:
    digits = 3 if is_loss else 1
    return f'{round(value, digits) + 0:+.{digits}f}'  # Adding 0 drops the sign of -0.0.


def _spread(values: Sequence[float], is_loss: bool = False) -> str:
    return f'{_signed(mean(values), is_loss)}±{_signed(stdev(values), is_loss)[1:]}'


def write(results: Results, root: Path) -> None:
    for path in (root / name for name in PAGES):
        page = Tables(results).filled_in(path.read_text(encoding='utf-8'))
        path.write_text(page, encoding='utf-8')
