"""Telling the user how far long work has come."""

from __future__ import annotations

import sys
import time
from datetime import timedelta

from mmengine.dist import master_only


@master_only
def say(text: str) -> None:
    print(text, flush=True)


@master_only
def warn(text: str) -> None:
    print(f'Warning: {text}', file=sys.stderr, flush=True)


class Progress:
    def __init__(self, total: int, quiet_seconds: float = 0) -> None:
        """No line is printed within `quiet_seconds` of the start or of the line before."""
        self._total = total
        self._quiet_seconds = quiet_seconds
        self._done = 0
        self._start = self._said = time.monotonic()

    def advance(self, text: str) -> None:
        self._done += 1
        now = time.monotonic()
        if now - self._said >= self._quiet_seconds:
            self._said = now
            left = (now - self._start) / self._done * max(0, self._total - self._done)
            estimate = f'; up to {timedelta(seconds=round(left))} left' if left else ''
            say(f'[{self._done} of at most {self._total}{estimate}] {text}')
