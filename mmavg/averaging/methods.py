"""Averaging methods that keep nothing but the average: each gives a new sample's weight."""

from __future__ import annotations

import math
from fractions import Fraction
from functools import lru_cache
from typing import Any, Callable, List, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from mmavg.averaging.store import Store
from mmavg.utils.errors import InputError, check_between, check_bool

AvgFn = Callable[[Tensor, Tensor, Tensor], Tensor]
MultiAvgFn = Callable[[List[Tensor], List[Tensor], Tensor], None]


class Method:
    """How samples of the weights make an average.

    A subclass defines `weight`. Its public attributes are stored as its settings, and are compared
    on a resume.

    Examples:
        This method weighs the samples 1, 2, 3 and so on.

        >>> class Linear(mmavg.Method):
        ...     def weight(self, n_averaged):
        ...         return 2 / (n_averaged + 2)
        >>> layer = torch.nn.Linear(1, 1, bias=False)
        >>> averaged = mmavg.AveragedModel(layer, method=Linear())
        >>> for value in (3, 6):
        ...     _ = layer.weight.data.fill_(value)
        ...     averaged.update_parameters(layer)
        >>> averaged.module.weight.item()
        5.0
    """

    # Its setting in the user's words, such as 'decay 0.9', where the stored one reads otherwise.
    _given_as = ''

    @property
    def given_as(self) -> str:
        """The setting as the user wrote it, if that differs from what `describe` gives."""
        return self._given_as

    @property
    def n_snapshots(self) -> int:
        """How many samples it keeps beside the average. With any, it forgets a bad one in time."""
        return 0

    @property
    def snapshots(self) -> list[dict[str, Tensor]]:
        """The samples that it keeps beside the average, oldest first."""
        return []

    def restore(self, snapshots: Sequence[Mapping[str, Tensor]], n_averaged: int) -> None:
        """Take back the `snapshots` of a saved average of `n_averaged` samples."""
        pass

    def unshared(self) -> Method:
        """Return an instance that one more average can use."""
        return self

    def weight(self, n_averaged: int) -> float:
        """Return the share of the next sample, after at least one earlier sample."""
        raise NotImplementedError

    def update(self, store: Store, n_averaged: int) -> None:
        """Move the average in `store`, of `n_averaged` samples, towards the model's weights."""
        if n_averaged == 0:
            store.pull(averaged=True)
        else:
            store.lerp(self.weight(n_averaged))

    def describe(self) -> dict[str, Any]:
        """Return the name and the settings, as plain values."""
        settings = {key: value for key, value in vars(self).items() if not key.startswith('_')}
        return {'name': type(self).__name__, **settings}

    def __repr__(self) -> str:
        return format_method(self.describe())


def format_method(description: Mapping[str, Any]) -> str:
    """Write a method's description as its constructor's call."""
    settings = (
        f'{key}={value:g}' if isinstance(value, float) else f'{key}={value}'
        for key, value in description.items()
        if key != 'name'
    )
    return f'{description["name"]}({", ".join(settings)})'


def method_in_words(
    description: Mapping[str, Any], samples: int | None = None, given_as: str = ''
) -> str:
    """Put a method's description into words, such as `mean of 3 samples`.

    Without a count of `samples`, the words say what the method will do.
    """
    name = description['name']
    if name == 'Power':
        return f'power EMA of width {description["sigma_rel"]:g}'
    if name == 'Window':
        return f'mean of the latest {min(description["k"], samples or math.inf)} samples'
    if name in ('Uniform', 'Weighted'):
        mean = 'mean' if name == 'Uniform' else 'weighted mean'
        return f'{mean} of {samples or "all"} sample{"" if samples == 1 else "s"}'
    if name == 'StockEMA':
        return "average of MMEngine's EMAHook"
    if name == 'TrainerEMA':
        return "trainer's own EMA"
    if name in ('Exponential', 'MomentumAnnealing', 'ExpMomentum'):
        warm_up = ' and a warm-up' if {'gamma', 'warmup'} & description.keys() else ''
        setting = given_as or f'momentum {description["momentum"]:g}'
        return f'EMA with {setting}{warm_up}'
    settings = [f'{key} {value}' for key, value in description.items() if key != 'name']
    return f'{name} average' + (f' with {", ".join(settings)}' if settings else '')


