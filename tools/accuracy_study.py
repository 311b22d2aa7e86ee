#!/usr/bin/env python
"""Rerun the accuracy study on BCCD, and write its tables and plot for docs/accuracy.md.

BCCD_ROOT names the data. Finished steps are kept, so the study continues after an interruption.
"""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from mmavg import add_swa_phase
from mmavg.cli.options import load_config

ROOT = Path(__file__).resolve().parents[1]
METRIC = 'coco/bbox_mAP'
SEEDS = (0, 1, 2)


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
