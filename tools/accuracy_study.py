#!/usr/bin/env python
"""Train what docs/accuracy.jsonl lacks, and write the figures of the README and docs/accuracy.md.

Each run is stored as it ends, so the study goes on after an interruption. It uses one core. To use
more, start it several times, each with other --tasks.
"""

from __future__ import annotations

import argparse
import importlib
import json
import os
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

from study import design, tables
from study.design import PHASE_PEAKS, SEEDS, TASKS, Run

ROOT = Path(__file__).resolve().parents[1]
ROWS = ROOT / 'docs/accuracy.jsonl'


class Study:
    def __init__(self, data: Path, work_dir: Path) -> None:
        self.data, self.work_dir = data, work_dir

    def complete(self, name: str) -> None:
        task, rate = TASKS[name], self.tune(name)
        for seed in SEEDS:
            decay = Run(name, 'decay', rate, seed)
            self.ensure(decay)
            if task.has_phase:
                for peak in PHASE_PEAKS:
                    self.ensure(decay._replace(schedule='phase', phase_peak=peak))
            self.ensure(decay._replace(schedule='longer decay' if task.has_phase else 'constant'))

    def tune(self, name: str) -> float:
        """Halve and double the control's rate until the best one has a worse one on both sides."""
        task, rate, before = TASKS[name], TASKS[name].first_rate, None
        while rate != before:
            for factor, seed in product((1, 0.5, 2), task.tuning_seeds):
                self.ensure(Run(name, task.control, rate * factor, seed))
            rate, before = design.tuned_rate(design.load(ROWS), name), rate
        return rate

    def ensure(self, run: Run) -> None:
        if run in design.load(ROWS):
            return
        self.work_dir.mkdir(parents=True, exist_ok=True)
        log = self.work_dir / f'{run.name}.log'
        command = [sys.executable, __file__, str(self.data), '--work-dir', str(self.work_dir)]
        command += ['--run', json.dumps(run)]
        environment = {**os.environ, 'OMP_NUM_THREADS': '1'}
        with log.open('w') as stream:
            if subprocess.run(command, env=environment, stdout=stream, stderr=stream).returncode:
                raise SystemExit(f'{run.name} failed. See {log}.')
        print(f'Done: {run.name}', flush=True)

    def train(self, run: Run) -> None:
        folder, task = self.work_dir / run.name, TASKS[run.task]
        shutil.rmtree(folder, ignore_errors=True)
        scores = importlib.import_module(f'study.{task.module}').train(run, self.data, folder)
        design.append(ROWS, run, scores)
        if not (task.has_phase and run.schedule == 'decay'):  # The phases go on from that one.
            shutil.rmtree(folder, ignore_errors=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('data', type=Path, help='the folder that has bccd/ and cards/')
    parser.add_argument('--tasks', nargs='+', choices=TASKS, default=TASKS, help='default: all')
    parser.add_argument('--work-dir', type=Path, default=Path('work_dirs/accuracy_study'))
    parser.add_argument('--run', help=argparse.SUPPRESS)
    args = parser.parse_args()
    study = Study(args.data.absolute(), args.work_dir)
    if args.run:
        study.train(Run(*json.loads(args.run)))
        return
    for name in args.tasks:
        study.complete(name)
    if args.tasks == TASKS:
        tables.write(design.load(ROWS), ROOT)


if __name__ == '__main__':
    main()
