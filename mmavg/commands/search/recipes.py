"""What a search scores, and in which order, within a budget."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Sequence

from mmavg.averaging.methods import Power, Uniform
from mmavg.checkpoint.format import REFRESHED
from mmavg.commands.combining import OF_MMENGINE, Average, average_files, average_from_state
from mmavg.commands.rebuilding import Stored, rebuild
from mmavg.commands.search.budget import BudgetedSearch, greedy_soup, try_widths
from mmavg.commands.selection import known_step_of
from mmavg.commands.sources import Reader

_WIDTHS_OF_CHECKPOINTS = (0.1, 0.05, 0.2)


@dataclass(frozen=True)
class Recipe:
    """How to make one of a search's candidates from saved checkpoints."""

    kind: str  # 'single', 'last', 'power', 'rebuilt', 'soup', 'stock' or 'runs'
    paths: tuple[Path, ...]
    sigma_rel: float | None = None
    refresh: int = 0  # Batches for BatchNorm, beyond what was asked for all.

    @property
    def name(self) -> str:
        """What the tables call it."""
        if self.refresh:
            return replace(self, refresh=0).name + REFRESHED
        if self.kind == 'runs':
            return ' + '.join(map(str, self.paths))
        newest, count = self.paths[-1].name, len(self.paths)
        return {
            'single': newest,
            'last': f'mean of the last {count}',
            'power': f'power EMA, sigma_rel {self.sigma_rel}',
            'rebuilt': f'power EMA, sigma_rel {self.sigma_rel}, from the stored averages',
            'soup': 'soup of ' + ', '.join(str(known_step_of(path)) for path in self.paths),
            'stock': f"the trainer's EMA in {newest}",
        }[self.kind]

    @property
    def is_one_file(self) -> bool:
        """Whether it is weights as they were saved, and no new average."""
        return len(self.paths) == 1 and self.kind != 'rebuilt'

    @property
    def label(self) -> str:
        """What a file with one file's weights says of them."""
        kind = {'single': 'raw weights of ', 'runs': 'weights of '}.get(self.kind, '')
        return kind + self.name

    @property
    def step(self) -> int:
        """The step of its newest checkpoint."""
        return 0 if self.kind == 'runs' else known_step_of(self.paths[-1])

    def build(self, read: Reader, stored: Sequence[Stored], trust: bool) -> Average:
        """Make its weights."""
        if self.kind == 'rebuilt' and self.sigma_rel:
            return rebuild(stored, self.sigma_rel, trust)
        if self.kind == 'stock':
            return average_from_state(self.paths[-1], OF_MMENGINE, trust)
        method = Uniform() if self.sigma_rel is None else Power(self.sigma_rel)
        return average_files(self.paths, method, read)


def _means(paths: tuple[Path, ...]) -> list[Recipe]:
    """List the means of the last k checkpoints, the most promising first."""
    sizes = {factor << shift for factor in (2, 3) for shift in range(len(paths).bit_length())}
    sizes = {k for k in (*sizes, len(paths)) if 2 <= k <= len(paths)}
    by_promise = sorted(sizes, key=lambda k: (abs(math.log(k / 6)), k))
    return [Recipe('last', paths[-k:]) for k in by_promise]


def explore(
    paths: tuple[Path, ...],
    by_logged_score: Sequence[Path],
    stored_widths: Sequence[float],
    has_own_ema: bool,
    search: BudgetedSearch[Recipe],
) -> None:
    """Try candidates until the budget of `search` is spent."""
    means = _means(paths)

    def mean_of(chosen: tuple[Path, ...]) -> float:
        chosen = tuple(sorted(chosen, key=known_step_of))
        fresh = Recipe('soup' if len(chosen) > 1 else 'single', chosen)
        return search(next((each for each in means if each.paths == chosen), fresh))

    # The baseline comes first: the last checkpoint, and the one with the best logged score.
    baseline = (paths[-1], *by_logged_score[:1])
    singles = {path: search.insist_on(Recipe('single', (path,))) for path in baseline}
    if has_own_ema:
        for path in baseline:
            search.insist_on(Recipe('stock', (path,)))
    third = math.ceil(search.left / 3)
    if stored_widths or len(paths) > 2:
        kind = 'rebuilt' if stored_widths else 'power'
        anchors = stored_widths or _WIDTHS_OF_CHECKPOINTS
        try_widths(lambda width: search(Recipe(kind, paths, width)), anchors, third)
    for recipe in means[:third]:
        search(recipe)

    # Half of the rest ranks single checkpoints, and half tries them in the soup.
    others = [path for path in dict.fromkeys((*by_logged_score, *paths[::-1])) if path != paths[-1]]
    for path in others[: math.ceil(search.left / 2)]:
        singles[path] = mean_of((path,))
    greedy_soup(sorted(singles, key=singles.__getitem__, reverse=True), mean_of)
    for chosen in (*(each.paths for each in means), *((path,) for path in others)):
        mean_of(chosen)


def explore_runs(paths: Sequence[Path], search: BudgetedSearch[Recipe]) -> None:
    """Score each run's file, and then a greedy soup of them."""

    def mean_of(chosen: tuple[Path, ...]) -> float:
        return search(Recipe('runs', chosen))

    greedy_soup(sorted(paths, key=lambda path: mean_of((path,)), reverse=True), mean_of)
