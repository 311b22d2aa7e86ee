"""Config files that start with a byte-order mark, as Windows editors save them.

Can go when MMEngine reads configs as utf-8-sig.
"""

from __future__ import annotations

from typing import IO, Any
from unittest import mock

from mmengine.config import Config


def _open(path: str, mode: str = 'r', encoding: str | None = None) -> IO[Any]:
    return open(path, mode, encoding='utf-8-sig' if mode == 'r' else encoding)


def config_from_file(path: str) -> Config:
    with mock.patch('mmengine.config.config.open', _open, create=True):
        return Config.fromfile(path)
