"""One training at a time in a work dir."""

from __future__ import annotations

import os
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Iterator

from mmavg.errors import InputError
from mmavg.ranks import on_rank_zero


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    with ExitStack() as stack:
        on_rank_zero(lambda: _lock(folder, stack))
        yield


def _lock(folder: Path, stack: ExitStack) -> None:
    """A POSIX lock ends with its process, and forked data workers do not inherit it."""
    if not hasattr(os, 'lockf'):
        return
    with suppress(OSError):  # Some network file systems have no locks.
        stream = stack.enter_context(open(folder / '.mmavg.lock', 'ab'))  # noqa: SIM115
        try:
            os.lockf(stream.fileno(), os.F_TLOCK, 0)
        except (BlockingIOError, PermissionError):
            raise InputError(
                f'Another training is writing in {folder}. Stop it, or choose another --work-dir.'
            ) from None
