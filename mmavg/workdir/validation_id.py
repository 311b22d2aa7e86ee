"""What a score measures, in a form that does not depend on how or where it was written down.

It is a hash of the validation data, the evaluator and the model's test settings. Annotation files
enter it by their content, and images by their folder's name.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, List, Mapping, Optional

from mmavg.checkpoint.config_text import type_name

# The settings under which the toolboxes' metrics name what they dump.
DUMP_SETTING = re.compile(
    r'(?!ann|gt|ref)(\w*_)?(out\w*|save|dump|pred|results?|submission|proposals|csv|\w+file)'
    r'_(dir|file|path|prefix)|file_path'
)
_PATH_SETTING = re.compile(r'(\w+_)?(file|path|dir|root|folder)|data_prefix')
_HOW_NOT_WHAT = re.compile(
    r'_scope_|(backend|file_client)_args|collect_(device|dir)|lazy_init|serialize_data|classwise'
    r'|use_mp_eval|nproc'
)
_TRAINING_ONLY = re.compile(
    r'(\w+_)?(train|init)_cfg|pretrained|loss(_\w+)?|\w*drop\w*|frozen_stages|norm_eval|with_cp'
    r'|requires_grad|momentum|batch_augments|use_syncbn|_scope_'
)
# How a data set prepares its examples for a model, which leaves them the same examples.
_PREPARATION = re.compile(r'pipeline|test_mode|palette|batch_shapes_cfg|return_classes')
# They choose which keys an evaluator gives, and leave the value of each key alone.
_CHOICE_OF_KEYS = re.compile(r'metrics?|metric_items|proposal_nums|topk|iou_metrics|prefix')
_IN_WORDS = {
    'data': 'other validation data',
    'labels': 'other annotations',
    'evaluator': 'another evaluator',
    'model': 'other model settings',
    'tensors': 'another model',
}


@dataclass(frozen=True)
class ValidationSetup:
    """A hash for each part of what a validation measures. None is a part that is not known."""

    data: Optional[str] = None
    labels: Optional[str] = None  # The content of `files`.
    evaluator: Optional[str] = None
    model: Optional[str] = None
    tensors: Optional[str] = None  # Of the built model: its parameters' shapes and test settings.
    files: List[str] = field(default_factory=list)  # Where the annotations were.

    @property
    def validation_id(self) -> str:
        """One hash of all parts."""
        return digest([getattr(self, part) for part in _IN_WORDS])

    def differences(self, other: ValidationSetup) -> list[str]:
        """Name the parts that both know and that differ."""
        pairs = {part: (getattr(self, part), getattr(other, part)) for part in _IN_WORDS}
        if None in pairs['labels'] and None not in pairs['data']:
            names = ({os.path.basename(path) for path in each.files} for each in (self, other))
            pairs['labels'] = (next(names), next(names))
        return [_IN_WORDS[p] for p, (a, b) in pairs.items() if None not in (a, b) and a != b]


def digest(value: object) -> str:
    """Hash a value that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def setup_of(loader: object, evaluator: object, model: object) -> ValidationSetup:
    """Hash what a config's `val_dataloader`, `val_evaluator` and `model` measure."""
    loaders: Any = loader if isinstance(loader, (list, tuple)) else [loader]
    datasets = [each.get('dataset') if isinstance(each, Mapping) else None for each in loaders]
    paths: list[Path] = []
    data = None
    if all(isinstance(each, Mapping) for each in datasets):
        limits = [each.get('num_batch_per_epoch') for each in loaders]
        data = digest([_without_paths(datasets, '', '', paths), limits])
    metrics = evaluator if isinstance(evaluator, (list, tuple)) else [evaluator]
    evaluator_hash = digest(_without_paths(metrics, '', '', paths))
    paths = list(dict.fromkeys(paths))
    is_here = data is not None and all(map(os.path.exists, paths))
    return ValidationSetup(
        data,
        digest(list(dict.fromkeys(map(_content, paths)))) if is_here else None,
        evaluator_hash,
        digest(test_settings(model)) if isinstance(model, Mapping) else None,
        files=list(map(str, paths)),
    )


def task_of(loader: object, evaluator: object) -> ValidationSetup:
    """Hash only what runs of different models must share for their scores to compare.

    That is the examples and the way to score them, whatever the input size or the further keys.
    """
    return setup_of(_without(loader, _PREPARATION), _without(evaluator, _CHOICE_OF_KEYS), None)


