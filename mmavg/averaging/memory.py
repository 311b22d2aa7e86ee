"""A bounded store of weight snapshots."""

from __future__ import annotations

import copy
import math
import operator
import pickle
import random
from pathlib import Path
from typing import Any, Mapping, NamedTuple

import torch
from torch import Tensor

from mmavg.utils.errors import InputError, check_choice, check_int
from mmavg.utils.files import PathLike, atomic_write
from mmavg.utils.modules import versions_of, with_versions
from mmavg.utils.safe_loading import load_restricted
from mmavg.utils.version import FORMAT, check_format

_FILE_NAME = 'weight_memory.pth'


class _Entry(NamedTuple):
    step: int
    model_state: Any
    optim_state: Any
    error: float | None


class WeightMemory:
    """Holds CPU copies of up to `size` state dicts, in their order of arrival.

    `eviction='oldest'` keeps the latest entries; `'worst'` keeps those with the lowest errors.

    `save` writes `weight_memory.pth`, which is `{'format': 1, 'entries': [...]}`. Each entry has
    `step`, `model_state`, `optim_state` and `error`.

    Examples:
        >>> memory = mmavg.WeightMemory(2, eviction='worst')
        >>> for step, error in enumerate([0.3, 0.9, 0.5]):
        ...     memory.update(step, model.state_dict(), error=error)
        >>> memory.get_attr('step')
        [0, 2]
    """

    def __init__(self, size: int, eviction: str = 'oldest') -> None:
        self.size = check_int('size', size, 1)
        self.eviction = check_choice('eviction', eviction, ('oldest', 'worst'))
        self._entries: dict[int, _Entry] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def update(
        self, step: Any, model_state: Any, optim_state: Any = None, error: Any = None
    ) -> None:
        """Add one entry, or one for each item of four lists. A repeated step replaces its entry."""
        if isinstance(step, (list, tuple)):
            columns = [step, model_state, optim_state, error]
            columns = [[None] * len(step) if column is None else column for column in columns]
            for name, column in zip(_Entry._fields, columns):
                if not isinstance(column, (list, tuple)) or len(column) != len(step):
                    raise InputError(f'With {len(step)} steps, {name} must be a list as long.')
            rows = list(zip(*columns))
        else:
            rows = [(step, model_state, optim_state, error)]
        for entry in [self._checked(*row) for row in rows]:
            self._insert(entry)
            if entry.step in self._entries:
                self._entries[entry.step] = _Entry(*_owned(tuple(entry), {}))

    def adopt(self, step: int, model_state: Any) -> None:
        """Add a snapshot that nothing else refers to, without copying it."""
        self._insert(self._checked(step, model_state, None, None))

    def _checked(self, step: Any, model_state: Any, optim_state: Any, error: Any) -> _Entry:
        """Make an entry, and refuse values that cannot be one."""
        if not isinstance(model_state, Mapping):
            raise InputError(f'model_state must be a state dict, not {type(model_state).__name__}.')
        error = None if error is None else float(error)
        if self.eviction == 'worst' and (error is None or math.isnan(error)):
            raise InputError(f"eviction='worst' needs a number as error; step {step} has {error}.")
        return _Entry(operator.index(step), model_state, optim_state, error)

    def _insert(self, entry: _Entry) -> None:
        """Add an entry, and evict one if the memory is then too full."""
        self._entries[entry.step] = entry
        if len(self._entries) > self.size:
            entries = list(self._entries.values())
            if self.eviction == 'worst':  # Of equal errors, the earlier entry stays.
                entries = [max(reversed(entries), key=operator.attrgetter('error'))]
            del self._entries[entries[0].step]

    def get_attr(self, name: str) -> list[Any]:
        """Return the `step`, `model_state`, `optim_state` or `error` of every entry."""
        check_choice('name', name, _Entry._fields)
        return [getattr(entry, name) for entry in self._entries.values()]

    def sample(self, k: int, seed: int | None = None) -> tuple[list[Any], ...]:
        """Remove `k` random entries and return their steps, model and optimizer states, errors."""
        if check_int('k', k, 1) > len(self):
            raise InputError(f'Cannot sample k={k} entries from a memory that holds {len(self)}.')
        steps = random.Random(seed).sample(list(self._entries), k)
        return tuple(map(list, zip(*(self._entries.pop(step) for step in steps))))

    def save(self, dir: PathLike) -> None:
        """Write the entries to a file in that folder."""
        entries = [entry._asdict() for entry in self._entries.values()]
        with atomic_write(Path(dir) / _FILE_NAME) as stream:
            torch.save({'format': FORMAT, 'entries': entries}, stream)

    def load(self, dir: PathLike) -> bool:
        """Replace the content with the saved entries that fit, and say whether any were saved."""
        path = Path(dir) / _FILE_NAME
        if not path.is_file():
            return False
        try:
            saved = load_restricted(str(path), map_location='cpu', mmap=True)
        except (RuntimeError, OSError, pickle.UnpicklingError) as error:
            raise InputError(
                f'{path} is damaged, or holds more than tensors and plain values: {error}'
            ) from error
        check_format(saved.get('format'), str(path))
        loaded = WeightMemory(self.size, self.eviction)
        for entry in saved['entries']:
            loaded.update(**entry)
        self._entries = loaded._entries
        return True


def _owned(value: Any, copies: dict[Any, Tensor]) -> Any:
    """Return a CPU copy of nested containers, in which tied tensors stay tied."""
    if isinstance(value, Tensor):
        if value.layout != torch.strided:
            return value.detach().to('cpu', copy=True)
        key = (value.device, value.data_ptr(), value.dtype, value.shape, value.stride())
        if key not in copies:
            copies[key] = value.detach().to('cpu', copy=True)
        return copies[key]
    if isinstance(value, Mapping):
        owned = {key: _owned(item, copies) for key, item in value.items()}
        versions = versions_of(value)
        return with_versions(owned, copy.deepcopy(versions)) if versions else owned
    if type(value) in (list, tuple):
        return type(value)(_owned(item, copies) for item in value)
    return copy.deepcopy(value)
