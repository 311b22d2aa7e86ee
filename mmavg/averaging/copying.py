"""The callable copy of a model behind `AveragedModel.module`."""

from __future__ import annotations

import copy
from contextlib import contextmanager
from typing import Any, Iterator, Mapping

import torch
from torch import Tensor, nn

from mmavg.averaging.live import LiveTensors
from mmavg.averaging.store import at_least_float32
from mmavg.utils.errors import InputError
from mmavg.utils.modules import parts_of, unwrap, walk


class ModuleCopy:
    """A copy of a model that shares an average's tensors.

    `module.to(...)` may give it tensors of its own, and the average may get new ones. The two are
    then kept equal by copying.
    """

    def __init__(
        self, live: LiveTensors, tensors: Mapping[str, Tensor], device: torch.device | None
    ) -> None:
        self.module = _copy_around(live, tensors, device)

    def _unshared(self, stored: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Yield the module's tensors that no longer are those of the average."""
        for name, own in LiveTensors(self.module).tensors.items():
            shared = stored.get(name, own)
            if own.shape == shared.shape and own.data_ptr() != shared.data_ptr():
                yield name, own

    @torch.no_grad()
    def pull(self, stored: Mapping[str, Tensor]) -> None:
        """Take over what was written to the module's own tensors, as `update_bn` does."""
        for name, own in self._unshared(stored):
            if not torch.equal(own, stored[name].to(own)):
                stored[name].copy_(own)

    @torch.no_grad()
    def push(self, stored: Mapping[str, Tensor]) -> None:
        """Give the module's own tensors the average's values."""
        for name, own in self._unshared(stored):
            own.copy_(stored[name])


def _copy_around(
    live: LiveTensors, tensors: Mapping[str, Tensor], device: torch.device | None
) -> nn.Module:
    """Copy the model's structure around `tensors`, without copying its own weights."""
    if live.is_sharded:
        raise InputError(
            'A sharded model cannot be copied. Use `with averaged.applied_to(model):`.'
        )
    memo: dict[int, Any] = {}
    for name, tensor in live.tensors.items():
        own = tensors[name]
        if own.is_floating_point():  # A frozen one is the model's, and not yet like the others.
            own = own.to(device or own.device, at_least_float32(own.dtype))
        memo[id(tensor)] = own if name in live.buffer_names else nn.Parameter(own, False)
    for _, module in walk(live.model):
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:  # weight_norm recomputes these.
                memo[id(value)] = value.detach()
    try:
        clone = copy.deepcopy(unwrap(live.model), memo)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f'The model cannot be copied ({error}). Use `with averaged.applied_to(model):`.'
        ) from error
    with in_training_mode(clone):
        follow_unaveraged_state(clone, live.model, device)
    return clone


@contextmanager
def in_training_mode(clone: nn.Module) -> Iterator[None]:
    """Hold a model in training mode while its weights change.

    What `eval()` derives from them, such as a merged adapter, is then derived anew.
    """
    modes = {module: module.training for module in clone.modules()}
    if not all(modes.values()):
        clone.train()
    try:
        yield
    finally:
        for module, mode in modes.items():
            if module.training != mode and mode:
                module.train()
            elif module.training != mode:
                module.eval()


def follow_unaveraged_state(
    clone: nn.Module, model: nn.Module, device: torch.device | None
) -> None:
    """Copy non-persistent buffers and extra state, which the average does not hold."""
    sources = dict(walk(model))
    for prefix, module in walk(clone):
        source = sources[prefix]
        for name in parts_of(source).non_persistent:
            buffer = parts_of(source).buffers.get(name)
            if buffer is not None:
                own = buffer.detach().to(device or buffer.device, copy=True)
                parts_of(module).buffers[name] = own
        if type(source).set_extra_state is not nn.Module.set_extra_state:
            module.set_extra_state(copy.deepcopy(source.get_extra_state()))
