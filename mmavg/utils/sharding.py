"""A rank's own share of sharded weights, under FSDP, on DTensors and under ZeRO 3.

Classes are known by name, since importing them is slow and their modules move between torch
releases. Can go when torch has one public way to reach and free the shards.
"""

from __future__ import annotations

from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Iterator, Mapping

import torch
from torch import Tensor, nn

from mmavg.utils import zero
from mmavg.utils.errors import InputError
from mmavg.utils.modules import unwrap, versions_of, with_versions
from mmavg.utils.ranks import is_rank_zero

FSDP = 'FullyShardedDataParallel'
_SHARDED = (FSDP, 'FSDPModule', 'FlatParameter', 'DTensor', 'ShardedTensor', 'ColoParameter')


def is_a(value: object, *names: str) -> bool:
    """Tell whether a value's class, or one of its bases, has one of these names."""
    return any(base.__name__ in names for base in type(value).__mro__)


def first_sharded(model: nn.Module) -> str | None:
    """Name a part of the model that one rank has only a share of, if there is one."""
    for name, part in (*model.named_modules(), *model.named_parameters()):
        if is_a(part, *_SHARDED, 'DeepSpeedEngine') or zero.is_partitioned(part):
            kind = 'DeepSpeed ZeRO' if zero.is_partitioned(part) else type(part).__name__
            return f'{name or "The model"} is sharded ({kind})'
    return None


def check_reachable(model: nn.Module) -> None:
    """Refuse shards that only MMEngine's strategies can gather, or that nothing can."""
    for name, part in (*model.named_modules(), *model.named_parameters()):
        if zero.is_partitioned(part) and isinstance(part, Tensor):
            zero.check(part)
        elif is_a(part, FSDP, 'FlatParameter', 'ShardedTensor', 'ColoParameter', 'PipelineEngine'):
            raise InputError(
                f'{name or "The model"} is sharded as a {type(part).__name__}, whose weights mmavg '
                'cannot score and write. Use FSDP2 (fully_shard), DeepSpeed ZeRO or DDP.'
            )


def is_a_shard(tensor: object) -> bool:
    """Tell whether it is a DTensor or a parameter of ZeRO 3."""
    return hasattr(tensor, '_local_tensor') or zero.is_partitioned(tensor)


def has_shards(model: nn.Module) -> bool:
    """Tell whether the model is sharded, also while FSDP2 has its parameters gathered."""
    is_wrapped = any(is_a(module, 'FSDPModule') for module in model.modules())
    return is_wrapped or any(map(is_a_shard, model.parameters()))


def local(tensor: Any) -> Tensor:
    """Return this rank's share of a tensor, in the model's own memory."""
    if zero.is_partitioned(tensor):
        return zero.local(tensor)
    return getattr(tensor, '_local_tensor', tensor)


def address(shard: Any) -> int:
    """Return where this rank's share of a sharded tensor lies in memory."""
    return zero.address(shard) if zero.is_partitioned(shard) else shard._local_tensor.data_ptr()


def whole_shape(tensor: Tensor) -> torch.Size:
    """Return the shape that a tensor has when all its shares are gathered."""
    return zero.whole_shape(tensor) if zero.is_partitioned(tensor) else tensor.shape


def distributed_like(share: Tensor, model_tensor: Any) -> Tensor:
    """Wrap `share` as a DTensor, if the model's tensor is one."""
    if not hasattr(model_tensor, '_local_tensor'):
        return share
    # torch.save fails on a DTensor that begins in the middle of its storage.
    share = share.clone() if share.storage_offset() else share
    spec = replace(
        model_tensor._spec, tensor_meta=model_tensor._spec.tensor_meta._replace(dtype=share.dtype)
    )
    return type(model_tensor.detach())(share, spec, requires_grad=False)


def share_of(whole: Tensor, model_tensor: Any) -> Tensor:
    """Return the part that this rank holds of a tensor like that sharded one.

    It takes no other rank.
    """
    if zero.is_partitioned(model_tensor):
        return zero.share_of(whole, model_tensor)
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = model_tensor.device_mesh, model_tensor.placements
    return distribute_tensor(whole.detach(), mesh, placements, src_data_rank=None).to_local()


def gathered(shares: Mapping[str, Any], like: Mapping[str, Any]) -> dict[str, Any]:
    """Gather on rank 0's CPU the whole of each share, as `like` has it sharded under its key.

    Every rank must call this. The others hold one whole tensor at a time, and get nothing.
    """
    whole: dict[int, Any] = {}
    for key, share in shares.items():
        if id(share) not in whole:  # A tied one is gathered once.
            value = _whole(share, like[key]) if is_a_shard(like.get(key)) else share
            if not is_rank_zero():
                value = None
            elif isinstance(value, Tensor):
                value = value.detach().to('cpu', copy=True)
            whole[id(share)] = value
    return {key: whole[id(share)] for key, share in shares.items() if is_rank_zero()}


def _whole(share: Tensor, model_tensor: Any) -> Tensor:
    if zero.is_partitioned(model_tensor):
        return zero.gathered(share, model_tensor)
    on_device = local(share).detach().to(model_tensor.device_mesh.device_type)
    return distributed_like(on_device, model_tensor).full_tensor()  # type: ignore[attr-defined]


def reshard(model: nn.Module) -> None:
    """Drop what a forward pass left gathered, which would hide changes to the shards."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return  # Nothing can be sharded, and the search below is slow.
    for parameter in filter(zero.is_partitioned, model.parameters()):
        zero.release(parameter)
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
    """Tell whether FSDP has joined the model's parameters, so that they have no names."""
    return is_a(model, FSDP) and not model._use_orig_params


@contextmanager
def _whole_state_dicts(model: Any, rank0_only: bool) -> Iterator[None]:
    """Have an FSDP model save and load whole tensors within the block."""
    from torch.distributed.fsdp import FullStateDictConfig, StateDictType

    config = FullStateDictConfig(offload_to_cpu=True, rank0_only=rank0_only)
    with model.state_dict_type(model, StateDictType.FULL_STATE_DICT, config):
        yield


def whole_state_dict(model: nn.Module) -> dict[str, Any]:
    """Return the model's state dict with whole tensors.

    Of a sharded model every rank must call this, and only rank 0 gets the weights.
    """
    if has_shards(model) and not is_a(model, FSDP):
        reshard(model)
        own = unwrap(model).state_dict(keep_vars=True)
        shares = {id(each): local(each) for each in own.values()}
        whole = gathered({key: shares[id(each)] for key, each in own.items()}, own)
        return with_versions(whole, versions_of(own))
    if not is_a(model, FSDP):
        return unwrap(model).state_dict()
    with _whole_state_dicts(model, rank0_only=True):
        return model.state_dict()


def load_whole_state_dict(model: nn.Module, state_dict: dict[str, Any]) -> None:
    """Load whole tensors into an FSDP model."""
    with _whole_state_dicts(model, rank0_only=False):
        model.load_state_dict(state_dict, strict=False)


def saves_whole_weights(model: Any) -> bool:
    """Tell whether this is an FSDP model whose checkpoints hold the gathered weights."""
    return is_a(model, FSDP) and model._state_dict_type.name == 'FULL_STATE_DICT'
