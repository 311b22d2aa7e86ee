"""Which weights stand still, so that no average needs a copy of them."""

from __future__ import annotations

import re
from typing import Iterable

import torch
from torch import Tensor, nn

from mmavg.averaging.live import LiveTensors
from mmavg.utils.modules import walk
from mmavg.utils.packed import buffers_are_weights


class Frozen:
    """The weights that do not train, until they are seen to be unfrozen or to change."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        live = LiveTensors(model)
        self._parameters = {name: live.registered[name] for name in frozen_names(live)}
        self._checksums = _checksums(live, self._parameters)

    @property
    def names(self) -> set[str]:
        """The names of the parameters that are still taken as frozen."""
        return set(self._parameters)

    def unfrozen(self) -> set[str]:
        """Name those of them that require a gradient now."""
        return {name for name, parameter in self._parameters.items() if parameter.requires_grad}

    def changed(self) -> set[str]:
        """Name those of them whose values have changed, as those of a mean teacher do.

        This reads them all, and waits for the device.
        """
        if not self._parameters:
            return set()
        now = _checksums(LiveTensors(self._model), self._parameters)
        return {name for name in self._parameters if now.get(name) != self._checksums[name]}

    def release(self, names: Iterable[str]) -> None:
        """Stop taking these parameters as frozen."""
        for name in names:
            del self._parameters[name]


def frozen_names(live: LiveTensors) -> set[str]:
    """Name the weights that neither an optimizer nor a change of mode writes to."""
    merging = _merged_into(live.model)
    untrained = (live.untrained_names - live.buffer_names) | weights_in_buffers(live)
    return {name for name in untrained if id(live.registered[name]) not in merging}


def weights_in_buffers(live: LiveTensors) -> set[str]:
    """Name the buffers that are frozen weights. Any other buffer may change at any time."""
    layers = {prefix for prefix, module in walk(live.model) if buffers_are_weights(module)}
    return {name for name in live.buffer_names if re.sub(r'[^.]*$', '', name) in layers}


def _merged_into(model: nn.Module) -> set[int]:
    """Collect the ids of the parameters that an adapter may add itself to in `eval()`."""
    found: set[int] = set()
    for _, module in walk(model):
        if (type(module).train, type(module).eval) != (nn.Module.train, nn.Module.eval):
            near = [p for each in (module, *module.children()) for p in _own_tensors(each)]
            if any(parameter.requires_grad for parameter in near):
                found.update(map(id, near))
    return found


def _own_tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def _checksums(live: LiveTensors, names: Iterable[str]) -> dict[str, int]:
    return {name: _checksum(live.tensors[name]) for name in names if name in live.tensors}


def _checksum(tensor: Tensor) -> int:
    """Sum a tensor's bytes, which tells a change of its values at little cost."""
    if tensor.numel() == 0 or tensor.is_meta:
        return 0
    octets = tensor.data.reshape(-1).view(torch.uint8)
    is_aligned = len(octets) % 4 == 0 and octets.storage_offset() % 4 == 0
    return int((octets.view(torch.int32) if is_aligned else octets).sum(dtype=torch.int32))
