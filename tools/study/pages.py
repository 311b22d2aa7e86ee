"""Writing the study's figures into the README and the manual.

In a page, each table or list stands under a comment with its name.
"""

from __future__ import annotations

import re
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Callable

from mmavg.commands.plots import COLOURS, GREY, picture
from study import tables
from study.design import LONGEST_EPOCHS, lengths
from study.findings import Findings, minus
from study.results import AUTOMATIC, Results, curve

PAGES = 'README.md', 'docs/accuracy.md'
PICTURE, PICTURED_TASK = 'docs/raw_and_averaged.png', 'rtmdet-long'
TABLES: dict[str, Callable[[Findings], tables.Table]] = {
    'overview': tables.overview,
    'hooks': tables.hooks,
    'schedules': tables.schedules,
    'every_length': tables.every_length,
    'epochs_saved': tables.epochs_saved,
    'untuned': tables.untuned,
    'phase_with_adamw': partial(tables.phase, task='rtmdet-long'),
    'phase_with_sgd': partial(tables.phase, task='fcos-sgd'),
}


def headlines(found: Findings) -> list[str]:
    """Write the README's findings, with one figure each."""
    at_every_length = []
    for task in LONGEST_EPOCHS:
        for epochs in lengths(task):
            at_every_length += minus(found.held_at(task, epochs), found.decay_of(task, epochs))
    high, decayed = (median(found.hook_gains('EMA', each)) for each in ('constant', 'decay'))
    tuned, too_low = (mean(found.untuned_and_averaged(factor)) for factor in (1, 0.25))
    return [
        '**It helps while the learning rate is high.** At a constant learning rate, the EMA '
        f'gained a median of {high:.1f} AP over the raw weights.',
        f'**It hardly helps after a decay.** There, the EMA gained a median of {decayed:.1f} AP.',
        '**It can take the place of the decay,** so that you need not fix the length of a run in '
        'advance. At each length, the average of one run with '
        '[`--hold-lr`](docs/choosing.md#a-constant-learning-rate) kept up with a separate decay '
        f'from the same peak, and led it by a median of {median(at_every_length):.1f} AP.',
        '**It does not make up for a wrong learning rate.** With a quarter of the tuned one, '
        f'`--hold-lr` lost {tuned - too_low:.1f} AP.',
        '**It adds a little to a converged detector.** Twelve more epochs with '
        '[`--swa 12`](docs/choosing.md#the-swa-phase) gained a median of '
        f'{median(found.default_phase_gains()):.1f} AP.',
    ]


def filled_in(page: str, found: Findings) -> str:
    """Replace each table or list that stands under a comment with that of the stored runs."""

    def part(match: re.Match[str]) -> str:
        name = match[1]
        if name == 'headlines':
            lines = [f'- {line}' for line in headlines(found)]
        else:
            header, *rows = TABLES[name](found)
            lines = [f'| {" | ".join(row)} |' for row in (header, ['---'] * len(header), *rows)]
        return '\n'.join([f'<!-- {name} -->', '', *lines, ''])

    return re.sub(r'<!-- (\w+) -->\n\n(?:[|-] .*\n)*', part, page)


def draw_a_run(found: Findings, path: Path) -> None:
    """Draw the first seed's raw and averaged scores at a constant rate, beside its decays."""
    scores, epochs = found.held_runs(PICTURED_TASK)[0], lengths(PICTURED_TASK)
    curves = (AUTOMATIC, 'Averaged weights', COLOURS[0]), ('raw', 'Raw weights', GREY)
    with picture(path, height=3.3) as figure:
        axes = figure.subplots()
        for weights, label, colour in curves:
            points = [(each.step, each.test) for each in curve(scores, weights)]
            axes.plot(*zip(*points), marker='o', color=colour, label=label)
        decays = [found.decay_of(PICTURED_TASK, length)[0] for length in epochs]
        label = 'Separate runs, each with a decay of that length'
        axes.plot(epochs, decays, 'D', color=COLOURS[1], markersize=7, label=label)
        axes.set(xlabel='Epoch', ylabel='Box AP on the test split', ylim=(0, None))
        axes.set_title('A small RTMDet on BCCD, at a constant learning rate', loc='left')
        axes.legend(loc='lower right')


def write(results: Results, root: Path) -> None:
    """Bring the pages and the picture up to date with the stored runs."""
    found = Findings(results)
    for name in PAGES:
        page = filled_in((root / name).read_text(encoding='utf-8'), found)
        (root / name).write_text(page, encoding='utf-8')
    draw_a_run(found, root / PICTURE)
