"""The callable copy of a model behind `AveragedModel.module`."""

from __future__ import annotations

import copy
from typing import Any, Mapping

import torch
from torch import Tensor, nn

from mmavg.averaging.live import LiveTensors
from mmavg.compat.modules import parts_of, unwrap, walk
from mmavg.errors import InputError


def make_twin(
    live: LiveTensors, tensors: Mapping[str, Tensor], device: torch.device | None
) -> nn.Module:
    """Copy the model's structure around `tensors`, without copying its own weights."""
    if live.is_sharded:
        raise InputError(
            'A sharded model cannot be copied. Use `with averaged.applied_to(model):`.'
        )
    memo: dict[int, Any] = {}
    for name, tensor in live.tensors.items():
        is_buffer = name in live.buffer_names
        memo[id(tensor)] = tensors[name] if is_buffer else nn.Parameter(tensors[name], False)
    for _, module in walk(live.model):
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:  # weight_norm recomputes these.
                memo[id(value)] = value.detach()
    try:
        twin = copy.deepcopy(unwrap(live.model), memo)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f'The model cannot be copied ({error}). Use `with averaged.applied_to(model):`.'
        ) from error
    follow_unaveraged_state(twin, live.model, device)
    return twin


def follow_unaveraged_state(twin: nn.Module, model: nn.Module, device: torch.device | None) -> None:
    """Copy non-persistent buffers and extra state, which the average does not hold."""
    sources = dict(walk(model))
    for prefix, module in walk(twin):
        source = sources[prefix]
        for name in parts_of(source).non_persistent:
            buffer = parts_of(source).buffers.get(name)
            if buffer is not None:
                own = buffer.detach().to(device or buffer.device, copy=True)
                parts_of(module).buffers[name] = own
        if type(source).set_extra_state is not nn.Module.set_extra_state:
            module.set_extra_state(copy.deepcopy(source.get_extra_state()))
