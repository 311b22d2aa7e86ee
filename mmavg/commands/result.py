"""What a command returns, and the checks on what it writes."""

from __future__ import annotations

import glob
import math
from contextlib import contextmanager
from dataclasses import InitVar, dataclass
from pathlib import Path
from typing import Iterator

from mmavg.checkpoint.headers import read_header
from mmavg.utils.errors import InputError, check_choice
from mmavg.utils.files import remove, remove_partial_files, staged
from mmavg.workdir.metrics import Metrics, Preference


@dataclass
class Result:
    """What a command returns. Its fields are the keys of `--json`, and its `str` is the text."""

    text: InitVar[str]

    def __post_init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def preference(metric: str, rule: str | None) -> Preference:
    """Check `--metric` and `--rule`, and join them."""
    return Preference(metric or 'auto', check_choice('--rule', rule, ('greater', 'less', None)))


def for_json(metrics: Metrics) -> dict[str, float | None]:
    """Put None in place of the scores that JSON cannot hold."""
    return {key: value if math.isfinite(value) else None for key, value in metrics.items()}


def check_output(out: Path, force: bool) -> None:
    """Refuse to write over a file without `--force`, and over a stranger's folder at all."""
    # Even --force replaces no folder but one that `average` or `export` wrote.
    header = read_header(out) if out.is_dir() else None
    if header and (header.rows or not header.is_result):
        raise InputError(f'{out} exists and is a folder. Choose another name.')
    if out.exists() and not force:
        raise InputError(f'{out} exists. Choose another file name, or pass --force.')


@contextmanager
def replacing(out: Path) -> Iterator[Path]:
    """Yield a hidden name to write to, which replaces `out` when all went well."""
    remove_partial_files(out.parent, f'{glob.escape(out.name)}.????????')  # A kill left them.
    with staged(out) as partial:
        yield partial
        if out.is_dir():  # No rename replaces a folder.
            remove(out)
