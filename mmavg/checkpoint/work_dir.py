"""Finding a run's checkpoints, wherever it put them and whatever it called them."""

from __future__ import annotations

import re
from collections import defaultdict
from pathlib import Path
from typing import Iterable, NamedTuple

from mmavg.checkpoint.headers import ancestors, read_header
from mmavg.errors import InputError
from mmavg.files import is_remote

SEARCH_PREFIX = 'swa_search_'
MAX_CHECKPOINTS = 10_000
_ENDINGS = ('.pth', '.pt', '.ckpt', '.safetensors')
_PUBLISHED = re.compile(r'-[0-9a-f]{8}\.pth$')  # CheckpointHook's copy without training state.


class Numbered(NamedTuple):
    """A file's name, cut at its step."""

    before: str
    step: int
    after: str


def best_name(prefix: str) -> str:
    return f'{prefix}best.pth'


def model_name(prefix: str, step: int | None) -> str:
    return f'{prefix}model_{step}.pth'


def split_name(path: Path) -> Numbered | None:
    """Of several numbers, the step is the one that the file's meta has too, or else the last."""
    numbers = list(re.finditer(r'\d+', path.stem))
    if len(numbers) > 1:
        header = read_header(path)
        numbers = [n for n in numbers if int(n[0]) in (header.epoch, header.iteration)] or numbers
    if not numbers:
        return None
    found = numbers[-1]
    return Numbered(path.name[: found.start()], int(found[0]), path.name[found.end() :])


def last_checkpoint(work_dir: Path) -> str | None:
    """What `last_checkpoint` points at, or its namesake in a work dir that was moved."""
    pointer = work_dir / 'last_checkpoint'
    target = pointer.read_text(encoding='utf-8-sig').strip() if pointer.is_file() else ''
    if not target or is_remote(target):
        return target or None
    parts = Path(target).parts
    within = parts[parts.index(work_dir.name) + 1 :] if work_dir.name in parts else parts[-1:]
    nearby = (work_dir / parts[-1], work_dir.joinpath(*within), work_dir.joinpath(*parts[-2:]))
    return str(next((path for path in nearby if path.exists()), target))


def weight_files(work_dir: Path, out_dirs: Iterable[Path] = ()) -> list[Path]:
    """All that looks like a checkpoint, in the work dir and where CheckpointHook saves."""
    last = Path(last_checkpoint(work_dir) or '')
    folders = [work_dir, *out_dirs, *([last.parent] if last.is_file() else [])]
    paths = [
        path
        for folder in {folder.resolve(): folder for folder in reversed(folders)}.values()
        for path in sorted(folder.glob('[!.]*'))
        if path.suffix.lower() in (*_ENDINGS, last.suffix or None) and path.is_file()
        if not _PUBLISHED.search(path.name)
    ]
    if len(paths) > MAX_CHECKPOINTS:
        raise InputError(
            f'{work_dir} has {len(paths)} checkpoints, and mmavg reads up to {MAX_CHECKPOINTS}. '
            'Move the older ones to another folder.'
        )
    return paths


def training_series(paths: Iterable[Path]) -> dict[str, list[Path]]:
    """The numbered training checkpoints by rising number, under names such as `epoch_N`."""
    series: dict[str, list[tuple[int, Path]]] = defaultdict(list)
    for path in paths:
        if (
            path.name.startswith('best_')
            or re.search(r'_model_\d+\.pth$', path.name)
            and (path.name.startswith('swa_') or read_header(path).damage)
        ):
            continue
        if (name := split_name(path)) and read_header(path).info is None:
            series[f'{name.before}N{name.after[: -len(path.suffix)]}'].append((name.step, path))
    return {name: [path for _, path in sorted(files)] for name, files in sorted(series.items())}


def newest_run(paths: list[Path], work_dir: Path) -> list[Path]:
    """A series without what other runs, or abandoned parts of this one, left in its folder."""
    # Files carry local times, which go backwards when a run moves to another time zone.
    last = Path(last_checkpoint(work_dir) or '')
    last_log = (read_header(last).log or None) if last.is_file() else None

    def age(path: Path) -> tuple[bool, str, int, str]:
        header = read_header(path)
        within_start = (header.iteration or 0) if header.log else 0
        return header.log == last_log, header.log, within_start, header.saved_at

    return ancestors(max(reversed(paths), key=age), paths)
