#!/usr/bin/env python
"""Train the three hooks at their defaults, test their last files, and write docs/hooks.jsonl.

Each run is kept as it ends, so the study goes on after an interruption.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

from study import presenting, results
from study.results import DATA, DETECTORS, HOOKS, QUARTER, Run
from study.runs import METRIC, example_config, fetch_backbone

import mmavg

TOOLS = Path(__file__).resolve().parent
DOCS = TOOLS.parent / 'docs'


def tool(name: str, *arguments: object, log: Path) -> None:
    command = [sys.executable, str(TOOLS / f'{name}.py'), *map(str, arguments)]
    environment = {**os.environ, 'OMP_NUM_THREADS': '1'}
    with log.open('a') as stream:
        subprocess.run(command, env=environment, stdout=stream, stderr=stream, check=True)


def write_config(run: Run, data: Path, path: Path) -> None:
    """The hooks only watch, so one training serves all three. Each needs a prefix for that."""
    cfg = example_config(run, data)
    if run.schedule == 'held':
        cfg.param_scheduler = cfg.param_scheduler[:1]  # The warm-up.
    cfg.custom_hooks = [dict(type=f'mmavg.{n}Hook', prefix=f'{n.lower()}_') for n in HOOKS]
    if run.schedule == 'decay':  # It shows why SWAHook takes less than a quarter there.
        quarter = dict(prefix=f'{QUARTER}_', begin=0.75, eval_hook=None)
        cfg.custom_hooks.append(dict(type='mmavg.SWAHook', **quarter))
    cfg.dump(str(path))


def train_and_test(work_dir: Path, run: Run) -> str:
    folder, config, log, row = (work_dir / f'{run.name}{e}' for e in ('', '.py', '.log', '.json'))
    if row.is_file():
        return row.read_text()
    shutil.rmtree(folder, ignore_errors=True)
    tool('train', config, '--work-dir', folder, log=log)
    names = (*HOOKS, QUARTER) if run.schedule == 'decay' else HOOKS
    files = {name: folder / f'{name.lower()}_model_{run.epochs}.pth' for name in names}
    files['raw'] = folder / f'epoch_{run.epochs}.pth'
    best = mmavg.report(folder).deploy
    files['best'] = Path(best.path) if best else files['raw']
    for path in dict.fromkeys(files.values()):
        tool('test', config, path, '--work-dir', folder / 'tests', log=log)
    report = mmavg.report(folder)
    tested = {each['path']: each['metrics'][METRIC] for each in report.tests}
    curves: dict[str, list[list[float]]] = {}
    for each in report.validations:
        score = round(100 * (each['score'] or 0), 1)
        curves.setdefault(each['weights'].rstrip('_'), []).append([each['step'], score])
    test = {name: round(100 * tested.get(str(path), 0), 1) for name, path in files.items()}
    found = dict(run._asdict(), val=curves, test=test, best=files['best'].name)
    row.write_text(f'{json.dumps(found)}\n')
    shutil.rmtree(folder)
    print(f'{run.name}: {test}', flush=True)
    return row.read_text()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('data', type=Path, help=f'the folder that has {" and ".join(DATA)}')
    parser.add_argument('--work-dir', type=Path, default=Path('work_dirs/hook_study'))
    parser.add_argument('--jobs', type=int, default=2, help='runs at a time (default: 2)')
    parser.add_argument('--seeds', type=int, default=3, help='default: 3')
    args = parser.parse_args()
    args.work_dir.mkdir(parents=True, exist_ok=True)
    fetch_backbone(Path(os.environ.setdefault('RESNET18', 'data/resnet18.pth')))
    tuning, runs = results.load(DOCS / 'accuracy.jsonl'), []
    for seed, data, detector in product(range(1, args.seeds + 1), DATA, DETECTORS):
        peak = results.tuned_rate(tuning, data, detector, 'decay')
        runs += [
            Run(data, detector, 'decay', peak, seed),
            Run(data, detector, 'held', peak / 2, seed),
        ]
    for run in runs:
        write_config(run, args.data, args.work_dir / f'{run.name}.py')
    with ThreadPoolExecutor(args.jobs) as pool:
        rows = sorted(pool.map(partial(train_and_test, args.work_dir), runs))
    (DOCS / 'hooks.jsonl').write_text(''.join(rows))
    presenting.write(tuning, DOCS)


if __name__ == '__main__':
    main()
