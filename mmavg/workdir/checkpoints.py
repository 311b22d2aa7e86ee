"""Finding a run's checkpoints, wherever it put them and whatever it called them."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Iterable, NamedTuple

from mmavg.checkpoint.format import FOLDER_META
from mmavg.checkpoint.headers import read_header
from mmavg.checkpoint.model_folders import is_model_folder
from mmavg.utils.errors import InputError
from mmavg.utils.files import PathLike, is_remote

RECORD_NAME = 'mmavg_record.jsonl'
# For files that would have been overwritten: those of other runs, and this run's own best ones.
SET_ASIDE = 'set_aside'
KEPT = 'kept'
MAX_LOG_BYTES = 4 * 10**9
UNPUSHED = '_mmavg'  # The Trainer pushes all of its output folder but names like this.
DEFAULT_SERIES = {'epoch_N', 'iter_N'}
MAX_CHECKPOINTS = 10_000
_POINTER = 'last_checkpoint'
_ENDINGS = ('.pth', '.pt', '.ckpt', '.safetensors', '.tar')
_NUMBERED_FOLDER = re.compile(r'(checkpoint|epoch|step)[-_]\d+')
_PUBLISHED = re.compile(r'-[0-9a-f]{8}\.pth$')  # CheckpointHook's copy without training state.


class Numbered(NamedTuple):
    """A file's name, cut at its step."""

    before: str
    step: int
    after: str

    @property
    def series(self) -> str:
        """The name without its step, such as `epoch_N`, and without scores or other values."""
        name = f'{self.before}N{os.path.splitext("N" + self.after)[0][1:]}'
        if '=' in name:
            return re.sub(r'=-?[\d.]+|-v\d+$', '', name)
        return re.sub(r'\d+\.\d+(e-?\d+)?', '', name)


def split_name(path: Path) -> Numbered | None:
    """Cut a file's name at its step. It is None if the name has no number.

    Of several numbers, the step is the one that the file's meta has too, or else the last.
    """
    # Not the digits of a score such as 0.53.
    numbers = list(re.finditer(r'(?<!\d)(?<!\d\.)\d+(?!\.?\d)', path.stem))
    if len(numbers) > 1:
        header = read_header(path)
        stated = [n for n in numbers if int(n[0]) in (header.epoch, header.iteration)]
        numbers = (
            [n for n in numbers if path.name[: n.start()].endswith('step=')] or stated or numbers
        )
    if not numbers:
        return None
    found = numbers[-1]
    return Numbered(path.name[: found.start()], int(found[0]), path.name[found.end() :])


def step_of(path: Path) -> int | None:
    """Return a checkpoint's place in its run: as the file states it, or else as its name does."""
    stated, name = read_header(path).stated_step, split_name(path)
    return name.step if stated is None and name else stated


def last_checkpoint(work_dir: Path) -> str | None:
    """Find what `last_checkpoint` points at, also in a work dir that was moved or copied."""
    pointer = work_dir / _POINTER
    content = pointer.read_bytes() if pointer.is_file() else b''
    target = content.decode('utf-8-sig', errors='surrogateescape').strip()
    if not target or is_remote(target):
        return target or None
    parts = re.split(r'[\\/]', target)  # It may have been written on Windows.
    within = parts[parts.index(work_dir.name) + 1 :] if work_dir.name in parts else parts[-1:]
    nearby = [work_dir.joinpath(*each) for each in (parts[-1:], within, parts[-2:], parts[-3:])]
    if found := next(filter(os.path.exists, nearby), None):
        return str(found)
    is_usable = os.path.exists(target) and not _lies_in_another_run(Path(target).parent, work_dir)
    return target if is_usable else str(nearby[0])


def _lies_in_another_run(folder: Path, work_dir: Path) -> bool:
    """Tell whether `folder` lies in another work dir, such as the one that this was copied from."""
    ours, theirs = work_dir.resolve(), folder.resolve()
    outside = {theirs, *theirs.parents} - {ours, *ours.parents}
    return ours not in theirs.parents and any(
        (each / name).is_file() for each in outside for name in (_POINTER, RECORD_NAME)
    )


def weight_files(work_dir: Path, out_dirs: Iterable[Path] = ()) -> list[Path]:
    """Return all that looks like a checkpoint, in the work dir and where its trainer saves."""
    last = Path(last_checkpoint(work_dir) or '')
    folders = [work_dir, *out_dirs, *([last.parent] if last.is_file() else [])]
    paths = [
        path
        for folder in {folder.resolve(): folder for folder in reversed(folders)}.values()
        if not _lies_in_another_run(folder, work_dir)
        for path in sorted(folder.glob('[!.]*'))
        if _looks_like_weights(path, last.suffix) and not _PUBLISHED.search(path.name)
    ]
    if len(paths) > MAX_CHECKPOINTS:
        raise InputError(
            f'{work_dir} has {len(paths)} checkpoints, and mmavg reads up to {MAX_CHECKPOINTS}. '
            'Move the older ones to another folder.'
        )
    return paths


