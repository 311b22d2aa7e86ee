"""A rank's own share of sharded weights, under FSDP and on DTensors.

Classes are known by name, since importing them is slow and their modules move between torch
releases. Can go when torch has one public way to reach and free the shards.
"""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator

from torch import Tensor, nn

from mmavg.utils.modules import unwrap

FSDP = 'FullyShardedDataParallel'
_SHARDED = (FSDP, 'FSDPModule', 'FlatParameter', 'DTensor', 'ShardedTensor', 'ColoParameter')


def is_a(value: object, *names: str) -> bool:
    return any(base.__name__ in names for base in type(value).__mro__)


def first_sharded(model: nn.Module) -> str | None:
    """In words, a part of the model that one rank has only a share of."""
    for name, part in (*model.named_modules(), *model.named_parameters()):
        if is_a(part, *_SHARDED, 'DeepSpeedEngine') or hasattr(part, 'ds_id'):
            kind = 'DeepSpeed ZeRO' if hasattr(part, 'ds_id') else type(part).__name__
            return f'{name or "The model"} is sharded ({kind})'
    return None


def local(tensor: Any) -> Tensor:
    return getattr(tensor, '_local_tensor', tensor)


def distributed_like(shard: Tensor, model_tensor: Any) -> Tensor:
    """`shard` as a DTensor, if the model's tensor is one."""
    if local(model_tensor) is model_tensor:
        return shard
    return type(model_tensor.detach())(shard, model_tensor._spec, requires_grad=False)


def reshard(model: nn.Module) -> None:
    """Drop what a forward pass left gathered, which would hide changes to the shards."""
    module: Any
    for module in model.modules():
        if is_a(module, 'FSDPModule'):
            module.reshard()
        elif is_a(module, FSDP) and module._is_root is not None:
            handle = module._handle
            if handle is not None and handle.uses_sharded_strategy:
                if not handle.needs_unshard():  # Before torch 2.3, freeing twice asserts.
                    handle.reshard(True)
                handle._prefetched = False


def has_flat_parameters(model: nn.Module) -> bool:
    return is_a(model, FSDP) and not model._use_orig_params


@contextmanager
def _whole_state_dicts(model: Any, rank0_only: bool) -> Iterator[None]:
    from torch.distributed.fsdp import FullStateDictConfig, StateDictType

    config = FullStateDictConfig(offload_to_cpu=True, rank0_only=rank0_only)
    with model.state_dict_type(model, StateDictType.FULL_STATE_DICT, config):
        yield


def whole_state_dict(model: nn.Module) -> dict[str, Any]:
    """Under FSDP every rank must call this, and only rank 0 gets the weights."""
    if not is_a(model, FSDP):
        return unwrap(model).state_dict()
    with _whole_state_dicts(model, rank0_only=True):
        return model.state_dict()


def load_whole_state_dict(model: nn.Module, state_dict: dict[str, Any]) -> None:
    with _whole_state_dicts(model, rank0_only=False):
        model.load_state_dict(state_dict, strict=False)


def saves_whole_weights(model: Any) -> bool:
    """Whether this is an FSDP model whose checkpoints hold the gathered weights."""
    return is_a(model, FSDP) and model._state_dict_type.name == 'FULL_STATE_DICT'
