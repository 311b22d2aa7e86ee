"""Weights in a folder, as `from_pretrained` opens them: files, shards and subfolders."""

from __future__ import annotations

import json
import re
import shutil
from collections import defaultdict
from pathlib import Path
from typing import AbstractSet, Any, Callable, Iterable, Iterator, Mapping, NamedTuple, Sequence

from mmavg.checkpoint.distributed import distributed_folder
from mmavg.checkpoint.format import (
    EMA_KEY,
    FOLDER_META,
    Checkpoint,
    StateDict,
    is_safetensors,
    save_safetensors,
    save_torch,
)
from mmavg.utils.errors import InputError

# The names of a model's own weights. Of the first that a folder has, the keys get no prefix.
_MAIN = ('adapter_model', 'model', 'diffusion_pytorch_model', 'pytorch_lora_weights')
_TRAINING_STATE = re.compile(
    r'(optimizer|scheduler|scaler|sampler|dl_state_dict)(_\w+)?\.(pt|bin)|trainer_state\.json'
    r'|(rng_state|random_states|custom_checkpoint|training_args|mmavg)\w*\.\w+|latest|zero_to_fp32.py'
)
_OTHER_FOLDERS = re.compile(
    r'[._].*|(checkpoint|epoch|step)[-_]\d+|checkpoints|set_aside|kept|runs|wandb|onnx'
    r'|openvino|global_step\d+|(pytorch_model_fsdp|optimizer)(_\d+)?'
)
# Weights that mmavg cannot average. Beside a mean they would be another model.
_OTHER_FORMATS = ('.onnx', '.onnx_data', '.h5', '.msgpack', '.ot', '.gguf', '.tflite', '.ckpt')
_WEIGHTS = re.compile(r'.*\.(safetensors|pth?)|.*(model|weights).*\.bin', re.IGNORECASE)
_SHARD = re.compile(r'[-.]\d{5}-of-\d{5}')
PART_SEPARATOR = ':'  # Between a further part's name and a key, as in `2_Dense/model:linear.bias`.
SHARD_BYTES = 500_000_000  # Of a result whose inputs suggest no size.
Read = Callable[[Path], Checkpoint]


def _files(folder: Path) -> Iterator[Path]:
    """Yield the files that belong to the model, in its subfolders too."""
    for path in sorted(folder.iterdir()):
        if path.is_dir():
            if not (_OTHER_FOLDERS.fullmatch(path.name) or _is_an_ema(path)):
                yield from _files(path)
        elif not _TRAINING_STATE.fullmatch(path.name):
            yield path


def _is_an_ema(folder: Path) -> bool:
    """Tell whether a folder is the EMA of the part beside it, as `unet_ema` is of `unet`."""
    part = re.fullmatch(r'(.+)_ema', folder.name)
    return part is not None and folder.with_name(part[1]).is_dir()


def ema_shards_in(folder: Path) -> list[Shard]:
    """List the files of the EMAs that diffusers' scripts save, with their parts' prefixes."""
    return [
        Shard(f'{ema.name[: -len("_ema")]}/{_part_of(path.name)}{PART_SEPARATOR}', path)
        for ema in sorted(filter(_is_an_ema, folder.glob('*_ema/')))
        for path in parts_in(ema).get('', [])
    ]


def _part_of(name: str) -> str:
    """Give the same weights one name in any format and precision, and in all their shards."""
    stem = _SHARD.sub('', name).partition('.')[0]
    return re.sub(r'^pytorch_model(_fsdp)?', 'model', stem)


def is_model_folder(folder: Path) -> bool:
    """Tell whether a folder holds a model, an adapter or a pipeline."""
    below = [each for each in folder.glob('*/') if not _OTHER_FOLDERS.fullmatch(each.name)]
    is_saved = (folder / FOLDER_META).is_file() or re.fullmatch(r'checkpoint-\d+', folder.name)
    if not is_saved and not (folder / 'model_index.json').is_file():
        below = [each for each in below if (each / 'adapter_config.json').is_file()]
    files = (path for each in (folder, *below) for path in each.glob('*'))
    return any(_is_main(path) for path in files) or distributed_folder(folder) is not None


def _is_main(path: Path) -> bool:
    return path.suffix in ('.safetensors', '.bin') and _part_of(path.name) in _MAIN


def parts_in(folder: Path) -> dict[str, list[Path]]:
    """Return the files of each set of weights, by the prefix of its keys.

    The model's own has none.
    """
    formats: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for path in _files(folder):
        if not _WEIGHTS.fullmatch(path.name):
            continue
        part = (path.parent.relative_to(folder) / _part_of(path.name)).as_posix()
        formats[part][_SHARD.sub('', path.name)].append(path)
    parts = {}
    for part, by_name in formats.items():
        # Safetensors first, and of those the one that is no variant such as `.fp16`.
        name = min(by_name, key=lambda name: (not is_safetensors(name), len(name)))
        parts[part] = _indexed(by_name[name], name)
    main = next((name for name in _MAIN if name in parts), None)
    return {'' if part == main else part + PART_SEPARATOR: each for part, each in parts.items()}


