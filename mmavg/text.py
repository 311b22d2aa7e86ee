"""What mmavg tells its user: notices, progress and tables."""

from __future__ import annotations

import logging
import sys
import time
from contextlib import contextmanager
from datetime import timedelta
from typing import Iterator, Sequence

# The commands' notices. They show only within `printing_notices`, or through a program's handlers.
notices = logging.getLogger('mmavg')
notices.addHandler(logging.NullHandler())


class Console(logging.Handler):
    """Prints on rank 0: warnings to standard error, and the rest too unless `use_stdout`."""

    def __init__(self, use_stdout: bool = True) -> None:
        super().__init__()
        self._use_stdout = use_stdout

    def emit(self, record: logging.LogRecord) -> None:
        from mmavg.ranks import is_rank_zero  # It needs torch, which `--help` does not wait for.

        if not is_rank_zero():
            return
        if record.levelno >= logging.WARNING:
            print(f'{record.levelname.title()}: {self.format(record)}', file=sys.stderr, flush=True)
        else:
            stream = sys.stdout if self._use_stdout else sys.stderr
            print(self.format(record), file=stream, flush=True)


@contextmanager
def printing_notices(use_stdout: bool = True) -> Iterator[None]:
    console, level = Console(use_stdout), notices.level
    notices.addHandler(console)
    notices.setLevel(logging.INFO)
    try:
        yield
    finally:
        notices.removeHandler(console)
        notices.setLevel(level)


def training_logger() -> logging.Logger:
    """For a trainer that has no log of its own. It prints, until a program gives it a handler."""
    logger = logging.getLogger('mmavg.training')
    if not logger.handlers:
        logger.addHandler(Console())
        logger.setLevel(logger.level or logging.INFO)
        logger.propagate = False
    return logger


class Progress:
    def __init__(self, total: int, quiet_seconds: float = 0) -> None:
        """No line is given within `quiet_seconds` of the start or of the line before."""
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
            notices.info(f'[{self._done} of at most {self._total}{estimate}] {text}')


def format_size(size: float) -> str:
    unit, scale = ('GB', 1e9) if size >= 1e9 else ('MB', 1e6)
    return f'{size / scale:.1f} {unit}'


def format_score(score: float | None) -> str:
    """With at least four significant digits."""
    if score is None:
        return 'no score'
    return f'{score:#.4g}' if 0 < abs(score) < 0.1 else f'{score:.4f}'


def format_difference(difference: float) -> str:
    return f'{difference:+.3g}' if 0 < abs(difference) < 0.001 else f'{difference:+.4f}'


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Aligned columns that are also a Markdown table."""
    cells = [[_cell(value) for value in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    cells.insert(1, ['-' * width for width in widths])
    return '\n'.join(f'| {" | ".join(map(str.ljust, row, widths))} |' for row in cells)


def _cell(value: object) -> str:
    if value is None:
        return '-'
    return format_score(value) if isinstance(value, float) else str(value)