class Uniform(Method):
    """The equal mean of all samples (SWA, arXiv 1803.05407).

    Examples:
        The mean of 1, 2, 3 and 4:

        >>> layer = torch.nn.Linear(1, 1, bias=False)
        >>> averaged = mmavg.AveragedModel(layer, method=mmavg.Uniform())
        >>> for value in (1, 2, 3, 4):
        ...     _ = layer.weight.data.fill_(value)
        ...     averaged.update_parameters(layer)
        >>> round(averaged.module.weight.item(), 2)
        2.5
    """

    def weight(self, n_averaged: int) -> float:
        """Give the new sample the same share as each earlier one."""
        return 1 / (n_averaged + 1)


class Exponential(Method):
    """An exponential moving average. Give either `momentum` or `decay`.

    Args:
        momentum: The new sample's weight, as in MMEngine, such as 0.001.
        decay: The old average's weight, as in timm and diffusers, such as 0.999.
        warmup: After n samples the decay is at most `(1 + n) / (10 + n)`, as in diffusers'
            `EMAModel`. The first weights then fade quickly, however slow the EMA is later.

    Examples:
        Each sample moves the average half of the way:

        >>> layer = torch.nn.Linear(1, 1, bias=False)
        >>> averaged = mmavg.AveragedModel(layer, method=mmavg.Exponential(decay=0.5))
        >>> for value in (1, 2, 3, 4):
        ...     _ = layer.weight.data.fill_(value)
        ...     averaged.update_parameters(layer)
        >>> round(averaged.module.weight.item(), 2)
        3.12
    """

    warmup = False

    def __init__(
        self, momentum: float | None = None, *, decay: float | None = None, warmup: bool = False
    ) -> None:
        if (momentum is None) == (decay is None):
            raise InputError('Give Exponential either decay, as 0.999, or momentum, as 0.001.')
        if decay is not None:  # By its decimal digits, so that both spellings are one setting.
            momentum = float(1 - Fraction(str(check_between('decay', decay, 0, 1))))
            self._given_as = f'decay {decay}'
        self.momentum = check_between('momentum', momentum, 0, 1)
        if check_bool('warmup', warmup):  # Otherwise it is no stored setting.
            self.warmup = True

    def set_half_life(self, half_life: float, spacing: int) -> None:
        """Set the momentum that halves a sample's weight in `half_life` iterations.

        `spacing` is the number of iterations between two samples.
        """
        momentum = -math.expm1(-math.log(2) * spacing / half_life)
        self.momentum = min(momentum, 1 - 1e-12)
        self._given_as = f'half-life {half_life:g}'

    def weight(self, n_averaged: int) -> float:
        """Give the new sample the momentum as its share, or more during a warm-up."""
        if self.warmup:
            return max(self.momentum, 9 / (10 + n_averaged))
        return self.momentum