def _indexed(files: list[Path], name: str) -> list[Path]:
    """List a model's shards by its index, which leaves out those of an earlier save."""
    whole, index = files[0].with_name(name), files[0].with_name(f'{name}.index.json')
    if whole in files:
        return [whole]
    if not index.is_file():
        return files
    try:
        names = json.loads(index.read_bytes())['weight_map'].values()
    except (ValueError, KeyError) as error:
        raise InputError(f'{index} is damaged ({error!r}). Restore it.') from None
    return [index.with_name(each) for each in sorted({Path(each).name for each in names})]


class Shard(NamedTuple):
    """One file of weights in a folder, with the prefix that its keys get."""

    prefix: str
    path: Path


def shards_in(folder: Path) -> list[Shard]:
    """List all files of weights in a model's folder."""
    return [Shard(prefix, file) for prefix, files in parts_in(folder).items() for file in files]


def read_shards(shards: Iterable[Shard], read: Read) -> StateDict:
    """Read these files into one state dict."""
    return {
        prefix + key: value
        for prefix, file in shards
        for key, value in _weights(read(file)).items()
    }


def read_folder(folder: Path, read: Read) -> Checkpoint:
    """Read a model's folder as if it were one checkpoint."""
    if not (shards := shards_in(folder)):
        raise InputError(f'{folder} has no weights such as model.safetensors. Check the path.')
    weights, meta = read_shards(shards, read), folder / FOLDER_META
    checkpoint = {
        'state_dict': weights,
        'meta': json.loads(meta.read_bytes()) if meta.is_file() else {},
    }
    if ema := read_shards(ema_shards_in(folder), read):
        checkpoint[EMA_KEY] = {key: ema.get(key, value) for key, value in weights.items()}
    return checkpoint


def split_parts(weights: StateDict) -> dict[str, StateDict]:
    """Return a folder's weights by their part, each under the keys that its files have."""
    parts: dict[str, StateDict] = defaultdict(dict)
    for key, value in weights.items():
        part, _, name = key.rpartition(PART_SEPARATOR)
        parts[part][name] = value
    return dict(parts)


def part_for(weights: StateDict, keys: AbstractSet[str]) -> StateDict | None:
    """Return the first part of a folder's weights that a model with these keys can load."""
    parts = split_parts(weights)
    return next(
        (parts[name] for name in sorted(parts, key=len) if parts[name].keys() <= keys), None
    )


def _weights(shard: Checkpoint) -> StateDict:
    return shard.get('state_dict', shard)


def save_folder(
    weights_of: Callable[[Sequence[str]], StateDict], like: Path, folder: Path, read: Read
) -> None:
    """Write a folder like `like`, with the weights that `weights_of` gives for each file."""
    shards = shards_in(like)
    kept = {f'{_SHARD.sub("", each.path.name)}.index.json' for each in shards}
    for path in _files(like):
        is_weights = _WEIGHTS.fullmatch(path.name) or path.suffix in _OTHER_FORMATS
        is_stale_index = '.index.' in path.name and path.name not in kept
        (folder / path.relative_to(like)).parent.mkdir(parents=True, exist_ok=True)
        if not (is_weights or is_stale_index):
            shutil.copyfile(path, folder / path.relative_to(like))
    for shard in shards:
        keys = list(read_shards([shard], read))
        _save_shard(weights_of(keys), shard.prefix, folder / shard.path.relative_to(like))


def save_as_shards(
    weights_of: Callable[[Sequence[str]], StateDict], sizes: Mapping[str, int], folder: Path
) -> None:
    """Write weights that come from no such folder as safetensors files with an index."""
    groups: list[list[str]] = []
    room = 0
    for key, size in sizes.items():
        if size > room or not groups:
            groups.append([])
            room = SHARD_BYTES
        groups[-1].append(key)
        room -= size
    folder.mkdir()
    names = [f'model-{n:05}-of-{len(groups):05}.safetensors' for n in range(1, len(groups) + 1)]
    for name, keys in zip(names if len(groups) > 1 else ['model.safetensors'], groups):
        _save_shard(weights_of(keys), '', folder / name)
    if len(groups) > 1:
        places = {key: name for name, keys in zip(names, groups) for key in keys}
        index = {'metadata': {'total_size': sum(sizes.values())}, 'weight_map': places}
        (folder / 'model.safetensors.index.json').write_text(json.dumps(index, indent=1))


def _save_shard(weights: StateDict, prefix: str, path: Path) -> None:
    """Write one file of weights, in the format that its name asks for."""
    own = {key[len(prefix) :]: value for key, value in weights.items()}
    if is_safetensors(path):
        save_safetensors({'state_dict': own, 'meta': {}}, path)
    else:
        save_torch(own, path)


def save_folder_meta(folder: Path, meta: Mapping[str, Any]) -> None:
    """Write mmavg's meta into a model's folder."""
    (folder / FOLDER_META).write_text(json.dumps(meta, indent=1), encoding='utf-8')
