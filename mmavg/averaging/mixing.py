"""Rebuilding a power EMA of any width from stored ones (arXiv 2312.02696, appendix C)."""

from __future__ import annotations

from typing import AbstractSet, Iterable, Mapping, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor

from mmavg.averaging.methods import power_exponent
from mmavg.averaging.store import is_float


class Profile(NamedTuple):
    """The weight `(g+1) t^g / time^(g+1)` that a power EMA at `time` gives to each moment t."""

    time: float
    sigma_rel: float

    @property
    def mean_time(self) -> float:
        """The centre of its weights in time."""
        gamma = power_exponent(self.sigma_rel)
        return self.time * (gamma + 1) / (gamma + 2)


def _inner_products(rows: Sequence[Profile], columns: Sequence[Profile]) -> np.ndarray:
    """Return the integral of the product of two profiles, for every pair."""
    ta, ga = np.array([(p.time, power_exponent(p.sigma_rel)) for p in rows]).T[:, :, None]
    tb, gb = np.array([(p.time, power_exponent(p.sigma_rel)) for p in columns]).T[:, None, :]
    # Only the ratio of the times is raised to a power, since t^g would overflow.
    overlap = (ta / tb) ** np.where(ta < tb, gb, -ga)
    return (ga + 1) * (gb + 1) * overlap / ((ga + gb + 1) * np.maximum(ta, tb))


def mixing_shares(stored: Sequence[Profile], wanted: Profile) -> list[float]:
    """Return the least-squares shares of `stored` for `wanted`, with its total and its mean time.

    The paper fixes only the total. From few profiles, its mix then lags behind a model that
    still improves by as much as a profile of half or of four times the width would.
    """
    stored = [Profile(each.time / wanted.time, each.sigma_rel) for each in stored]
    wanted = Profile(1, wanted.sigma_rel)
    moments = np.array([[1, each.mean_time] for each in stored])
    system = np.block([[_inner_products(stored, stored), moments], [moments.T, np.zeros((2, 2))]])
    target = np.array([*_inner_products(stored, [wanted])[:, 0], 1, wanted.mean_time])
    # Near-equal profiles would get huge shares of opposite signs, which magnify rounding.
    shares = np.linalg.lstsq(system, target, rcond=1e-8)[0][:-2]
    return (shares / shares.sum()).tolist()


def mixed(
    base: Mapping[str, Tensor],
    others: Iterable[tuple[Mapping[str, Tensor], float]],
    copied: AbstractSet[str],
) -> dict[str, Tensor]:
    """Return the others times their shares, and `base` times the rest.

    `copied` are those of `base`.
    """
    totals = {n: t.clone() for n, t in base.items() if n not in copied and is_float(t)}
    for tensors, share in others:
        for name, total in totals.items():  # As offsets, so that constants stay exact.
            total.add_(tensors.get(name, base[name]) - base[name], alpha=share)
    variances = [name for name in totals if name.endswith('running_var')]
    for name in variances:
        # Negative shares can push a variance below zero.
        totals[name] = torch.where(totals[name] > 0, totals[name], base[name])
    return {**base, **totals}