def is_checkpoint(path: Path) -> bool:
    """Tell whether a path is a file or a model's folder, and no work dir."""
    if not path.is_dir():
        return path.is_file()
    has_a_record = (record_folder(path) / RECORD_NAME).is_file()
    is_work_dir = has_a_record or any(map(_is_numbered_folder, path.iterdir()))
    return not is_work_dir and (is_model_folder(path) or any(path.glob('rank0.pth')))


def run_folder(folder: PathLike) -> Path:
    """Find the folder with a run's checkpoints, which may lie below the one given."""
    folder = Path(folder).expanduser()
    if (folder / RECORD_NAME).exists() or any(folder.glob('*.ckpt')):
        return _home_among_versions(folder)
    # Lightning's versions are runs, of which the newest counts. The last is Accelerate's.
    patterns = (
        'checkpoints/*.ckpt',
        'version_*/checkpoints/*.ckpt',
        'lightning_logs/version_*/checkpoints/*.ckpt',
        'checkpoints/checkpoint_*',
    )
    below = {each.parent for pattern in patterns for each in folder.glob(pattern)}
    return _home_among_versions(max(below, key=_version_order, default=folder))


def _version_order(folder: Path) -> tuple[int, Path]:
    return len(folder.parent.name), folder


def versions_of_the_run(folder: Path) -> list[Path]:
    """List the folders with checkpoints of the same run, oldest first.

    Lightning gives each resume a new `version_N`. Only mmavg's state tells that they are one run.
    """
    if folder.name != 'checkpoints' or not folder.absolute().parent.name.startswith('version_'):
        return [folder]
    root = Path(os.path.normpath(folder / '..' / '..'))
    if (run := _run_in(folder)) is None:
        return [folder]
    versions = sorted(root.glob('version_*/checkpoints'), key=_version_order)
    return [each for each in versions if _run_in(each) == run] or [folder]


def _run_in(folder: Path) -> str | None:
    """Find the id of the mmavg run that a Lightning folder's files are of."""
    for path in sorted(folder.glob('*.ckpt')):
        header = read_header(path)
        if run := header.run_id or (header.info and header.info.run_id):
            return run
    return None


def _home_among_versions(folder: Path) -> Path:
    """Find the version of a resumed Lightning run that has its record and its best files."""
    if (folder / RECORD_NAME).exists():
        return folder
    homes = [each for each in versions_of_the_run(folder) if (each / RECORD_NAME).exists()]
    return homes[-1] if homes else folder


def record_folder(folder: PathLike) -> Path:
    """Find the folder that has, or will have, a run's record."""
    folder = run_folder(folder)
    return folder / UNPUSHED if (folder / UNPUSHED / RECORD_NAME).is_file() else folder


def trainer_folder(folder: Path) -> Path:
    """Find where the checkpoints are, given the folder that has the record."""
    return folder.parent if folder.name == UNPUSHED else folder


def _is_numbered_folder(path: Path) -> bool:
    """Tell whether a path is a folder in which a trainer has saved one step."""
    if not (_NUMBERED_FOLDER.fullmatch(path.name) and path.is_dir()):
        return False
    # A user's `epoch_3` may hold pictures.
    is_a_state = path.name.startswith('checkpoint-') or any(path.glob('random_states_*.pkl'))
    return is_a_state or is_model_folder(path)


def _looks_like_weights(path: Path, own_ending: str) -> bool:
    """Tell by its name or its content whether a path may be a checkpoint."""
    if path.is_dir():
        return _is_numbered_folder(path) or any(
            (path / n).is_file() for n in (FOLDER_META, '.metadata')
        )
    return path.suffix.lower() in (*_ENDINGS, own_ending or None) and path.is_file()


def numbered_name(path: Path) -> Numbered | None:
    """Cut the name of a training checkpoint at its step. A best file is none, numbered or not."""
    return None if path.name.startswith('best_') else split_name(path)


def training_series(paths: Iterable[Path]) -> dict[str, list[Path]]:
    """Return the numbered training checkpoints by rising number, under names such as `epoch_N`."""
    series: dict[str, list[tuple[int, Path]]] = defaultdict(list)
    for path in paths:
        name = numbered_name(path)
        if name is None:
            continue
        header = read_header(path)
        if not (header.is_result or (header.damage and name.before.endswith('_model_'))):
            series[name.series].append((name.step, path))
    return {name: [path for _, path in sorted(files)] for name, files in sorted(series.items())}


def main_series(work_dir: Path, series: dict[str, list[Path]]) -> list[str]:
    """Name the series that holds a folder's training checkpoints, or several if nothing tells."""
    pointed = pointed_series(work_dir)

    def evidence(name: str) -> tuple[bool, bool, bool, bool]:
        has_position = any(read_header(path).has_position for path in series[name])
        is_default = name in DEFAULT_SERIES
        # A lone file of another name, such as resnet50.pth, is no series.
        return name == pointed, has_position, is_default, is_default or len(series[name]) > 1

    strongest = max(map(evidence, series), default=None)
    return [name for name in series if evidence(name) == strongest]


def pointed_series(work_dir: Path) -> str | None:
    """Return the series of the file that `last_checkpoint` names, even if that is gone."""
    name = split_name(Path(last_checkpoint(work_dir) or ''))
    return name.series if name else None
