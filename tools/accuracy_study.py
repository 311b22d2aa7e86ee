#!/usr/bin/env python
"""Rerun the accuracy study on BCCD, and write its tables and plot for docs/accuracy.md.

BCCD_ROOT names the data. Finished steps are kept, so the study continues after an interruption.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from mmavg import Uniform, add_swa_phase
from mmavg.cli.options import load_config
from mmavg.files import atomic_write
from mmavg.offline.average import average_files
from mmavg.offline.plots import COLOURS, GREY, picture
from mmavg.offline.scorer import open_scorer
from mmavg.offline.search import BEST_NAME
from mmavg.scoring.standings import format_table

ROOT = Path(__file__).resolve().parents[1]
METRIC = 'coco/bbox_mAP'
SEEDS = (0, 1, 2)
END_OF_BASE, LAST_RAW = 'End of the base schedule', 'Last raw model'
MARKER = '<!-- tools/accuracy_study.py writes these tables -->\n'


class Row(NamedTuple):
    title: str
    val: list[float]
    test: list[float]


class Schedule(NamedTuple):
    title: str
    base: int
    cyclic: int


SCHEDULES = {
    'converged': Schedule('60 + 12 cyclic epochs', 60, 12),
    'plain': Schedule('72 plain epochs', 72, 0),
    'short': Schedule('12 + 12 cyclic epochs', 12, 12),
}


def call(log: Path, *arguments: object) -> None:
    # One thread for each job: these tensors are too small for a second one to help.
    with log.open('a') as stream:
        subprocess.run(
            [sys.executable, *map(str, arguments)],
            env={**os.environ, 'OMP_NUM_THREADS': '1'},
            stdout=stream,
            stderr=subprocess.STDOUT,
            check=True,
        )


def write_config(folder: Path, schedule: Schedule, seed: int) -> None:
    overrides = {'train_cfg.max_epochs': schedule.base, 'randomness.seed': seed}
    cfg = load_config(str(ROOT / 'configs/bccd/rtmdet_micro_study.py'), overrides)
    if schedule.cyclic:
        cfg = add_swa_phase(cfg, schedule.cyclic)
        cfg.custom_hooks.append(dict(cfg.default_hooks.swa, prefix='swabn_', update_bn=26))
    folder.mkdir(parents=True, exist_ok=True)
    cfg.dump(str(folder / 'config.py'))


def train(folder: Path, schedule: Schedule) -> None:
    if not (folder / f'ema0.1_model_{schedule.base + schedule.cyclic}.pth').is_file():
        arguments = (folder / 'config.py', '--work-dir', folder, '--resume')
        call(folder / 'study.log', '-m', 'mmavg', 'train', *arguments)


def candidates(schedule: Schedule) -> dict[str, dict[str, str]]:
    """For each row of the table, the file of each setting."""
    end = schedule.base + schedule.cyclic
    rows = {
        END_OF_BASE: {'': f'epoch_{schedule.base}.pth'},
        LAST_RAW: {'': f'epoch_{end}.pth'},
        'SWA': {'': f'swa_model_{end}.pth'},
        'SWA, BatchNorm refreshed': {'': f'swabn_model_{end}.pth'},
        'LAWA': {f'k={k}': f'lawa{k}_model_{end}.pth' for k in (3, 6, 12)},
        'EMA': {
            **{f'half_life={n}': f'ema{n}_model_{end}.pth' for n in (50, 200)},
            **{f'sigma_rel={s}': f'ema{s}_model_{end}.pth' for s in (0.05, 0.1)},
        },
        'Winner of `mmavg search`': {'': BEST_NAME},
    }
    return rows if schedule.cyclic else {row: rows[row] for row in (LAST_RAW, 'LAWA', 'EMA')}


def score_files(folder: Path, schedule: Schedule) -> None:
    scores: dict[str, dict[str, float]] = {}
    with open_scorer(load_config(str(folder / 'config.py'))) as scorer:
        for settings in candidates(schedule).values():
            for name in settings.values():
                weights = average_files([folder / name], Uniform())
                scores[name] = {s: 100 * scorer.score(weights, s)[METRIC] for s in ('val', 'test')}
    with atomic_write(folder / 'scores.json') as stream:
        stream.write(json.dumps(scores, indent=1).encode())


def run(work_dir: Path, name: str, seed: int) -> dict[str, dict[str, float]]:
    folder, schedule = work_dir / f'{name}_{seed}', SCHEDULES[name]
    if not (folder / 'scores.json').is_file():
        train(folder, schedule)
        if schedule.cyclic:
            call(folder / 'study.log', '-m', 'mmavg', 'search', folder / 'config.py', folder)
        call(folder / 'study.log', __file__, '--score', folder, name)
    print(f'Done: {schedule.title}, seed {seed}', flush=True)
    return json.loads((folder / 'scores.json').read_text())


def choose(schedule: Schedule, runs: list[dict[str, Any]]) -> list[Row]:
    """Each row's setting is the one with the best mean on val."""
    rows = []
    for title, settings in candidates(schedule).items():
        val = {key: [run[name]['val'] for run in runs] for key, name in settings.items()}
        best = max(val, key=lambda key: statistics.mean(val[key]))
        test = [run[settings[best]]['test'] for run in runs]
        rows.append(Row(f'{title}, {best}' if best else title, val[best], test))
    return rows


