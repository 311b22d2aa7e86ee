"""Following a model's parameters and buffers by name, without walking it on each update."""

from __future__ import annotations

from contextlib import contextmanager
from operator import attrgetter, getitem, is_
from typing import AbstractSet, Any, Iterator, Mapping

import torch
from torch import Tensor, nn

from mmavg.utils.modules import is_lazy, parts_of, walk
from mmavg.utils.packed import is_opaque
from mmavg.utils.sharding import address, is_a_shard, local, reshard


class _Layouts:
    """The shapes, strides, dtypes and devices that some tensors had."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = tensors
        self._vectors = [each for each in tensors if each.dim() == 1]
        self._matrices = [each for each in tensors if each.dim() > 1]
        self._whole, self._brief = self._in_whole(), self._in_brief()

    def _in_whole(self) -> list[object]:
        return [(each.shape, each.stride(), each.dtype, each.device) for each in self._tensors]

    def _in_brief(self) -> list[object]:
        """List the layouts in a form that is quicker to make.

        A tensor that has kept its memory has kept its dtype and its device.
        """
        return [
            *map(Tensor.data_ptr, self._tensors),
            *map(Tensor.numel, self._vectors),
            *map(attrgetter('shape'), self._matrices),
            *map(Tensor.stride, self._matrices),
        ]

    def hold(self) -> bool:
        """Tell whether the tensors still have those layouts."""
        if (brief := self._in_brief()) != self._brief:
            if self._in_whole() != self._whole:
                return False
            self._brief = brief
        return True


class LiveTensors:
    """The parameters and persistent buffers of a model; a tied one is there under every name.

    Of a sharded parameter, `tensors` has this rank's shard. Quantised tensors that support few
    operations are only named, in `opaque_names`.
    """

    @torch.no_grad()
    def __init__(self, model: nn.Module) -> None:
        reshard(model)
        self.model = model
        self.registered: dict[str, Tensor] = {}
        self.buffer_names: set[str] = set()
        self.lazy: dict[str, Tensor] = {}  # Those that have no values yet.
        self.opaque_names: set[str] = set()
        slots: list[tuple[Any, str]] = []
        for prefix, module in walk(model):
            parts = parts_of(module)
            slots += [(parts.children, name) for name, _ in parts.children.items()]
            for owner in (parts.parameters, parts.buffers):
                for name, tensor in owner.items():
                    if name in parts.non_persistent:
                        continue
                    slots.append((owner, name))
                    if tensor is not None and is_lazy(tensor):
                        self.lazy[prefix + name] = tensor
                    elif tensor is not None and is_opaque(tensor):
                        self.opaque_names.add(prefix + name)
                    elif tensor is not None and tensor.layout == torch.strided:
                        self.registered[prefix + name] = tensor
                        if owner is parts.buffers:
                            self.buffer_names.add(prefix + name)
        shares = {id(tensor): local(tensor) for tensor in self.registered.values()}
        self.tensors = {name: shares[id(tensor)] for name, tensor in self.registered.items()}
        self._sharded = list(filter(is_a_shard, self.registered.values()))
        self._addresses = list(map(address, self._sharded))
        self._owners = [owner for owner, _ in slots]
        self._keys = [key for _, key in slots]
        self._held = list(map(getitem, self._owners, self._keys))
        self._layouts = _Layouts(list(self.tensors.values()))

    @property
    def is_sharded(self) -> bool:
        """Whether this rank has only a share of some tensor."""
        return bool(self._sharded)

    @property
    def untrained_names(self) -> set[str]:
        """The names of the buffers and of the frozen parameters."""
        return {name for name, tensor in self.registered.items() if not tensor.requires_grad}

    def describes(self, model: nn.Module) -> bool:
        """Tell whether nothing in `model` was rebound, replaced, reshaped, moved or recast."""
        try:
            return (
                model is self.model
                and all(map(is_, map(getitem, self._owners, self._keys), self._held))
                and list(map(address, self._sharded)) == self._addresses
                and all(map(is_lazy, self.lazy.values()))
                and self._layouts.hold()
            )
        except KeyError:
            return False

    def put(self, tensors: Mapping[str, Tensor]) -> None:
        """Overwrite those of the model's tensors that `tensors` names."""
        for name, target in self.tensors.items():
            if name in tensors:
                overwrite(target, tensors[name])

    def undo_rebinding(self) -> None:
        """Put back the tensors and modules that the model held when this was made."""
        for owner, key, held in zip(self._owners, self._keys, self._held):
            if key not in owner or owner[key] is not held:
                owner[key] = held


@torch.no_grad()
def overwrite(target: Tensor, value: Tensor) -> None:
    """Give a tensor these values in place, also if its shape differs or it is expanded."""
    if target.shape != value.shape:
        target.data = value.to(target, copy=True)
    elif 0 in target.stride():
        # An expanded dimension is one element in memory, which copy_ refuses to write repeatedly.
        index = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in target.stride())
        target.detach()[index].copy_(value[index])
    else:
        target.detach().copy_(value)


def put(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Overwrite those of the model's tensors that `tensors` names."""
    LiveTensors(model).put(tensors)


@contextmanager
def restored(
    model: nn.Module, device: torch.device | None = None, untouched: AbstractSet[str] = frozenset()
) -> Iterator[None]:
    """Give the model back its exact weights on exit, from a back-up on `device`."""
    live = LiveTensors(model)
    at_risk = {name: tensor for name, tensor in live.tensors.items() if name not in untouched}
    copies: dict[int, Tensor] = {}
    for tensor in at_risk.values():
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor.detach().to(device or tensor.device, copy=True)
    try:
        yield
    finally:
        reshard(model)
        live.undo_rebinding()
        for tensor in at_risk.values():
            if tensor.dtype != copies[id(tensor)].dtype:  # The pass has cast the model.
                tensor.data = tensor.data.to(copies[id(tensor)].dtype)
        if not live.describes(model):
            live = LiveTensors(model)
        live.put({name: copies[id(tensor)] for name, tensor in at_risk.items()})
