"""Which candidates to score, within a budget. The hook and the commands share this."""

from __future__ import annotations

import math
from typing import Callable, Generic, Hashable, NamedTuple, Sequence, TypeVar

T = TypeVar('T', bound=Hashable)
# How far to go beyond the anchors. Further out, a mix is mostly magnified noise.
_NARROWEST, _WIDEST = 0.5, 1.28
_STEP_OUTWARD = 1.6
_FINEST_RATIO = 1.15  # Widths closer than this differ by less than a validation set can show.


class Width(NamedTuple):
    sigma_rel: float
    refreshed: bool = False


class Trials(Generic[T]):
    """Scores each candidate once. When the budget is spent, the others count as the worst."""

    def __init__(self, budget: int, merit_of: Callable[[T], float]) -> None:
        self.budget = budget
        self.merits: dict[T, float] = {}
        self._merit_of = merit_of

    @property
    def left(self) -> int:
        return self.budget - len(self.merits)

    def __call__(self, candidate: T) -> float:
        if candidate not in self.merits and self.left > 0:
            self.merits[candidate] = self._merit_of(candidate)
        return self.merits.get(candidate, -math.inf)


def pick_width(
    merit_of: Callable[[Width], float], anchors: Sequence[float], can_refresh: bool, budget: int
) -> Width:
    """Try the anchors, then a refresh of the leader, then ever closer neighbours of the leader.

    Of equal candidates the earlier wins, so the first anchor is the default.
    """
    trials = Trials(budget, merit_of)
    narrowest, widest = _NARROWEST * min(anchors), min(_WIDEST * max(anchors), 0.25)

    def leader() -> Width:
        return max(trials.merits, key=trials.merits.__getitem__, default=Width(anchors[0]))

    for sigma_rel in anchors:
        trials(Width(sigma_rel))
    if can_refresh:
        best = leader().sigma_rel
        trials(Width(best, refreshed=True))
        # A wider average gains more from a refresh, so it may overtake.
        trials(Width(min((each for each in anchors if each > best), default=best), refreshed=True))
    while trials.left > 0:
        left, (best, refreshed) = trials.left, leader()
        tried = [each.sigma_rel for each in trials.merits]
        wider = min((each for each in tried if each > best), default=best * _STEP_OUTWARD**2)
        narrower = max((each for each in tried if each < best), default=best / _STEP_OUTWARD**2)
        for neighbour in (wider, narrower):
            between = float(f'{min(math.sqrt(best * neighbour), widest):.2g}')
            is_new = max(between / best, best / between) > _FINEST_RATIO
            if is_new and between >= narrowest:
                trials(Width(between, refreshed))
        if trials.left == left:
            break
    return leader()


def greedy_soup(ranked: Sequence[T], merit_of: Callable[[tuple[T, ...]], float]) -> tuple[T, ...]:
    """The greedy soup of arXiv 2203.05482: the best first, each kept if it raises the score."""
    soup: tuple[T, ...] = (ranked[0],)
    best = merit_of(soup)
    for ingredient in ranked[1:]:
        if (merit := merit_of((*soup, ingredient))) > best:
            soup, best = (*soup, ingredient), merit
    return soup
