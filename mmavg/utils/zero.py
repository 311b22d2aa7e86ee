"""DeepSpeed's undocumented names. Can go when it has a public way to swap a rank's weights.

Under ZeRO 1 and 2 a module has whole parameters, as under DDP. Under ZeRO 3 each is empty between
its uses, and `ds_tensor` has this rank's part: flat, padded, and in the training's precision.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mmavg.utils.errors import InputError

_NEEDED = ('ds_tensor', 'ds_numel', 'ds_shape', 'ds_status', 'ds_process_group', 'partition')


def is_partitioned(parameter: object) -> bool:
    """Tell whether ZeRO 3 has partitioned a parameter."""
    return hasattr(parameter, 'ds_id')


def check(parameter: Any) -> None:
    """Refuse a partitioned parameter whose part mmavg cannot swap."""
    if missing := [name for name in _NEEDED if not hasattr(parameter, name)]:
        raise InputError(
            f'This DeepSpeed lacks a part that mmavg needs ({missing[0]}). Install 0.20, or use '
            'ZeRO stage 2.'
        )
    is_on_disk = 'nvme' in str(getattr(parameter.ds_tensor, 'final_location', None))
    has_a_copy = getattr(parameter, 'ds_zero_param_process_group', None) is not None
    if is_on_disk or has_a_copy or hasattr(parameter.ds_tensor, 'ds_quant_scale'):
        raise InputError(
            'mmavg cannot swap parameters that ZeRO keeps on NVMe, quantized or in a second '
            'partition. Turn that off, or run `mmavg average` on consolidated checkpoints.'
        )


def _span(parameter: Any) -> tuple[int, int]:
    """Return the first element of this rank's part, and its length without the padding."""
    size = parameter.ds_tensor.numel()
    first = min(size * dist.get_rank(parameter.ds_process_group), parameter.ds_numel)
    return first, min(size, parameter.ds_numel - first)


def address(parameter: Any) -> int:
    """Return where this rank's part lies in memory."""
    return parameter.ds_tensor.data_ptr()


def whole_shape(parameter: Any) -> torch.Size:
    """Return the shape of the gathered parameter."""
    return torch.Size(parameter.ds_shape)


def local(parameter: Any) -> Tensor:
    """Return this rank's part, without its padding."""
    check(parameter)
    return parameter.ds_tensor.detach()[: _span(parameter)[1]]


def share_of(whole: Tensor, parameter: Any) -> Tensor:
    """Cut this rank's part out of a whole tensor."""
    return whole.reshape(-1).narrow(0, *_span(parameter))


def gathered(share: Tensor, parameter: Any) -> Tensor:
    """Gather a whole tensor from all ranks' parts."""
    group = parameter.ds_process_group
    padded = share.new_zeros(parameter.ds_tensor.numel(), device=parameter.device)
    padded[: len(share)] = share
    parts = [torch.empty_like(padded) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, padded, group)
    return torch.cat(parts)[: parameter.ds_numel].view(whole_shape(parameter))


def release(parameter: Any) -> None:
    """Drop its gathered copy, which small ones keep, so that the next use fetches the parts."""
    check(parameter)
    if parameter.ds_status.name == 'AVAILABLE':
        parameter.partition()


def adopt_loaded_weights(model: nn.Module) -> None:
    """Have DeepSpeed's optimizer take the model's weights in place of its own float32 copies."""
    found = [getattr(model, 'optimizer', None)] if type(model).__name__ == 'DeepSpeedEngine' else []
    for parameter in model.parameters():  # The model may have been given without its engine.
        found += [getattr(parameter, name, None) for name in ('_z3_optimizer', '_zero_optimizer')]
    for optimizer in {id(each): each for each in found}.values():
        if hasattr(optimizer, 'refresh_fp32_params'):
            optimizer.refresh_fp32_params()  # type: ignore[union-attr]
