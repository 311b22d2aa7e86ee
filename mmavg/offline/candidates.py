"""What a search scores, and in which order, within a budget."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import Callable, Mapping, Sequence

from mmavg.averaging.methods import Power, Uniform
from mmavg.offline.average import STOCK, Average, Reader, average_files, average_from_state
from mmavg.offline.selection import step_of

_SIGMA_RELS = (0.1, 0.05, 0.15, 0.2, 0.25)


@dataclass(frozen=True)
class Candidate:
    kind: str  # 'single', 'last', 'power', 'soup' or 'stock'
    paths: tuple[Path, ...]
    sigma_rel: float | None = None

    @property
    def name(self) -> str:
        newest, count = self.paths[-1].name, len(self.paths)
        return {
            'single': newest,
            'last': f'mean of the last {count}',
            'power': f'power EMA, sigma_rel {self.sigma_rel}',
            'soup': 'soup of ' + ', '.join(str(step_of(path)) for path in self.paths),
            'stock': f'stock EMA in {newest}',
        }[self.kind]

    @property
    def window(self) -> float:
        """The number of checkpoints whose equal mean has the same spread in time."""
        if self.sigma_rel is None:
            return len(self.paths)
        return max(1.0, math.sqrt(12) * self.sigma_rel * len(self.paths))

    def build(self, read: Reader, trust: bool) -> Average:
        if self.kind == 'stock':
            return average_from_state(self.paths[-1], STOCK, trust)
        method = Uniform() if self.sigma_rel is None else Power(self.sigma_rel)
        return average_files(self.paths, method, read)


def _profiles(paths: tuple[Path, ...]) -> list[Candidate]:
    """Last-k means and power EMAs, the most promising first."""
    sizes = {factor << shift for factor in (2, 3) for shift in range(len(paths).bit_length())}
    sizes = {k for k in (*sizes, len(paths)) if 2 <= k <= len(paths)}
    by_promise = sorted(sizes, key=lambda k: (abs(math.log(k / 6)), k))
    means = [Candidate('last', paths[-k:]) for k in by_promise]
    powers = [Candidate('power', paths, sigma_rel) for sigma_rel in _SIGMA_RELS if len(paths) > 2]
    return [each for each in chain(*zip_longest(means, powers)) if each is not None]


def explore(
    checkpoints: Sequence[Path],
    logged_merits: Mapping[int, float],
    has_stock_ema: bool,
    budget: int,
    merit_of: Callable[[Candidate], float],
) -> None:
    """Call `merit_of` for at most `budget` distinct candidates."""
    merits: dict[object, float] = {}

    def try_out(candidate: Candidate) -> float:
        key = (candidate.paths, candidate.sigma_rel, candidate.kind == 'stock')
        if key not in merits and len(merits) < budget:
            merits[key] = merit_of(candidate)
        return merits.get(key, -math.inf)

    paths = tuple(checkpoints)
    singles = {paths[-1]: try_out(Candidate('single', paths[-1:]))}
    if has_stock_ema:
        try_out(Candidate('stock', paths[-1:]))
    profiles = _profiles(paths)
    for candidate in profiles[: math.ceil((budget - len(merits)) * 2 / 3)]:
        try_out(candidate)

    # Half of the rest ranks single checkpoints, and half tries them in the soup.
    others = sorted(paths[-2::-1], key=lambda path: -logged_merits.get(step_of(path), -math.inf))
    for path in others[: math.ceil((budget - len(merits)) / 2)]:
        singles[path] = try_out(Candidate('single', (path,)))

    # The greedy soup of arXiv 2203.05482: best first, each kept unless it lowers the score.
    best, *ranked = sorted(singles, key=singles.__getitem__, reverse=True)
    soup: tuple[Path, ...] = (best,)
    soup_merit = singles[best]
    for path in ranked:
        trial = tuple(sorted((*soup, path), key=step_of))
        if (merit := try_out(Candidate('soup', trial))) >= soup_merit:
            soup, soup_merit = trial, merit

    for candidate in (*profiles, *(Candidate('single', (path,)) for path in others)):
        try_out(candidate)
