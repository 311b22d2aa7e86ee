"""The lock that keeps a second training out of a work dir."""

from __future__ import annotations

import os
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import ThreadError
from typing import Iterator

from fasteners import InterProcessLock

from mmavg.utils.errors import InputError
from mmavg.utils.files import check_writable

_LOCK_NAME = '.mmavg.lock'
_HELD: dict[Path, InterProcessLock] = {}  # By this process.

if os.name == 'posix':
    import fcntl

    class _Lock(InterProcessLock):
        """Locks with `flock`. The usual lock ends when its process so much as copies the file."""

        def trylock(self) -> None:
            """Take the lock, or raise if another process has it."""
            fcntl.flock(self.lockfile, fcntl.LOCK_EX | fcntl.LOCK_NB)

        def unlock(self) -> None:
            """Give the lock up."""
            fcntl.flock(self.lockfile, fcntl.LOCK_UN)

    def _let_go_in_a_child() -> None:
        """Close a forked worker's copies, which would keep a killed training's folder locked."""
        for lock in _HELD.values():
            lock.lockfile.close()
        _HELD.clear()

    os.register_at_fork(after_in_child=_let_go_in_a_child)
else:
    _Lock = InterProcessLock  # type: ignore[misc]


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other processes from training in it while this one lives."""
    check_writable(folder)
    place = folder.resolve()
    if place in _HELD:
        yield
        return
    lock = _Lock(folder / _LOCK_NAME)
    try:
        if not lock.acquire(timeout=1):  # `is_locked` holds it for a moment.
            raise InputError(
                f'Another training is writing in {folder}. Stop it, or choose another work dir.'
            )
    except ThreadError as error:  # Some network file systems have no locks.
        warnings.warn(f'{error}. Run one training at a time there.', stacklevel=1)
    _HELD[place] = lock
    try:
        yield
    finally:
        if _HELD.pop(place, None) is lock and lock.acquired:
            lock.release()


def is_locked(folder: Path) -> bool:
    """Tell whether a training is writing in the folder, as far as its file system can tell."""
    if folder.resolve() in _HELD:
        return True
    lock = _Lock(folder / _LOCK_NAME)
    with suppress(OSError, ThreadError):  # The folder may be read-only.
        if (folder / _LOCK_NAME).is_file():
            if not lock.acquire(blocking=False):
                return True
            lock.release()
    return False
