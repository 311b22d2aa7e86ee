"""What a hook asks of the session, with its arguments resolved against the run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from mmengine.runner import Runner

from mmavg.hooks.track import Track
from mmavg.record.metrics import Wanted


class StockAdoption(NamedTuple):
    """How to go on from the average in a stock EMAHook's checkpoint."""

    iterations_per_sample: int
    strict: bool


@dataclass(frozen=True)
class Plan:
    name: str
    prefix: str
    track: Track
    wanted: Wanted
    scores: bool = True
    keeps_best: bool = True
    max_keep: int = -1
    update_bn: int = 0
    write_back: bool = False
    reset_optimizer: bool = False
    budget: int = 0  # Of closing passes, for a `WidthsTrack`.
    adoption: StockAdoption | None = None

    def log(self, runner: Runner, message: str, level: str = 'info') -> None:
        getattr(runner.logger, level)(f'{self.name} ({self.prefix}): {message}')
