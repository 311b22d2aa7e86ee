"""Following a model's parameters and buffers by name, without walking it on each update."""

from __future__ import annotations

from operator import getitem, is_
from typing import Any, Iterator

import torch
from torch import Tensor, nn

_data_ptr = Tensor.data_ptr


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside any DDP and `torch.compile` wrappers."""
    while True:
        if isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
            module = module.module
        elif '_orig_mod' in module._modules:
            module = module.get_submodule('_orig_mod')
        else:
            return module


def walk(module: nn.Module, prefix: str = '') -> Iterator[tuple[str, nn.Module]]:
    """Every module under each of its names, as (key prefix, module), with wrappers left out."""
    module = unwrap(module)
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from walk(child, f'{prefix}{name}.')


class LiveTensors:
    """The parameters and persistent buffers of a model; a tied one is there under every name."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.tensors: dict[str, Tensor] = {}
        self.buffer_names: set[str] = set()
        slots: list[tuple[Any, str]] = []
        for prefix, module in walk(model):
            slots += [(module._modules, name) for name, _ in module._modules.items()]
            for owner in (module._parameters, module._buffers):
                for name, tensor in owner.items():
                    if name in module._non_persistent_buffers_set:
                        continue
                    slots.append((owner, name))
                    if tensor is not None and tensor.layout == torch.strided:
                        self.tensors[prefix + name] = tensor
                        if owner is module._buffers:
                            self.buffer_names.add(prefix + name)
        self._owners = [owner for owner, _ in slots]
        self._keys = [key for _, key in slots]
        self._held = list(map(getitem, self._owners, self._keys))
        self._watched = list({id(tensor): tensor for tensor in self.tensors.values()}.values())
        self._addresses = list(map(_data_ptr, self._watched))

    def describes(self, model: nn.Module) -> bool:
        """False once anything was rebound, replaced, moved or recast.

        Both passes run in C. An address cannot be reused while the store holds a view of it.
        """
        try:
            return (
                model is self.model
                and all(map(is_, map(getitem, self._owners, self._keys), self._held))
                and list(map(_data_ptr, self._watched)) == self._addresses
            )
        except KeyError:
            return False

    def undo_rebinding(self) -> None:
        """Put back the tensors and modules that the model held when this was made."""
        for owner, key, held in zip(self._owners, self._keys, self._held):
            if owner[key] is not held:
                owner[key] = held
