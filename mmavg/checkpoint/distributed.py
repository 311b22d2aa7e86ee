"""Reading a folder of `torch.distributed.checkpoint` in one process, one tensor at a time.

Torch's own reader would unpickle the folder's metadata without any restriction.
"""

from __future__ import annotations

import io
from functools import partial, reduce
from pathlib import Path
from typing import Any, Callable, NamedTuple, Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from mmavg.checkpoint.format import Checkpoint
from mmavg.utils.errors import InputError
from mmavg.utils.safe_loading import load_restricted, unpickle_without_objects

_METADATA = '.metadata'


def distributed_folder(folder: Path) -> Path | None:
    """Find the folder with the shards: this one, or the one in it that holds the model."""
    places = (folder, folder / 'pytorch_model_fsdp_0')
    return next((each for each in places if (each / _METADATA).is_file()), None)


class _Chunk(NamedTuple):
    corner: Sequence[int]
    path: Path
    offset: int
    length: int


class OnDisk(Tensor):
    """A tensor that stays on disk. Any operation reads its values, and keeps none."""

    read: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, shape: torch.Size, dtype: torch.dtype, read: Callable[[], Tensor]) -> OnDisk:
        self: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype)
        self.read = read
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return OnDisk(args[0].shape, args[0].dtype, args[0].read)
        return func(*tree_map(in_memory, args), **tree_map(in_memory, kwargs or {}))


def in_memory(value: Any) -> Any:
    """Read a value's data if it is still on disk."""
    return value.read() if isinstance(value, OnDisk) else value


def _assembled(shape: torch.Size, dtype: torch.dtype, chunks: Sequence[_Chunk]) -> Tensor:
    """Read a tensor's chunks, and put them together."""
    whole, filled = torch.empty(shape, dtype=dtype), 0
    for corner, path, offset, length in chunks:
        try:
            with open(path, 'rb') as stream:
                stream.seek(offset)
                part = load_restricted(io.BytesIO(stream.read(length)), map_location='cpu')
            whole[tuple(slice(at, at + size) for at, size in zip(corner, part.shape))] = part
        except Exception as error:  # Damaged pickles raise nearly every built-in type.
            raise InputError(
                f'{path} is missing or damaged ({error!r:.100}). Restore it.'
            ) from None
        filled += part.numel()
    if filled < whole.numel():
        raise InputError(f'{chunks[0].path.parent} lacks the share of a rank. Save it anew.')
    return whole


def read_distributed(folder: Path, read: Callable[[Path], Checkpoint]) -> Checkpoint:
    """Read a distributed checkpoint's tensors lazily, nested as they were saved.

    Lightning keeps its other entries in `meta.pt`, which `read` opens.
    """
    try:
        checkpoint = _tensors(folder, unpickle_without_objects(folder / _METADATA).state)
    except Exception as error:
        raise InputError(f'{folder / _METADATA} is damaged ({error!r:.100}). Restore it.') from None
    return {
        **(read(folder / 'meta.pt') if (folder / 'meta.pt').is_file() else {}),
        **_unwrapped(checkpoint),
    }


def _unwrapped(entries: dict[str, Any]) -> dict[str, Any]:
    """Take off the one further entry that torch's tutorials put around everything."""
    inner = next(iter(entries.values())) if len(entries) == 1 else None
    is_a_wrapper = isinstance(inner, dict) and any(isinstance(v, dict) for v in inner.values())
    return inner if is_a_wrapper and inner else entries


def _tensors(folder: Path, metadata: dict[str, Any]) -> dict[str, Any]:
    """Make a lazy tensor of each entry in the metadata."""
    chunks: dict[str, list[_Chunk]] = {}
    for index, place in metadata['storage_data'].items():
        where, name = place.state, Path(place.state['relative_path']).name
        chunk = _Chunk(
            index.state.get('offset') or (), folder / name, where['offset'], where['length']
        )
        chunks.setdefault(index.state['fqn'], []).append(chunk)
    nested: dict[str, Any] = {}
    for name, entry in metadata['state_dict_metadata'].items():
        if entry.name == 'TensorStorageMetadata':  # Other values are pickles, and no weights.
            properties, shape = entry.state['properties'].state, entry.state['size']
            dtype = properties['dtype'] if isinstance(properties, dict) else properties[0]
            *outer, key = (metadata.get('planner_data') or {}).get(name, [name])
            holder = reduce(lambda inner, part: inner.setdefault(part, {}), outer, nested)
            holder[key] = OnDisk(shape, dtype, partial(_assembled, shape, dtype, chunks[name]))
    return nested
