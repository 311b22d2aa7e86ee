"""What the study trains, and its rows as they are stored."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Dict, List, NamedTuple

SEEDS = (11, 12, 13)  # None of them tunes a control.
HOOKS = ('SWA', 'LAWA', 'EMA')
PHASE_EPOCHS = 12
PHASE_PEAKS = (1, 0.5, 0.25, 0.125, 0.0625)  # As shares of the decay's peak.


@dataclass(frozen=True)
class Task:
    title: str
    module: str  # Of this package. Its `train` runs the task.
    data: str
    epochs: int
    first_rate: float  # Where the tuning begins.
    config: str = ''  # In configs/bccd.
    tuning_seeds: tuple[int, ...] = (0,)
    has_phase: bool = False
    is_loss: bool = False

    @property
    def control(self) -> str:
        """The schedule that is tuned, and that averaging has to beat."""
        return 'longer decay' if self.has_phase else 'decay'

    @property
    def sign(self) -> int:
        return -1 if self.is_loss else 1


_FCOS, _RTMDET = 'fcos_r18.py', 'rtmdet_micro.py'
TASKS = {
    'fcos-bccd': Task('FCOS, BCCD', 'detector', 'bccd', 10, 0.004, _FCOS),
    'fcos-cards': Task('FCOS, cards', 'detector', 'cards', 10, 0.002, _FCOS),
    # From scratch, high rates make some seeds stall, which one seed would not show.
    'rtmdet-bccd': Task('RTMDet, BCCD', 'detector', 'bccd', 20, 0.064, _RTMDET, (0, 1)),
    'rtmdet-phase': Task('RTMDet, BCCD', 'detector', 'bccd', 48, 0.032, _RTMDET, has_phase=True),
    'classifier': Task('ResNet-18 in Lightning', 'classifier', 'cards', 12, 0.002, '', (0, 1)),
    'language': Task('distilgpt2 in the Trainer', 'language_model', '', 2, 0.004, is_loss=True),
}


class Run(NamedTuple):
    task: str
    schedule: str  # 'decay', 'constant', 'longer decay' or 'phase'.
    rate: float  # The decay's peak.
    seed: int
    phase_peak: float = 0

    @property
    def name(self) -> str:
        return '_'.join(map(str, self)).replace(' ', '-')

    @property
    def is_averaged(self) -> bool:
        """Averaging only watches, so the runs that give raw scores alone save its passes."""
        is_phase_or_not_its_control = self.schedule == 'phase' or not TASKS[self.task].has_phase
        return self.seed in SEEDS and is_phase_or_not_its_control


class Score(NamedTuple):
    """One pass over both splits. Only `val` ever chooses anything."""

    weights: str  # 'raw', or an average's prefix.
    step: int
    candidate: str  # The method in words, in a pass of the final search.
    val: float
    test: float


Results = Dict[Run, List[Score]]


def last(scores: list[Score], weights: str = 'raw') -> Score:
    return [each for each in scores if each.weights == weights and not each.candidate][-1]


def tuned_rate(results: Results, task: str) -> float:
    """The rate whose control ends best on val, in the mean over the tuning seeds."""
    settings = TASKS[task]

    def runs(rate: float) -> list[Run]:
        return [Run(task, settings.control, rate, seed) for seed in settings.tuning_seeds]

    rates = sorted({run.rate for run in results if all(r in results for r in runs(run.rate))})
    return max(rates, key=lambda r: settings.sign * mean(last(results[n]).val for n in runs(r)))


def recorded_scores(work_dir: Path, keys: tuple[str, str], scale: float = 1) -> list[Score]:
    """Those of mmavg's record, under the keys of the validation and the test split."""
    rows = map(json.loads, (work_dir / 'mmavg_record.jsonl').read_text().splitlines())
    return [
        Score(
            row['weights'],
            row['step'],
            row['label'] if row['closing'] else '',
            *(round(scale * row['metrics'].get(key, 0), 5) for key in keys),
        )
        for row in rows
        if row['row'] == 'validation'
    ]


def append(path: Path, run: Run, scores: list[Score]) -> None:
    with path.open('a') as stream:
        stream.write(json.dumps({**run._asdict(), 'scores': scores}) + '\n')


def load(path: Path) -> Results:
    rows = map(json.loads, path.read_text().splitlines())
    return {
        Run(*(row[name] for name in Run._fields)): [Score(*each) for each in row['scores']]
        for row in rows
    }
