"""Atomic writes: a reader, or a run that is killed, sees the old file or the new one."""

from __future__ import annotations

import os
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Iterator, Union

from mmavg.errors import WriteError

PathLike = Union[str, 'os.PathLike[str]']


def partial_name(name: str) -> str:
    return f'.{name}.partial'


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    path = Path(path)
    partial = path.with_name(partial_name(path.name))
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
