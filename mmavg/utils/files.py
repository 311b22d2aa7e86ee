"""Safe handling of files: atomic writes, and checks of sizes and folders."""

from __future__ import annotations

import os
import shutil
import tempfile
import uuid
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import BinaryIO, Iterator, Union

from safetensors import SafetensorError

from mmavg.utils.errors import InputError, WriteError
from mmavg.utils.text import format_size

PathLike = Union[str, 'os.PathLike[str]']


def is_remote(path: PathLike) -> bool:
    """Tell whether a path is a URL."""
    return '://' in str(path)


def absolute(path: PathLike | None) -> Path | None:
    """Fix where a path leads now, since a program may change its directory later."""
    return None if path is None else Path(path).expanduser().absolute()


def remove(path: Path) -> None:
    """Delete a file or a folder."""
    if path.is_dir() and not path.is_symlink():
        # Renamed first, so that a kill leaves no half of a folder under its name.
        shutil.rmtree(path.rename(_partial_name(path)))
    else:
        path.unlink()


def remove_partial_files(folder: Path, pattern: str) -> None:
    """Delete what killed writers of files named like `pattern` left."""
    for leftover in folder.glob('.*.partial'):
        if fnmatchcase(leftover.name.lstrip('.'), f'{pattern}*'):  # A removal adds another dot.
            remove(leftover)


def check_size(path: Path, limit: int, remedy: str) -> None:
    """Refuse a file that is larger than `limit` bytes, before it is read."""
    if (size := path.stat().st_size) > limit:
        raise InputError(
            f'{path} has {format_size(size)}, and mmavg reads such files up to '
            f'{format_size(limit)}. {remedy}'
        )


def check_writable(folder: Path) -> None:
    """Make the folder, and refuse it unless files can be written there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f'Cannot write in {folder} ({error.strerror}). Choose another work dir, or check the '
            'free space and the permissions of that one.'
        ) from None


def _partial_name(path: Path) -> Path:
    return path.with_name(f'.{path.name[:200]}.{uuid.uuid4().hex[:8]}.partial')


@contextmanager
def staged(path: PathLike) -> Iterator[Path]:
    """Yield a hidden name to write a file or a folder to, and rename that when all went well.

    A reader, or a run that is killed, so sees the old content or the new.
    """
    path = Path(path)
    partial = _partial_name(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        # By name, since a library may have put a file of its own in the place of an open one.
        for each in filter(Path.is_file, [partial, *partial.rglob('*')]):
            with open(each, 'r+b') as stream:
                os.fsync(stream.fileno())
        os.replace(partial, path)
    except (OSError, RuntimeError, SafetensorError) as error:
        # torch.save hides a full disk behind a RuntimeError about its zip writer.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise WriteError(
            f'Could not write {path}: {cause}. Earlier files are intact; check the free space '
            'and the permissions of that folder.'
        ) from error
    finally:
        with suppress(OSError):
            remove(partial)


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """Open a file for writing that gets its name only when it is complete."""
    with staged(path) as partial, open(partial, 'wb') as stream:
        yield stream
