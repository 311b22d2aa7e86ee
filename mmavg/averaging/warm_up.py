"""MMEngine's and MMDetection's two EMAs whose momentum starts high and falls to its setting.

Both count every iteration, sampled or not, hence `interval`.
"""

from __future__ import annotations

import math

from mmavg.averaging.methods import Exponential
from mmavg.errors import check_between


class _WarmUp(Exponential):
    def __init__(self, momentum: float, gamma: float, interval: int) -> None:
        super().__init__(momentum)
        self.gamma = check_between('gamma', gamma, 0)
        self.interval = interval


class MomentumAnnealing(_WarmUp):
    def weight(self, n_averaged: int) -> float:
        return max(self.momentum, self.gamma / (self.gamma + n_averaged * self.interval))


class ExpMomentum(_WarmUp):
    def weight(self, n_averaged: int) -> float:
        decay = math.exp(-(1 + n_averaged * self.interval) / self.gamma)
        return self.momentum + (1 - self.momentum) * decay
