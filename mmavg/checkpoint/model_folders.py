"""Weights in a folder, as `from_pretrained` opens them: one file, or shards with an index."""

from __future__ import annotations

import json
import re
import shutil
from pathlib import Path
from typing import Any, Callable, Mapping

from mmavg.checkpoint.format import (
    FOLDER_META,
    Checkpoint,
    StateDict,
    is_safetensors,
    save_safetensors,
    save_torch,
)
from mmavg.utils.errors import InputError

_STEMS = (
    'adapter_model.safetensors',
    'model.safetensors',
    'adapter_model.bin',
    'pytorch_model.bin',
)
_TRAINING_STATE = re.compile(
    r'(optimizer|scheduler|scaler|rng_state|training_args|trainer_state|mmavg)\w*\.\w+'
)
Read = Callable[[Path], Checkpoint]


def shards_in(folder: Path) -> list[Path]:
    """The files that hold the weights. Empty for any other folder."""
    for name in _STEMS:
        index = folder / f'{name}.index.json'
        if (folder / name).is_file():
            return [folder / name]
        if index.is_file():
            try:
                names = json.loads(index.read_bytes())['weight_map'].values()
            except (ValueError, KeyError) as error:
                raise InputError(f'{index} is damaged ({error!r}). Restore it.') from None
            return [folder / each for each in sorted({Path(each).name for each in names})]
    return []


def read_folder(folder: Path, read: Read) -> Checkpoint:
    if not (shards := shards_in(folder)):
        raise InputError(f'{folder} has no weights such as model.safetensors. Check the path.')
    weights = {key: value for shard in shards for key, value in _weights(read(shard)).items()}
    meta = folder / FOLDER_META
    return {'state_dict': weights, 'meta': json.loads(meta.read_bytes()) if meta.is_file() else {}}


def _weights(shard: Checkpoint) -> StateDict:
    return shard.get('state_dict', shard)


def save_folder(weights: StateDict, like: Path, folder: Path, read: Read) -> None:
    """A folder with the config, the tokenizer and the shards of `like`, and with these weights."""
    folder.mkdir()
    shards = shards_in(like)
    for path in like.iterdir():
        if path.is_file() and path not in shards and not _TRAINING_STATE.fullmatch(path.name):
            shutil.copyfile(path, folder / path.name)
    for shard in shards:
        own = {key: weights[key] for key in _weights(read(shard))}
        if is_safetensors(shard):
            save_safetensors({'state_dict': own, 'meta': {}}, folder / shard.name)
        else:
            save_torch({key: tensor.clone() for key, tensor in own.items()}, folder / shard.name)


def save_folder_meta(folder: Path, meta: Mapping[str, Any]) -> None:
    (folder / FOLDER_META).write_text(json.dumps(meta, indent=1), encoding='utf-8')
