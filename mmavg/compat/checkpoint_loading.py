"""Safe loading through MMEngine's own checkpoint loader.

MMEngine 0.10.7 cannot read its training checkpoints on torch 2.6 and later, and unpickles
without limits on older torch and from URLs. Can go when it loads with an allow-list itself.
"""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator
from unittest import mock

from mmengine.runner import CheckpointLoader

from mmavg.checkpoint.reading import read_checkpoint
from mmavg.checkpoint.unpickling import register_safe_globals


def allow_mmengine_checkpoints() -> None:
    """Let `torch.load(weights_only=True)` read MMEngine's checkpoints on torch 2.6 and later."""
    register_safe_globals()


@contextmanager
def guarded_checkpoint_loading(trust: bool = False) -> Iterator[None]:
    """Send every checkpoint that MMEngine loads, from any scheme, through mmavg's reader."""
    load_by_scheme = CheckpointLoader.load_checkpoint

    def load_checkpoint(filename: str, *args: Any, **kwargs: Any) -> Any:
        def load(source: Any, map_location: Any = None, **ignored: Any) -> Any:
            return read_checkpoint(source, trust=trust, map_location=map_location, name=filename)

        with mock.patch('torch.load', load):
            return load_by_scheme(filename, *args, **kwargs)

    with mock.patch.object(CheckpointLoader, 'load_checkpoint', load_checkpoint):
        yield
