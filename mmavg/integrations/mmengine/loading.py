"""Safe loading through MMEngine's own checkpoint loader.

MMEngine 0.10.7 cannot read its training checkpoints on torch 2.6 and later, and unpickles
without limits on older torch and from URLs. Can go when it loads with an allow-list itself.
"""

from __future__ import annotations

import io
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, Iterator

import torch
from mmengine import fileio
from mmengine.runner import CheckpointLoader

from mmavg.checkpoint.format import KEY
from mmavg.checkpoint.reading import read_checkpoint
from mmavg.utils.patching import replaced
from mmavg.utils.safe_loading import allow_mmengine_objects, mmengine_objects_allowed


def allow_mmengine_checkpoints() -> None:
    """Let every `torch.load(weights_only=True)` of this process read MMEngine's checkpoints.

    It takes torch 2.6 or later. A `ConfigDict` comes back as a `dict`.

    Examples:
        >>> mmavg.compat.allow_mmengine_checkpoints()
        >>> torch.load('run/epoch_6.pth')['meta']['epoch']
        6
    """
    allow_mmengine_objects()


@lru_cache(maxsize=None)
def let_mmengine_load_its_checkpoints() -> None:
    """Widen torch's allow-list while MMEngine loads a checkpoint, and at no other time."""
    load = mmengine_objects_allowed()(CheckpointLoader.load_checkpoint)
    CheckpointLoader.load_checkpoint = staticmethod(load)  # type: ignore[method-assign]


@contextmanager
def reading_safely(trust: bool = False) -> Iterator[None]:
    """Send every checkpoint that MMEngine loads, from any scheme, through `read_checkpoint`.

    Of nested calls, the outer one decides.
    """
    let_mmengine_load_its_checkpoints()
    load_by_scheme = CheckpointLoader.load_checkpoint
    if load_by_scheme.__module__ == __name__:
        yield
        return

    def load(name: str, source: Any, map_location: object = None, **ignored: object) -> object:
        if not isinstance(map_location, (str, torch.device)):
            return read_checkpoint(source, trust=trust, map_location=map_location, name=name)
        # `resume` asks for the whole file on the GPU. Weights and averages get there by a copy.
        checkpoint = read_checkpoint(source, trust=trust, name=name)
        for key in checkpoint.keys() - {KEY, 'state_dict'}:
            checkpoint[key] = _moved(checkpoint[key], map_location)
        return checkpoint

    def load_checkpoint(filename: str, *args: Any, **kwargs: Any) -> object:
        with replaced(torch, 'load', partial(load, filename)):
            return load_by_scheme(filename, *args, **kwargs)

    with replaced(CheckpointLoader, 'load_checkpoint', staticmethod(load_checkpoint)):
        yield


def _moved(value: Any, device: str | torch.device) -> Any:
    """Move a tensor to a device, or in place those inside a dict or a list."""
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if isinstance(value, (dict, list)):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            value[key] = _moved(value[key], device)
    return value


def teach_loader(uri: str, backend_args: dict[str, Any] | None) -> None:
    """Let MMEngine load from the backend of `uri`. It saves through any, but loads through few."""

    def load(filename: str, map_location: Any = None) -> object:
        content = fileio.get(filename, backend_args=backend_args)
        return torch.load(io.BytesIO(content), map_location=map_location)

    if CheckpointLoader._get_checkpoint_loader(uri) is CheckpointLoader._schemes['']:
        CheckpointLoader.register_scheme(uri.partition('://')[0] + '://', load)


def exists_remotely(uri: str) -> bool:
    """Tell whether a remote file exists, as far as this machine can reach it."""
    try:
        return fileio.exists(uri)
    except Exception:  # The backend's package or credentials may be missing on this machine.
        return False