def _without(settings: object, names: re.Pattern[str]) -> object:
    """Copy nested settings without those of these names, and without those that are turned off."""
    if isinstance(settings, Mapping):
        return {
            name: _without(value, names)
            for name, value in settings.items()
            if value is not False and not names.fullmatch(str(name))
        }
    if isinstance(settings, (list, tuple)):
        return [_without(each, names) for each in settings]
    return settings


def files_in(settings: object) -> list[Path]:
    """List the annotation files, or else folders, that a data set or an evaluator names."""
    paths: list[Path] = []
    _without_paths(settings, '', '', paths)
    return list(dict.fromkeys(paths))


def input_settings(loader: object) -> object:
    """Find how a config's loader prepares an input: its pipeline, or else all but its files."""
    if isinstance(loader, (list, tuple)):
        return list(map(input_settings, loader)) or None
    if not isinstance(loader, Mapping):
        return None
    if 'pipeline' in loader:
        return _without_paths(loader['pipeline'], '', '', [])
    inner = loader.get('dataset') or loader.get('datasets')
    return input_settings(inner) if inner else _without_paths(loader, '', '', [])


def _without_paths(value: Any, key: str, root: str, paths: list[Path]) -> object:
    """Return the canonical settings. Files and folders of labels go to `paths` instead."""
    if isinstance(value, Mapping):
        root = str(value.get('data_root') or root)
        has_own_files = bool(value.get('ann_file') or value.get('data_prefix'))
        settings = {}
        for name, item in sorted(value.items(), key=str):
            name = str(name)
            if item is None or _HOW_NOT_WHAT.fullmatch(name) or DUMP_SETTING.fullmatch(name):
                continue
            if name == 'data_root' and not has_own_files:
                settings[name] = _without_paths(item, name, '', paths)
            elif name == 'data_prefix':
                settings[name] = _folders(item, root, bool(value.get('ann_file')), paths)
            elif name != 'data_root':
                settings[name] = _without_paths(item, name, root, paths)
        return settings
    if isinstance(value, (list, tuple)):
        return [_without_paths(item, key, root, paths) for item in value]
    if isinstance(value, (str, os.PathLike)) and key != 'type' and str(value):
        path = os.path.abspath(os.path.join(root, os.path.expanduser(value)))
        if _PATH_SETTING.fullmatch(key) or (Path(value).suffix and os.path.isfile(path)):
            paths.append(Path(path))
            return 'a path'
    return _literal(value, key)


def _folders(prefixes: Any, root: str, has_annotations: bool, paths: list[Path]) -> object:
    """Describe a data set's `data_prefix`.

    Images that an annotation file lists count by their folder's name, which others may share.
    """
    named = prefixes if isinstance(prefixes, Mapping) else {'img': prefixes}
    return {
        kind: Path(str(folder)).name
        if has_annotations and not str(kind).startswith(('seg', 'gt', 'ann'))
        else _without_paths(folder, 'dir', root, paths)
        for kind, folder in sorted(named.items())
    }


def _content(path: Path) -> str:
    """Hash a file's content, or the names and sizes of a folder's files."""
    if path.is_dir():
        files = (each for each in sorted(path.rglob('[!.]*')) if each.is_file())
        return digest([(each.relative_to(path).as_posix(), each.stat().st_size) for each in files])
    content = hashlib.sha256()
    with open(path, 'rb') as stream:
        while block := stream.read(1 << 20):
            content.update(block)
    return content.hexdigest()


def test_settings(value: Any, key: str = '') -> object:
    """Return a model's canonical settings, without those that act only in training."""
    if isinstance(value, Mapping):
        return {
            str(name): test_settings(item, str(name))
            for name, item in value.items()
            if item is not None and not _TRAINING_ONLY.fullmatch(str(name))
        }
    if isinstance(value, (list, tuple)):
        return [test_settings(item, key) for item in value]
    return _literal(value, key)


def _literal(value: object, key: str) -> object:
    """Reduce a setting's value to one form, however it was written."""
    if key == 'type':
        return type_name({'type': value}).replace('SyncBN', 'BN')
    if isinstance(value, (bool, int, float)):
        return float(value)
    if hasattr(value, 'tolist'):
        return test_settings(value.tolist())
    if value is None or isinstance(value, (str, range, os.PathLike)):
        return str(value)
    return getattr(value, '__name__', type(value).__name__)  # Its repr may hold an address.
