"""Atomic writes: a reader, or a run that is killed, sees the old file or the new one."""

from __future__ import annotations

import os
import uuid
import zlib
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Iterator, Union

from mmavg.errors import WriteError

PathLike = Union[str, 'os.PathLike[str]']
_TAIL = 1 << 16


def fingerprint(path: PathLike) -> str | None:
    """Tells one file's content from another's, wherever it is copied. None if it is missing.

    The end is enough: a checkpoint is a zip file, which closes with its entries' checksums.
    """
    try:
        with open(path, 'rb') as stream:
            size = stream.seek(0, os.SEEK_END)
            stream.seek(max(0, size - _TAIL))
            return f'{size}-{zlib.crc32(stream.read()):08x}'
    except OSError:
        return None


def remove_partial_files(folder: Path, pattern: str) -> None:
    """Delete what killed writers of files named like `pattern` left."""
    for leftover in filter(Path.is_file, folder.glob(f'.{pattern}*.partial')):
        leftover.unlink()


def is_remote(path: PathLike) -> bool:
    return '://' in str(path)


def format_size(size: float) -> str:
    unit, scale = ('GB', 1e9) if size >= 1e9 else ('MB', 1e6)
    return f'{size / scale:.1f} {unit}'


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    path = Path(path)
    partial = path.with_name(f'.{path.name}.{uuid.uuid4().hex[:8]}.partial')
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, 'wb') as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(partial, path)
    except (OSError, RuntimeError) as error:
        # torch.save hides a full disk behind a RuntimeError about its zip writer.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise WriteError(
            f'Could not write {path}: {cause}. Earlier files are intact; check the free space '
            'and the permissions of that folder.'
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()
