"""Choosing the checkpoint to resume."""

from __future__ import annotations

import logging
import re
from pathlib import Path
from typing import Sequence

from mmengine import fileio
from mmengine.logging import print_log

from mmavg.checkpoint.headers import read_header
from mmavg.integrations.mmengine.runner_state import OutDir
from mmavg.utils.errors import InputError
from mmavg.utils.files import is_remote
from mmavg.workdir import checkpoints
from mmavg.workdir.importer import of_newest_run
from mmavg.workdir.reading import read_record

NOT_RESUMABLE = (
    'holds averaged weights or raw ones alone, and no training state. Start from it with '
    'load_from or --swa-from, or resume an epoch_N.pth or iter_N.pth.'
)


def find_resumable(folder: Path, out_dirs: Sequence[OutDir] = ()) -> str | None:
    """Find the newest readable training checkpoint. None if the run has never saved one."""
    last = checkpoints.last_checkpoint(folder)
    for out_dir in out_dirs:
        if is_remote(out_dir.path) and (found := _newest_remote(out_dir, last)):
            return found
    if last and Path(last).is_dir():  # A sharded checkpoint, which MMEngine reads itself.
        return last
    local = [Path(each.path) for each in out_dirs if not is_remote(each.path)]
    files = checkpoints.weight_files(folder, local)
    candidates = _newest_first(folder, files, Path(last or ''))
    for path in candidates:
        header = read_header(path)
        if header.resumable:
            return str(path)
        if header.damage:
            print_log(f'{header.damage} Trying an earlier checkpoint.', 'current', logging.WARNING)
    # A lone damaged file is a first checkpoint that was never finished.
    damaged = [str(path) for path in candidates if read_header(path).damage]
    # A file of `save_best`, or of a hook of the user's, never was for resuming.
    saved = [Path(file.path) for file in read_record(folder).files if file.metrics is None]
    recorded = [str(path) for path in saved if checkpoints.numbered_name(path)]
    if sign := next(filter(None, [last, *damaged[1:], *recorded]), None):
        raise InputError(
            f'{folder} holds a run ({Path(sign).name}), but no checkpoint that can be resumed. '
            'Name one, or start anew in another --work-dir.'
        )
    return None


def _newest_first(folder: Path, files: list[Path], last: Path) -> list[Path]:
    """List the training checkpoints that may be resumed, in the order to try them."""
    paths = [path for each in checkpoints.training_series(files).values() for path in each]
    if not last.is_file():
        paths = of_newest_run(paths, folder)
    paths.sort(key=lambda path: (checkpoints.split_name(path) or ('', 0))[1], reverse=True)
    if not last.is_file():
        return paths
    # Higher numbers are a half-written file, or what an earlier run left in this folder.
    return [last, *paths[paths.index(last) + 1 if last in paths else 0 :]]


def _newest_remote(out_dir: OutDir, last: str | None) -> str | None:
    """Find the newest training checkpoint in a remote folder."""
    if last and fileio.exists(last, out_dir.backend_args):
        return last
    if not fileio.exists(out_dir.path, out_dir.backend_args):
        return None
    names = fileio.list_dir_or_file(out_dir.path, False, backend_args=out_dir.backend_args)
    steps = {
        int(match[1]): name
        for name in names
        if (match := re.search(r'(\d+)\D*$', name))
        if not re.match(r'best_|.+_model_\d|.*best\.pth', name)
    }
    return f'{out_dir.path}/{steps[max(steps)]}' if steps else None
