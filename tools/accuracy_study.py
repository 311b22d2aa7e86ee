#!/usr/bin/env python
"""Run the accuracy study, and write its figures into docs/accuracy.md.

Each run is saved as it ends, so the study goes on after an interruption.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import Executor, ThreadPoolExecutor
from itertools import product, starmap
from pathlib import Path

from study import presenting, results
from study.results import DATA, DETECTORS, FRACTIONS, SCHEDULES, SNOO, TUNING_SEED, Result, Run
from study.runs import fetch_backbone, train_and_score

from mmavg.utils.files import atomic_write

DOCS = Path(__file__).resolve().parents[1] / 'docs'


class Study:
    def __init__(self, data: Path, work_dir: Path) -> None:
        self.data, self.work_dir = data, work_dir
        self.results: dict[Run, Result] = {}

    def result(self, run: Run) -> Result:
        if run in self.results:
            return self.results[run]
        saved = self.work_dir / f'{run.name}.json'
        if not saved.is_file():
            command = [sys.executable, __file__, str(self.data), '--work-dir', str(self.work_dir)]
            # One thread for each job: these tensors are too small for a second one to help.
            environment = {**os.environ, 'OMP_NUM_THREADS': '1'}
            with saved.with_suffix('.log').open('w') as log:
                command += ['--run', json.dumps(run)]
                subprocess.run(command, env=environment, stdout=log, stderr=log, check=True)
            print(f'Done: {run.name}', flush=True)
        self.results[run] = Result(**json.loads(saved.read_text()))
        return self.results[run]

    def train(self, run: Run) -> None:
        folder = self.work_dir / run.name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        result = train_and_score(run, self.data, folder)
        with atomic_write(self.work_dir / f'{run.name}.json') as stream:
            stream.write(json.dumps(vars(result)).encode())
        shutil.rmtree(folder)

    def tuned(self, pool: Executor) -> list[Run]:
        """One seed's scores have local optima, so each schedule tries the others' rates too."""
        arms = list(product(DATA, DETECTORS, (*SCHEDULES, SNOO)))

        def best_so_far() -> list[Run]:
            return [Run(*arm, results.tuned_rate(self.results, *arm), TUNING_SEED) for arm in arms]

        starts = [Run(*arm, results.FIRST_RATES[arm[1]][arm[2]], TUNING_SEED) for arm in arms]
        while True:
            list(pool.map(self._climb, starts))
            pairs = product(best_so_far(), repeat=2)
            swapped = {a._replace(rate=b.rate) for a, b in pairs if a[:2] == b[:2]}
            # A weak control would flatter every gain, so it gets a wider search still.
            controls = (run for run in best_so_far() if run.schedule == 'decay')
            higher = starmap(scaled, product(controls, (4, 8)))
            list(pool.map(self.result, sorted({*swapped, *higher})))
            if best_so_far() == starts:
                return starts
            starts = best_so_far()

    def _climb(self, run: Run) -> None:
        """Halve and double the rate until the best one has a worse one on both sides."""
        for factor in (0.5, 2):
            # Two scores of 0 tie as well, and would do so at every further rate.
            while self.result(run).best <= self.result(next_ := scaled(run, factor)).best > 0:
                run = next_


def scaled(run: Run, factor: float) -> Run:
    return run._replace(rate=run.rate * factor)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('data', type=Path, help=f'the folder that has {" and ".join(DATA)}')
    parser.add_argument('--work-dir', type=Path, default=Path('work_dirs/accuracy_study'))
    parser.add_argument('--jobs', type=int, default=2, help='runs at a time (default: 2)')
    parser.add_argument('--seeds', type=int, default=3, help='after the tuning (default: 3)')
    parser.add_argument('--extend', action='store_true', help='keep the runs of accuracy.jsonl')
    parser.add_argument('--run', help=argparse.SUPPRESS)
    args = parser.parse_args()
    for name in (name for name in DATA if not (args.data / name / 'train.json').is_file()):
        parser.error(f'{args.data / name} has no train.json. docs/accuracy.md says how to get it.')
    args.work_dir.mkdir(parents=True, exist_ok=True)
    fetch_backbone(Path(os.environ.setdefault('RESNET18', 'data/resnet18.pth')))
    study = Study(args.data, args.work_dir)
    if args.run:
        study.train(Run(*json.loads(args.run)))
        return
    if args.extend:
        study.results = results.load(DOCS / 'accuracy.jsonl')
    with ThreadPoolExecutor(args.jobs) as pool:
        tuned = study.tuned(pool)
        at_the_peak = (run._replace(schedule='held') for run in tuned if run.schedule == 'decay')
        arms = sorted({*tuned, *starmap(scaled, product(at_the_peak, FRACTIONS))})
        seeds = range(1, args.seeds + 1)
        list(pool.map(study.result, (run._replace(seed=seed) for run in arms for seed in seeds)))
    results.save(study.results, DOCS / 'accuracy.jsonl')
    presenting.write(results.load(DOCS / 'accuracy.jsonl'), DOCS)


if __name__ == '__main__':
    main()
