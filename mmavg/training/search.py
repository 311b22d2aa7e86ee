"""Which candidates to score within a budget, for a run's end, a search and a soup alike."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Callable, Generic, Hashable, NamedTuple, Sequence, TypeVar

from mmavg.workdir.metrics import Criterion, Metrics

T = TypeVar('T', bound=Hashable)
# How far to go beyond the anchors. Further out, a mix is mostly magnified noise.
_NARROWEST, _WIDEST = 0.5, 1.28
_STEP_NARROWER = 1.6
_FINEST_RATIO = 1.15  # Widths closer than this differ by less than a validation set can show.


class Width(NamedTuple):
    sigma_rel: float | None  # None for an average that has no width to choose.
    refreshed: bool = False


@dataclass
class Search(Generic[T]):
    """Scores each candidate once, within a budget.

    Calling it gives a candidate's signed score. When the budget is spent, new ones are the worst.
    """

    budget: int
    score: Callable[[T], Metrics]
    choose: Callable[[Metrics], Criterion | None]
    scores: dict[T, Metrics] = field(default_factory=dict)
    criterion: Criterion | None = None

    @property
    def left(self) -> int:
        return self.budget - len(self.scores)

    def __call__(self, candidate: T) -> float:
        if candidate not in self.scores and self.left > 0:
            self.scores[candidate] = self.score(candidate)
            self.criterion = self.criterion or self.choose(self.scores[candidate])
        metrics = self.scores.get(candidate)
        return self.criterion.signed_score(metrics) if self.criterion else -math.inf

    def insist_on(self, candidate: T) -> float:
        """Score it even if the budget is spent."""
        self.budget += self.left <= 0 and candidate not in self.scores
        return self(candidate)

    def ranking(self) -> list[T]:
        """The best first, and of equal ones the earlier."""
        return sorted(self.scores, key=self, reverse=True)


def pick_width(
    score_of: Callable[[Width], float],
    anchors: Sequence[float],
    can_refresh: bool,
    budget: int,
    alike: float = 0,
) -> Width:
    """Try the anchors, then a refresh of the leader, then ever closer neighbours of the leader.

    Of equal candidates the earlier wins, so the first anchor is the default. If the anchors and
    the first refresh are within the share `alike` of each other, nothing more is tried.
    """
    tried: dict[tuple[float, bool], float] = {}
    narrowest, widest = _NARROWEST * min(anchors), min(_WIDEST * max(anchors), 0.25)

    def attempt(sigma_rel: float, refreshed: bool) -> None:
        if (sigma_rel, refreshed) not in tried and len(tried) < budget:
            tried[sigma_rel, refreshed] = score_of(Width(sigma_rel, refreshed))

    def leader() -> tuple[float, bool]:
        return max(tried, key=tried.__getitem__, default=(anchors[0], False))

    for sigma_rel in anchors:
        attempt(sigma_rel, False)
    best, _ = leader()
    attempt(best, can_refresh)
    scores = list(tried.values()) or [0]
    if math.isfinite(spread := max(scores) - min(scores)) and spread < alike * abs(max(scores)):
        return Width(*leader())
    if can_refresh:
        # A wider average gains more from a refresh, so it may overtake.
        attempt(min((each for each in anchors if each > best), default=best), True)
    count = 0
    while count < len(tried) < budget:
        count, (best, refreshed) = len(tried), leader()
        wider = min((each for each, _ in tried if each > best), default=math.inf)
        narrower = max((each for each, _ in tried if each < best), default=best / _STEP_NARROWER**2)
        for neighbour in (wider, narrower):
            between = float(f'{min(math.sqrt(best * neighbour), widest):.2g}')
            if max(between / best, best / between) > _FINEST_RATIO and between >= narrowest:
                attempt(between, refreshed)
    return Width(*leader())


def greedy_soup(ranked: Sequence[T], score_of: Callable[[tuple[T, ...]], float]) -> tuple[T, ...]:
    """The greedy soup of arXiv 2203.05482: the best first, each kept if it raises the score."""
    soup: tuple[T, ...] = (ranked[0],)
    best = score_of(soup)
    for ingredient in ranked[1:]:
        if (score := score_of((*soup, ingredient))) > best:
            soup, best = (*soup, ingredient), score
    return soup
