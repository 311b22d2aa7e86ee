"""What mmavg tells its user: notices, progress and tables."""

from __future__ import annotations

import logging
import sys
from contextlib import ExitStack, contextmanager
from typing import Iterator, Sequence, TextIO

from tabulate import tabulate
from tqdm import tqdm

from mmavg.utils.ranks import is_rank_zero

# The commands' notices. They show only within `printing`, or through a program's handlers.
notices = logging.getLogger('mmavg')
notices.addHandler(logging.NullHandler())


@contextmanager
def printing(use_stdout: bool = True) -> Iterator[None]:
    """Print the notices."""
    with ExitStack() as stack:
        stack.callback(notices.setLevel, notices.level)
        notices.setLevel(logging.INFO)
        for handler in _console(sys.stdout if use_stdout else sys.stderr):
            notices.addHandler(handler)
            stack.callback(notices.removeHandler, handler)
        yield


def training_logger() -> logging.Logger:
    """Return `mmavg.training` if it has handlers, and else a logger that prints."""
    named = logging.getLogger('mmavg.training')
    if named.handlers:
        return named
    logger = logging.Logger(named.name, named.level or logging.INFO)
    logger.handlers = _console(sys.stdout)
    return logger


def _console(stream: TextIO) -> list[logging.Handler]:
    """Make handlers that print on rank 0, with warnings on standard error."""
    lines, warnings = logging.StreamHandler(stream), logging.StreamHandler(sys.stderr)
    lines.addFilter(lambda record: is_rank_zero() and record.levelno < logging.WARNING)
    warnings.addFilter(lambda record: is_rank_zero() and record.levelno >= logging.WARNING)
    warnings.setFormatter(logging.Formatter('Warning: %(message)s'))
    return [lines, warnings]


def progress_bar() -> tqdm:
    """Make a bar for bytes, which shows on a terminal while a command's notices do."""
    is_wanted = notices.isEnabledFor(logging.INFO) and is_rank_zero()
    return tqdm(unit='B', unit_scale=True, leave=False, disable=None if is_wanted else True)


def format_size(size: float) -> str:
    """Write a number of bytes, such as 2.23MB."""
    return tqdm.format_sizeof(size, 'B')


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Align columns so that they are also a Markdown table."""
    return tabulate(rows, header, 'github', missingval='-', disable_numparse=True)
