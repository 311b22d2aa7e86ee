"""Config files that start with a byte-order mark, as Windows editors save them.

MMEngine is given copies without the mark. Can go when it reads configs as utf-8-sig.
"""

from __future__ import annotations

import codecs
import os
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Iterator

from mmengine.config import Config


def config_from_file(path: Path) -> Config:
    path = Path(os.path.abspath(path))
    files = _with_bases(path, set())
    if not any(each.read_bytes().startswith(codecs.BOM_UTF8) for each in files):
        return Config.fromfile(str(path))
    with TemporaryDirectory() as folder:
        # The copies keep their places relative to each other.
        copies = {each: Path(folder, *each.parts[1:]) for each in files}
        for original, copy in copies.items():
            text = original.read_text(encoding='utf-8-sig')
            for other in files:
                text = text.replace(other.as_posix(), copies[other].as_posix())
            home = original.parent.as_posix()
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(home.join(re.split(r'\{\{\s*fileDirname\s*\}\}', text)), 'utf-8')
        return Config.fromfile(str(copies[path]))


def _with_bases(path: Path, found: set[Path]) -> set[Path]:
    if path.is_file() and path not in found:
        found.add(path)
        for name in _base_names(path.read_text(encoding='utf-8-sig')):
            _with_bases(Path(os.path.normpath(path.parent / name)), found)
    return found


def _base_names(text: str) -> Iterator[str]:
    yield from re.findall(r"""['"]([^'"\n]+\.(?:py|json|ya?ml))['"]""", _base_statement(text))
    for dots, module in re.findall(r'^\s+from (\.+)([\w.]+) import', text, re.MULTILINE):
        yield '../' * (len(dots) - 1) + module.replace('.', '/') + '.py'


def _base_statement(text: str) -> str:
    match = re.search(r"""_base_['"]?\s*[=:]\s*(\[[^]]*\]|\([^)]*\)|.*)""", text)
    return match[1] if match else ''
