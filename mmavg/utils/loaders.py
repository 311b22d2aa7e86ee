"""Data loaders for an extra pass. Can go when a loader can be copied with workers of its own."""

from __future__ import annotations

import copy
from typing import Any

from torch.utils.data import DataLoader


def with_own_workers(loader: Any) -> Any:
    """Persistent workers keep their random streams, which an extra pass would advance."""
    if not isinstance(loader, DataLoader):
        return loader
    clone = copy.copy(loader)
    vars(clone).update(persistent_workers=False, _iterator=None)
    return clone
