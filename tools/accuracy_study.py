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
from pathlib import Path

from study import design, pages, results
from study.design import TASKS, Run

ROOT = Path(__file__).resolve().parents[1]
ROWS = ROOT / 'docs/accuracy.jsonl'


class Study:
    def __init__(self, data: Path, work_dir: Path) -> None:
        self.data, self.work_dir = data, work_dir

    def complete(self, task: str) -> None:
        """Tune a task's peak, and train all runs that the questions need of it."""
        for run in design.runs_of(task, self.tune(task)):
            self.ensure(run)

    def tune(self, task: str) -> float:
        """Halve and double the decay's peak until the best one has a worse one on both sides."""
        rate, before = TASKS[task].first_rate, None
        while rate != before:
            for factor in (1, 0.5, 2):
                for run in design.tuning_runs(task, rate * factor):
                    self.ensure(run)
            before = rate
            rate = results.tuned_rate(results.load(ROWS), task)
        return rate

    def ensure(self, run: Run) -> None:
        """Train a run in a process of its own, unless it is stored."""
        if run in results.load(ROWS):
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
        """Train a run in this process, and store its scores."""
        folder, task = self.work_dir / run.name, TASKS[run.task]
        shutil.rmtree(folder, ignore_errors=True)
        scores = importlib.import_module(f'study.{task.module}').train(run, self.data, folder)
        results.append(ROWS, run, scores)
        if not run.starts_a_phase:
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
        pages.write(results.load(ROWS), ROOT)


if __name__ == '__main__':
    main()
