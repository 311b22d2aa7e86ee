"""The study's scores, and its rows as they are stored."""

from __future__ import annotations

import json
from pathlib import Path
from statistics import mean
from typing import Dict, List, NamedTuple

from study.design import TASKS, Run, tuning_runs

AUTOMATIC = 'auto_'  # The prefix that the study gives to the averages of `--average`.


class Score(NamedTuple):
    """One pass over both splits. Only `val` ever chooses anything."""

    weights: str  # 'raw', or an average's prefix.
    step: int
    candidate: str  # The method in words, in a pass of the final search.
    val: float
    test: float


Results = Dict[Run, List[Score]]


def curve(scores: list[Score], weights: str = 'raw') -> list[Score]:
    """List the regular validations of the raw weights or of one average."""
    return [each for each in scores if each.weights == weights and not each.candidate]


def last(scores: list[Score], weights: str = 'raw') -> Score:
    """Find the last regular validation of the raw weights or of one average."""
    return curve(scores, weights)[-1]


def named(scores: list[Score], sign: int = 1) -> Score:
    """Find the checkpoint that `--average` names, which has the best validation score."""
    # Some stored runs tried more candidates than the other two widths and one refresh.
    searched = [each for each in scores if each.weights == AUTOMATIC and each.candidate]
    refreshed = [each for each in searched if each.candidate.endswith('refreshed')]
    # The raw weights win a tie. Of equal raw scores the later is named, of averages the earlier.
    raw = curve(scores)[::-1]
    candidates = [*raw, *curve(scores, AUTOMATIC), *searched[:2], *refreshed[:1]]
    return max(candidates, key=lambda each: sign * each.val)


def tuned_rate(results: Results, task: str) -> float:
    """Find the peak whose decay ends best on val, in the mean over the tuning seeds."""
    scores = {}
    for rate in sorted({run.rate for run in results}):
        runs = tuning_runs(task, rate)
        if all(run in results for run in runs):
            scores[rate] = TASKS[task].sign * mean(last(results[run]).val for run in runs)
    return max(scores, key=lambda rate: scores[rate])


def recorded_scores(work_dir: Path, keys: tuple[str, str], scale: float = 1) -> list[Score]:
    """Read the scores in mmavg's record, given the keys of the validation and the test split."""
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
    """Store a run that has ended."""
    with path.open('a') as stream:
        stream.write(json.dumps({**run._asdict(), 'scores': scores}) + '\n')


def load(path: Path) -> Results:
    """Read all stored runs."""
    rows = map(json.loads, path.read_text().splitlines())
    return {
        Run(*(row[name] for name in Run._fields)): [Score(*each) for each in row['scores']]
        for row in rows
    }
