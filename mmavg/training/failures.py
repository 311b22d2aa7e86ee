"""Failures of the averaging, which the training survives."""

from __future__ import annotations

import logging
from contextlib import contextmanager
from typing import Callable, Iterator

from mmavg.training.tracks import Track
from mmavg.utils.errors import InputError, WriteError, one_line
from mmavg.utils.ranks import is_rank_zero


class Failures:
    """Logs each failure and each warning once, and has the failures recorded.

    None of its methods needs another rank.
    """

    def __init__(self, logger: logging.Logger, record: Callable[[str], None]) -> None:
        self.write_error: WriteError | None = None  # Of the latest file that could not be written.
        self._logger = logger
        self._record = record
        self._said: set[str] = set()
        self._unshared: list[str] = []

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
        message = _message(action, error, track)
        if self._is_new(message):
            is_explained = isinstance(error, (InputError, WriteError))
            self._logger.error(message, exc_info=None if is_explained else error)
            self._record(message)

    def note_own(self, action: str, error: Exception, track: Track) -> None:
        """Note a failure that the other ranks have not heard of, and keep it for rank 0."""
        message = _message(action, error, track)
        if message not in self._said and not is_rank_zero():
            self._unshared.append(message)
        self.note(action, error, track)

    def take_unshared(self) -> list[str]:
        """Hand over the failures that are kept for rank 0."""
        messages, self._unshared = self._unshared, []
        return messages

    def note_of_rank(self, rank: int, message: str) -> None:
        """Log and record another rank's failure, unless this one has had it too."""
        if self._is_new(message):
            self._logger.error(f'On rank {rank}: {message}')
            self._record(f'On rank {rank}: {message}')

    def warn(self, message: str) -> None:
        """Log a warning, unless it was logged before."""
        if self._is_new(message):
            self._logger.warning(message)

    def _is_new(self, message: str) -> bool:
        is_new = message not in self._said
        self._said.add(message)
        return is_new


def _message(action: str, error: Exception, track: Track | None) -> str:
    message = f'{action} failed, and training goes on. {one_line(error)}'
    return message if track is None else track.about(message)
