"""Failures of the averaging, which the training survives."""

from __future__ import annotations

import logging
from contextlib import contextmanager
from typing import Callable, Iterator

from mmavg.training.tracks import Track
from mmavg.utils.errors import InputError, WriteError, one_line


class Failures:
    """Logs each failure and each warning once, and has the failures recorded.

    None of its methods needs another rank.
    """

    def __init__(self, logger: logging.Logger, record: Callable[[str], None]) -> None:
        self.write_error: WriteError | None = None  # Of the latest file that could not be written.
        self._logger = logger
        self._record = record
        self._said: set[str] = set()

    @contextmanager
    def survived(self, action: str, track: Track | None = None) -> Iterator[None]:
        """Log and record an exception of the block, and go on after it."""
        try:
            yield
        except Exception as error:
            self.note(action, error, track)

    def note(self, action: str, error: Exception, track: Track | None = None) -> None:
        """Log and record that `action` has failed."""
        if isinstance(error, WriteError):
            self.write_error = error
        message = f'{action} failed, and training goes on. {one_line(error)}'
        if track is not None:
            message = track.about(message)
        if self._is_new(message):
            is_explained = isinstance(error, (InputError, WriteError))
            self._logger.error(message, exc_info=None if is_explained else error)
            self._record(message)

    def warn(self, message: str) -> None:
        """Log a warning, unless it was logged before."""
        if self._is_new(message):
            self._logger.warning(message)

    def _is_new(self, message: str) -> bool:
        is_new = message not in self._said
        self._said.add(message)
        return is_new
