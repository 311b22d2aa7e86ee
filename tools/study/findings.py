"""What the stored runs say. Each figure is a list of test scores, with one for each seed."""

from __future__ import annotations

from statistics import mean
from typing import Sequence

from study.design import (
    DEFAULT_PEAKS,
    FRESH_SEEDS,
    LONGEST_EPOCHS,
    PHASE_EPOCHS,
    SEEDS,
    SHORT_DETECTORS,
    TASKS,
    UNTUNED_DETECTOR,
    Run,
)
from study.results import AUTOMATIC, Results, Score, curve, last, named, tuned_rate


def minus(scores: Sequence[float], others: Sequence[float]) -> list[float]:
    """Subtract the scores of the same seeds."""
    return [one - other for one, other in zip(scores, others)]


class Findings:
    """Looks up the runs of each question, and takes their scores."""

    def __init__(self, results: Results) -> None:
        self.results = results

    def runs(
        self,
        task: str,
        schedule: str,
        *,
        epochs: int | None = None,
        rate_factor: float = 1,
        phase_peak: float = 0,
        seeds: Sequence[int] = SEEDS,
    ) -> list[list[Score]]:
        """Find one run for each seed, by default with the task's tuned peak and its length."""
        rate = rate_factor * tuned_rate(self.results, task)
        epochs = epochs or TASKS[task].epochs
        return [self.results[Run(task, schedule, rate, epochs, s, phase_peak)] for s in seeds]

    def raw(self, task: str, schedule: str) -> list[float]:
        """Give the scores of the last raw weights."""
        return _last_scores(self.runs(task, schedule))

    def hook_gains(
        self, hook: str, schedule: str, tasks: Sequence[str] = SHORT_DETECTORS
    ) -> list[float]:
        """Give the gains of a hook's last average over the same run's last raw weights."""
        runs = [scores for task in tasks for scores in self.runs(task, schedule)]
        return minus(_last_scores(runs, f'{hook.lower()}_'), _last_scores(runs))

    def gains_over_the_decay(self, schedule: str, tasks: Sequence[str]) -> list[float]:
        """Give the gains of the checkpoint that `--average` names over the tuned decay."""
        gains = []
        for task in tasks:
            best = [named(scores, TASKS[task].sign).test for scores in self.runs(task, schedule)]
            gains += minus(best, self.raw(task, 'decay'))
        return gains

    def held_runs(self, task: str) -> list[list[Score]]:
        """Find the runs at a constant rate that are scored at every length."""
        return self.runs(task, 'constant', epochs=LONGEST_EPOCHS[task], seeds=FRESH_SEEDS)

    def held_at(self, task: str, epoch: int, weights: str = AUTOMATIC) -> list[float]:
        """Give the scores that those runs had after an epoch."""
        curves = [curve(scores, weights) for scores in self.held_runs(task)]
        return [score.test for scores in curves for score in scores if score.step == epoch]

    def decay_of(self, task: str, epochs: int) -> list[float]:
        """Give the scores of separate decays of that length."""
        return _last_scores(self.runs(task, 'decay', epochs=epochs, seeds=FRESH_SEEDS))

    def epochs_to_the_raw_best(self, task: str, length: int) -> list[tuple[int, int]]:
        """Give the epoch of the best raw score, and the first at which the average had as much.

        Only the raw scores of the first `length` epochs count.
        """
        epochs = []
        for scores in self.held_runs(task):
            raw = [each for each in curve(scores) if each.step <= length]
            best = max(raw, key=lambda score: score.test)
            reached = [each.step for each in curve(scores, AUTOMATIC) if each.test >= best.test]
            epochs.append((best.step, reached[0]))
        return epochs

    def untuned(self, schedule: str, rate_factor: float) -> list[float]:
        """Give the last raw scores at a multiple of the tuned peak."""
        return _last_scores(self._untuned_runs(schedule, rate_factor))

    def untuned_and_averaged(self, rate_factor: float) -> list[float]:
        """Give the scores of the checkpoint that `--hold-lr` names at that multiple."""
        return [named(scores).test for scores in self._untuned_runs('constant', rate_factor)]

    def _untuned_runs(self, schedule: str, rate_factor: float) -> list[list[Score]]:
        return self.runs(UNTUNED_DETECTOR, schedule, rate_factor=rate_factor, seeds=FRESH_SEEDS)

    def phase(self, task: str, peak: float, weights: str = 'swa_') -> list[float]:
        """Give the scores at the end of an SWA phase."""
        return _last_scores(self.runs(task, 'phase', phase_peak=peak), weights)

    def default_phase_gains(self) -> list[float]:
        """Give the gains of the SWA phase over its start, with each optimizer's default peak."""
        gains = []
        for task, peak in DEFAULT_PEAKS.items():
            gains += minus(self.phase(task, peak), self.raw(task, 'decay'))
        return gains

    def phase_on_val(self, task: str, peak: float) -> float:
        """Give the mean validation score of an SWA phase's average, which may choose the peak."""
        runs = self.runs(task, 'phase', phase_peak=peak)
        return mean(last(scores, 'swa_').val for scores in runs)

    def longer_decay(self, task: str) -> list[float]:
        """Give the scores of a decay that is as long as the task's and its SWA phase together."""
        return _last_scores(self.runs(task, 'decay', epochs=TASKS[task].epochs + PHASE_EPOCHS))


def _last_scores(runs: Sequence[list[Score]], weights: str = 'raw') -> list[float]:
    return [last(scores, weights).test for scores in runs]
