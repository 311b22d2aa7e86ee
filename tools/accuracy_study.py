#!/usr/bin/env python
"""Rerun the accuracy study on BCCD, and write its tables and plot for docs/accuracy.md.

BCCD_ROOT names the data. Finished runs are kept, so the study continues after an interruption.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from study import presenting, runs

ROOT = Path(__file__).resolve().parents[1]
SEEDS = (0, 1, 2)
MARKER = '<!-- tools/accuracy_study.py writes these tables -->\n'


def scores_of(work_dir: Path, name: str, seed: int) -> runs.Scores:
    folder = work_dir / f'{name}_{seed}'
    if not (folder / runs.SCORES_NAME).is_file():
        folder.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, __file__, '--work-dir', str(work_dir), '--run', name, str(seed)]
        # One thread for each job: these tensors are too small for a second one to help.
        environment = {**os.environ, 'OMP_NUM_THREADS': '1'}
        with (folder / 'study.log').open('a') as log:
            subprocess.run(command, env=environment, stdout=log, stderr=log, check=True)
        print(f'Done: {name}, seed {seed}', flush=True)
    return runs.Scores(**json.loads((folder / runs.SCORES_NAME).read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--work-dir', type=Path, default=Path('work_dirs/accuracy_study'))
    parser.add_argument('--docs', type=Path, default=ROOT / 'docs', help='has accuracy.md')
    parser.add_argument('--jobs', type=int, default=2, help='runs at a time (default: 2)')
    parser.add_argument('--run', nargs=2, metavar=('NAME', 'SEED'), help='do only this run')
    args = parser.parse_args()
    data = Path(os.environ.get('BCCD_ROOT', 'data/bccd'))
    if not (data / 'train.json').is_file():
        parser.error(f'{data} has no train.json. Set BCCD_ROOT; see docs/accuracy.md.')
    runs.fetch_backbone(Path(os.environ.setdefault('RESNET18', 'data/resnet18.pth')))
    if args.run:
        name, seed = args.run
        runs.train_and_score(runs.RUNS[name], int(seed), args.work_dir / f'{name}_{seed}')
        return
    jobs = [(name, seed) for name in runs.RUNS for seed in SEEDS]
    with ThreadPoolExecutor(args.jobs) as pool:
        scores = dict(zip(jobs, pool.map(lambda job: scores_of(args.work_dir, *job), jobs)))
    results = {name: [scores[name, seed] for seed in SEEDS] for name in runs.RUNS}
    tables = presenting.tables(results)
    print(tables)
    presenting.plot(results, args.docs / 'accuracy.png')
    page = args.docs / 'accuracy.md'
    before, _, after = page.read_text(encoding='utf-8').split(MARKER)
    page.write_text(f'{before}{MARKER}\n{tables}\n{MARKER}{after}', encoding='utf-8')


if __name__ == '__main__':
    main()