class Power(Method):
    """The power-function EMA of arXiv 2312.02696, whose window grows with the run.

    `sigma_rel` is the window's standard deviation as a share of the samples so far.

    Sample t has the weight `1 - (1 - 1/t)^(g+1)`, where `sigma_rel^2 = (g+1) / ((g+2)^2 (g+3))`.

    Examples:
        The latest of 1, 2, 3 and 4 weighs most:

        >>> layer = torch.nn.Linear(1, 1, bias=False)
        >>> averaged = mmavg.AveragedModel(layer, method=mmavg.Power(sigma_rel=0.2))
        >>> for value in (1, 2, 3, 4):
        ...     _ = layer.weight.data.fill_(value)
        ...     averaged.update_parameters(layer)
        >>> round(averaged.module.weight.item(), 2)
        3.4
    """

    def __init__(self, sigma_rel: float) -> None:
        # A uniform mean, the widest profile, has the deviation 1 / sqrt(12).
        self.sigma_rel = check_between('sigma_rel', sigma_rel, 1e-9, 12**-0.5)
        self._gamma = power_exponent(self.sigma_rel)

    @property
    def gamma(self) -> float:
        """The exponent of its profile."""
        return self._gamma

    def weight(self, n_averaged: int) -> float:
        """Give the new sample the share of one step among those so far."""
        return self.weight_between(n_averaged, n_averaged + 1)

    def weight_between(self, previous: int, now: int) -> float:
        """Return the share of a sample that stands for the time from `previous` to `now`."""
        # 1 - (previous/now)^(g+1), in a form that keeps its digits when the two are close.
        return -math.expm1((self._gamma + 1) * math.log1p((previous - now) / now))


@lru_cache(maxsize=None)
def power_exponent(sigma_rel: float) -> float:
    """Solve sigma_rel^2 = (g+1) / ((g+2)^2 (g+3)) for g >= 0, which is a cubic equation."""
    inverse = sigma_rel**-2
    return float(np.roots([1, 7, 16 - inverse, 12 - inverse]).real.max())


class Weighted(Method):
    """The mean with one given positive weight for each sample."""

    def __init__(self, weights: Sequence[float]) -> None:
        self.weights = [check_between('Each weight', weight, 0) for weight in weights]

    def weight(self, n_averaged: int) -> float:
        """Give the new sample its weight's share of the weights so far."""
        so_far = self.weights[: n_averaged + 1]
        largest = max(so_far)  # Scaled by it, the sum cannot overflow.
        return so_far[-1] / largest / math.fsum(weight / largest for weight in so_far)


class Batched(Method):
    """A user's `multi_avg_fn`."""

    def __init__(self, multi_avg_fn: MultiAvgFn) -> None:
        self._multi_avg_fn = multi_avg_fn

    def update(self, store: Store, n_averaged: int) -> None:
        """Copy the first sample, and call the user's function for the later ones."""
        if n_averaged == 0:
            store.pull(averaged=True)
            return
        for averages, currents in store.pairs():
            count = torch.full((), n_averaged, device=averages[0].device)
            self._apply(averages, currents, count)

    def _apply(self, averages: list[Tensor], currents: list[Tensor], count: Tensor) -> None:
        self._multi_avg_fn(averages, currents, count)


class PerTensor(Batched):
    """A user's `avg_fn`."""

    def __init__(self, avg_fn: AvgFn) -> None:
        self._avg_fn = avg_fn

    def _apply(self, averages: list[Tensor], currents: list[Tensor], count: Tensor) -> None:
        for average, current in zip(averages, currents):
            average.copy_(self._avg_fn(average, current, count))


class WarmUp(Exponential):
    """MMEngine's and MMDetection's EMAs whose momentum starts high and falls to its setting.

    Both count every iteration, sampled or not, hence `interval`.
    """

    def __init__(self, momentum: float, gamma: float, interval: int) -> None:
        super().__init__(momentum)
        self.gamma = check_between('gamma', gamma, 0)
        self.interval = interval


class MomentumAnnealing(WarmUp):
    """MMEngine's `MomentumAnnealingEMA`."""

    def weight(self, n_averaged: int) -> float:
        """Give the new sample a share that falls as 1 / t, down to the momentum."""
        return max(self.momentum, self.gamma / (self.gamma + n_averaged * self.interval))


class ExpMomentum(WarmUp):
    """MMDetection's `ExpMomentumEMA`."""

    def weight(self, n_averaged: int) -> float:
        """Give the new sample a share that falls exponentially to the momentum."""
        decay = math.exp(-(1 + n_averaged * self.interval) / self.gamma)
        return self.momentum + (1 - self.momentum) * decay
