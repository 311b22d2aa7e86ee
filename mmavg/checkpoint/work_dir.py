"""Finding checkpoints in a work dir."""

from __future__ import annotations

import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterable

from mmengine.logging import print_log

from mmavg.checkpoint.format import averaged_info
from mmavg.checkpoint.reading import DamagedFileError, UntrustedFileError, read_checkpoint
from mmavg.errors import InputError
from mmavg.files import PathLike

_NUMBERED = re.compile(r'(.*?)(\d+)\.(?:pth|pt|ckpt|safetensors)')
NOT_RESUMABLE = (
    'holds averaged weights and no training state. Start from it with load_from or --swa-from, '
    'or resume an epoch_N.pth or iter_N.pth.'
)


def best_name(prefix: str) -> str:
    return f'{prefix}best.pth'


def model_name(prefix: str, step: int) -> str:
    return f'{prefix}model_{step}.pth'


def split_name(path: Path) -> tuple[str, int] | None:
    """('epoch_', 10) for epoch_10.pth."""
    match = _NUMBERED.fullmatch(path.name)
    return (match[1], int(match[2])) if match else None


def numbered_series(folder: PathLike) -> dict[str, dict[int, Path]]:
    """The numbered files of a folder, by the text before the number and then by rising number."""
    found = [
        (parts, path)
        for path in Path(folder).glob('[!.]*')
        if (parts := split_name(path)) and path.is_file()
    ]
    series: dict[str, dict[int, Path]] = {}
    for (stem, step), path in sorted(found):
        series.setdefault(stem, {})[step] = path
    return series


def averaged_files(folder: PathLike, prefix: str) -> dict[int, Path]:
    return numbered_series(folder).get(f'{prefix}model_', {})


def first_readable(paths: Iterable[Path]) -> dict[str, Any]:
    """The first of these checkpoints that opens safely; empty if none does."""
    for path in filter(Path.is_file, paths):
        with suppress(DamagedFileError, UntrustedFileError):
            return read_checkpoint(path, lazy=True)
    return {}


def peek_info(path: Path) -> dict[str, Any] | None:
    """What an averaged file says of itself; None for a missing, unreadable or other file."""
    return averaged_info(first_readable([path]))


def training_series(folder: PathLike) -> dict[str, dict[int, Path]]:
    """`numbered_series` without averaged files and CheckpointHook's best_ copies."""
    return {
        stem: files
        for stem, files in numbered_series(folder).items()
        if not stem.startswith('best_')
        and stem != 'swa_model_'
        and averaged_info(first_readable(files.values())) is None
    }


def find_resumable(work_dir: PathLike) -> Path | None:
    """The newest readable training checkpoint, also in a work dir that was moved or copied."""
    folder = Path(work_dir)
    pointer = folder / 'last_checkpoint'
    last = Path(pointer.read_text().strip()) if pointer.is_file() else Path()
    if (folder / last.name).is_file():
        last = folder / last.name
    elif last.is_file():  # CheckpointHook(out_dir=...)
        folder = last.parent
    candidates = [path for files in training_series(folder).values() for path in files.values()]
    candidates.sort(key=lambda path: (split_name(path) or ('', 0))[1], reverse=True)
    if last.is_file():
        # Higher numbers are a half-written file, or what an earlier run left in this folder.
        newer = candidates.index(last) + 1 if last in candidates else 0
        candidates = [last, *candidates[newer:]]
    for path in candidates:
        try:
            if 'message_hub' in read_checkpoint(path, lazy=True):
                return path
        except UntrustedFileError:
            return path  # Whole, as far as can be told. Whoever loads it decides on trust.
        except DamagedFileError as error:
            print_log(f'{error} Trying an earlier checkpoint.', 'current', logging.WARNING)
    if last.is_file():
        raise InputError(
            f'No checkpoint in {folder} can be resumed. Name one, or start without resuming.'
        )
    return None
