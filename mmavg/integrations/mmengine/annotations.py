"""Faults in COCO files that MMDetection meets late, with a traceback, or not at all."""

from __future__ import annotations

import json
import math
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

from mmavg.utils.errors import InputError, one_line
from mmavg.workdir.validation_id import files_in

_REQUIRED = {
    'images': ('id',),
    'categories': ('id', 'name'),
    'annotations': ('id', 'image_id', 'category_id'),
}


class Annotations:
    """The COCO files of a config's split. It must come before the data set, which reads them."""

    def __init__(self, cfg: Any, split: str) -> None:
        self._split = split
        self._categories: dict[Path, list[str]] = {}
        for path in _files(cfg, split):
            coco = _read(path)
            _check_boxes(coco.get('annotations'), path)
            if names := [str(each.get('name')) for each in _entries(coco.get('categories'))]:
                self._categories[path] = names

    @contextmanager
    def checked_against(self, runner: Any) -> Iterator[None]:
        """Check the runner's classes against the files, around its scoring.

        A class that a file lacks altogether does harm only if it is predicted, so it is named then.
        """
        absent = []
        for path, names in self._categories.items():
            unlisted = [each for each in _classes(runner, self._split) if each not in names]
            for name in unlisted:
                _check_spelling(name, names, path)
                absent.append(
                    f'The config has the class {name!r}, but {path} has no such category.'
                )
        try:
            yield
        except IndexError as error:
            if not absent:
                raise
            raise InputError(f'{absent[0]} Add it there, or take it out of the classes.') from error


@contextmanager
def naming_unreadable_files(cfg: Any) -> Iterator[None]:
    """Name a broken COCO file if the block fails, which the libraries' errors do not."""
    try:
        yield
    except (ValueError, KeyError, TypeError, AssertionError, RecursionError) as error:
        if isinstance(error, InputError):
            raise
        for split in ('train', 'val', 'test'):
            for path in _files(cfg, split):
                if path.suffix != '.json':
                    continue
                if flaw := _flaw(path, path in _coco_files(_readers(cfg, split))):
                    raise InputError(
                        f'Cannot read the annotation file {path} ({flaw}). It must be UTF-8 '
                        "without a byte-order mark, and in the data set's format."
                    ) from error
        raise


def _readers(cfg: Any, split: str) -> list[object]:
    return [cfg.get(f'{split}_dataloader'), cfg.get(f'{split}_evaluator')]


def _files(cfg: Any, split: str) -> list[Path]:
    return [path for path in files_in(_readers(cfg, split)) if path.is_file()]


def _coco_files(settings: object) -> list[Path]:
    """List the annotation files of COCO data sets. Others may have another layout."""
    if isinstance(settings, Mapping):
        if 'Coco' in str(settings.get('type')):
            return files_in(settings)
        settings = list(settings.values())
    parts = settings if isinstance(settings, (list, tuple)) else ()
    return [path for part in parts for path in _coco_files(part)]


def _flaw(path: Path, is_coco: bool) -> str | None:
    """Say what is wrong with a JSON annotation file, if anything is."""
    try:
        content = json.loads(path.read_text(encoding='utf-8'))
    except (ValueError, RecursionError) as error:
        return one_line(error)
    if not is_coco:
        return None
    for part, fields in _REQUIRED.items():
        # A test split may have no labels.
        entries = content.get(part, []) if isinstance(content, dict) else None
        if not isinstance(entries, list) or (part == 'images' and not entries):
            return f'it has no list of {part}'
        for field in fields:
            if not all(isinstance(each, dict) and field in each for each in entries):
                return f'one of its {part} has no {field}'
    return None


def _read(path: Path) -> Mapping[str, Any]:
    with suppress(OSError, ValueError, RecursionError):  # The data set's own reader says why.
        if path.suffix == '.json' and isinstance(coco := json.loads(path.read_bytes()), dict):
            return coco
    return {}


def _entries(value: object) -> list[dict[str, Any]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _classes(runner: Any, split: str) -> Sequence[str]:
    loader = getattr(getattr(runner, f'{split}_loop'), 'dataloader', None)
    metainfo = getattr(getattr(loader, 'dataset', None), 'metainfo', None)
    classes = metainfo.get('classes') if isinstance(metainfo, Mapping) else None
    return [str(each) for each in classes] if isinstance(classes, (list, tuple)) else ()


def _check_spelling(wanted: str, names: Sequence[str], path: Path) -> None:
    """Refuse a class that a file has in another spelling."""
    for name in names:
        if name.casefold().split() == wanted.casefold().split():
            raise InputError(
                f'{path} has the category {name!r}, but the config has the class {wanted!r}. '
                'MMDetection would mix the classes up. Spell both alike.'
            )


def _check_boxes(annotations: object, path: Path) -> None:
    """Refuse a box or an area that is not made of finite numbers."""
    for annotation in _entries(annotations):
        for field in ('bbox', 'area'):
            value = annotation.get(field) or []
            numbers = value if isinstance(value, list) else [value]
            if not all(isinstance(n, (int, float)) and math.isfinite(n) for n in numbers):
                raise InputError(
                    f'Annotation {annotation.get("id")} in {path} has the {field} {value!r:.80}, '
                    'but only numbers can be scored. Correct it, or remove that annotation.'
                )
