"""The metric that ranks a run's files."""

from __future__ import annotations

from typing import Callable, Sequence

from mmavg.utils.errors import InputError
from mmavg.workdir.metrics import (
    AUTO,
    Criterion,
    Metrics,
    Preference,
    choose_criterion,
    merged,
    usable_keys,
)


class MetricChoice:
    """Chooses the metric from the first scores, and again only if a validation brings a new key.

    Args:
        configured: What the run's settings prefer. It gives way if no score fits it.
        asked: What the user gave for each average that keeps a best file. A score must fit it.
        option_names: What the user calls the key and its direction, for messages.
        warn: Is told, once, of a key that had to give way.
    """

    def __init__(
        self,
        configured: Preference,
        asked: Sequence[Preference],
        option_names: tuple[str, str],
        warn: Callable[[str], object],
    ) -> None:
        self.error: InputError | None = None  # Why no metric can rank an average's files.
        self._configured = configured
        self._asked = asked
        self._option_names = option_names
        self._warn = warn
        self._is_outdated = False
        self._warned: set[str] = set()
        self._scores: Metrics = {}  # Each key that a validation has had.
        self._criteria: dict[Preference, Criterion | None] = {}

    def criterion(self, asked: Preference = AUTO) -> Criterion | None:
        """Return the run's metric, or that of one average. It is None until a score fits."""
        return self._criteria.get(asked)

    def prefer(self, configured: Preference) -> None:
        """Go by another preference than the run began with, from the next scores on."""
        if configured != self._configured:
            self._configured, self._is_outdated = configured, True

    def observe(self, scores: Metrics) -> None:
        """Take note of a validation's keys."""
        before = usable_keys(self._scores)
        self._scores = merged([self._scores, scores])
        if self._is_outdated or usable_keys(self._scores) != before:
            self._is_outdated = False
            self.error = None
            wishes = dict.fromkeys([*self._asked, AUTO])
            self._criteria = {each: self._choose(each) for each in wishes}

    def _choose(self, asked: Preference) -> Criterion | None:
        """Choose the metric for one wish, or note why there is none."""
        scores, names = [self._scores], self._option_names
        try:
            if asked != AUTO:  # Raises if that very key is missing.
                choose_criterion(scores, asked, self._configured, names)
            criterion = choose_criterion(scores, AUTO, asked.over(self._configured), names)
        except InputError as error:
            if self._asked:
                self.error = self.error or error
            else:
                self._warn_once(f'No best file can be kept. {error}')
            return None
        if criterion is not None and criterion.warning:
            self._warn_once(criterion.warning)
        return criterion

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._warn(message)