def spread(values: list[float], sign: str = '') -> str:
    return f'{statistics.mean(values):{sign}.1f} ± {statistics.stdev(values):.1f}'


def tables(results: dict[str, list[Row]]) -> str:
    parts = []
    for name, rows in results.items():
        raw = next(row for row in rows if row.title == LAST_RAW)
        cells = [
            (
                row.title,
                spread(row.val),
                spread(row.test),
                None if row is raw else spread([a - b for a, b in zip(row.test, raw.test)], '+'),
                ', '.join(f'{score:.1f}' for score in row.test),
            )
            for row in rows
        ]
        header = ('Weights', 'Val', 'Test', 'Test over last raw', 'Test by seed')
        parts.append(f'### {SCHEDULES[name].title}\n\n{format_table(header, cells)}\n')
    return '\n'.join(parts)


def plot(results: dict[str, list[Row]], path: Path) -> None:
    with picture(path, height=7) as figure:
        heights = [len(rows) for rows in results.values()]
        panels = figure.subplots(len(results), sharex=True, height_ratios=heights)
        for axes, (name, rows) in zip(panels, results.items()):
            for y, row in enumerate(rows):
                colour = GREY if row.title in (END_OF_BASE, LAST_RAW) else COLOURS[0]
                axes.plot(row.test, [y] * len(row.test), 'o', color=colour, fillstyle='none')
                axes.plot(statistics.mean(row.test), y, '|', color=colour, markersize=14, mew=2.5)
            axes.set_yticks(range(len(rows)), [row.title.replace('`', '') for row in rows])
            axes.set_ylim(len(rows) - 0.5, -0.5)
            axes.set_title(SCHEDULES[name].title, loc='left')
        panels[-1].set_xlabel('Box AP on the BCCD test split (circles: seeds; bar: mean)')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--work-dir', type=Path, default=Path('work_dirs/accuracy_study'))
    parser.add_argument('--docs', type=Path, default=ROOT / 'docs', help='has accuracy.md')
    parser.add_argument('--jobs', type=int, default=2, help='runs at a time (default: 2)')
    parser.add_argument('--score', nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.score:
        score_files(Path(args.score[0]), SCHEDULES[args.score[1]])
        return
    data = Path(os.environ.get('BCCD_ROOT', 'data/bccd'))
    if not (data / 'train.json').is_file():
        parser.error(f'{data} has no train.json. Set BCCD_ROOT; see docs/accuracy.md.')
    jobs = [(name, seed) for name in SCHEDULES for seed in SEEDS]
    for name, seed in jobs:
        write_config(args.work_dir / f'{name}_{seed}', SCHEDULES[name], seed)
    with ThreadPoolExecutor(args.jobs) as pool:
        scores = dict(zip(jobs, pool.map(lambda job: run(args.work_dir, *job), jobs)))
    results = {
        name: choose(schedule, [scores[name, seed] for seed in SEEDS])
        for name, schedule in SCHEDULES.items()
    }
    print(tables(results))
    plot(results, args.docs / 'accuracy.png')
    page = args.docs / 'accuracy.md'
    before, _, after = page.read_text(encoding='utf-8').split(MARKER)
    page.write_text(f'{before}{MARKER}\n{tables(results)}{MARKER}{after}', encoding='utf-8')


if __name__ == '__main__':
    main()
