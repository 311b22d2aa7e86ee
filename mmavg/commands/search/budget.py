"""Which candidates to score within a budget, for a search and a soup alike."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Callable, Generic, Hashable, Sequence, TypeVar

from mmavg.workdir.metrics import Criterion, Metrics

T = TypeVar('T', bound=Hashable)
# How far to go beyond the anchors. Further out, a mix is mostly magnified noise.
_NARROWEST, _WIDEST = 0.5, 1.28
_STEP_NARROWER = 1.6
_FINEST_RATIO = 1.15  # Widths closer than this differ by less than a validation set can show.


@dataclass
class BudgetedSearch(Generic[T]):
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
        """How many more candidates it may score."""
        return self.budget - len(self.scores)

    def __call__(self, candidate: T) -> float:
        if candidate not in self.scores and self.left > 0:
            self.scores[candidate] = self.score(candidate)
            self.criterion = self.criterion or self.choose(self.scores[candidate])
        metrics = self.scores.get(candidate)
        return self.criterion.signed_score(metrics) if self.criterion else -math.inf

    def insist_on(self, candidate: T) -> float:
        """Score it even if the budget is spent."""
        if self.left <= 0 and candidate not in self.scores:
            self.budget += 1
        return self(candidate)

    def ranking(self) -> list[T]:
        """List the scored candidates, the best first, and of equal ones the earlier."""
        return sorted(self.scores, key=self, reverse=True)


def try_widths(score_of: Callable[[float], float], anchors: Sequence[float], budget: int) -> None:
    """Score the anchors, then ever closer neighbours of the best width, `budget` widths in all.

    Of equal scores the earlier counts as the better.
    """
    scores: dict[float, float] = {}
    narrowest = _NARROWEST * min(anchors)
    widest = min(_WIDEST * max(anchors), 0.25)

    def attempt(width: float) -> None:
        if width not in scores and len(scores) < budget:
            scores[width] = score_of(width)

    for width in anchors:
        attempt(width)
    tried_before = 0
    while tried_before < len(scores) < budget:
        tried_before = len(scores)
        best = max(scores, key=scores.__getitem__)
        wider = min((each for each in scores if each > best), default=math.inf)
        narrower = max((each for each in scores if each < best), default=best / _STEP_NARROWER**2)
        for neighbour in (wider, narrower):
            between = float(f'{min(math.sqrt(best * neighbour), widest):.2g}')
            if max(between / best, best / between) > _FINEST_RATIO and between >= narrowest:
                attempt(between)


def greedy_soup(ranked: Sequence[T], score_of: Callable[[tuple[T, ...]], float]) -> tuple[T, ...]:
    """Make the greedy soup of arXiv 2203.05482: each ingredient stays if it raises the score."""
    soup: tuple[T, ...] = (ranked[0],)
    best = score_of(soup)
    for ingredient in ranked[1:]:
        if (score := score_of((*soup, ingredient))) > best:
            soup, best = (*soup, ingredient), score
    return soup
