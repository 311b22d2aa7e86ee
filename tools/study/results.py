"""The study's design, and its results as they are stored."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Dict, List, NamedTuple

DETECTORS = {'RTMDet': ('rtmdet_micro.py', 20), 'FCOS': ('fcos_r18.py', 10)}
DATA = {
    'bccd': (('RBC', 'WBC', 'Platelets'), (192, 128)),
    'cards': (('nine', 'ten', 'jack', 'queen', 'king', 'ace'), (128, 160)),
}
HOOKS = ('SWA', 'LAWA', 'EMA')
QUARTER = 'quarter'  # SWAHook(begin=0.75).
SCHEDULES = ('decay', 'held', 'cooled')
SNOO = 'snoo'  # On top of the cooled schedule.
# Where the search for each schedule's rate begins.
FIRST_RATES = {
    'RTMDet': {'decay': 0.032, 'held': 0.008, 'cooled': 0.016, SNOO: 0.016},
    'FCOS': {'decay': 0.002, 'held': 0.001, 'cooled': 0.001, SNOO: 0.001},
}
FRACTIONS = (1, 0.5)  # Of the decay's tuned peak, to hold without tuning again.
TUNING_SEED = 0
Curve = List[List[float]]


class Run(NamedTuple):
    data: str
    detector: str
    schedule: str
    rate: float
    seed: int

    @property
    def name(self) -> str:
        return '_'.join(map(str, self))

    @property
    def epochs(self) -> int:
        return DETECTORS[self.detector][1]


@dataclass(frozen=True)
class Result:
    """Box AP, from 0 to 100. The curves and the closing passes are on the validation split."""

    raw: Curve  # Pairs of epoch and score.
    averaged: Curve
    closing: dict[str, float]  # By method, in the order of the passes.
    # On val and on test: the last raw weights, the highest-scoring file and cheap candidates.
    files: dict[str, list[float]] = field(default_factory=dict)

    @property
    def best(self) -> float:
        return max([*(score for _, score in self.raw + self.averaged), *self.closing.values()])


Results = Dict[Run, Result]


def tuned_rate(results: Results, data: str, detector: str, schedule: str) -> float:
    """The best of those that the tuning seed tried. A tie goes to the one nearer the first."""
    arm, first = (data, detector, schedule), FIRST_RATES[detector][schedule]
    tried = [run for run in sorted(results) if run[:3] == arm and run.seed == TUNING_SEED]
    return max(tried, key=lambda run: (results[run].best, -abs(math.log(run.rate / first)))).rate


def save(results: Results, path: Path) -> None:
    """One run a line."""
    rows = (json.dumps({**run._asdict(), **vars(results[run])}) for run in sorted(results))
    rounded = (json.loads(row, parse_float=lambda text: round(float(text), 8)) for row in rows)
    path.write_text(''.join(f'{json.dumps(row)}\n' for row in rounded))


def load(path: Path) -> Results:
    rows = map(json.loads, path.read_text().splitlines())
    return {Run(*(row.pop(name) for name in Run._fields)): Result(**row) for row in rows}


def load_hook_tests(path: Path) -> dict[Run, dict[str, float]]:
    """Test AP of each hook's last file, the last raw one and the one that mmavg named."""
    rows = map(json.loads, path.read_text().splitlines())
    return {Run(*(row[name] for name in Run._fields)): row['test'] for row in rows}
