"""mmcv's common ops from torchvision, where mmcv has no compiled ones, as mmcv-lite has not.

Can go when mmcv ships compiled wheels for current torch releases.
"""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any, Callable, NoReturn

import torch
from torch import Tensor
from torch.nn.modules.utils import _pair

from mmavg.utils.errors import uses_onedl

_EXTENSION = 'mmcv._ext'


def use_torchvision_ops() -> bool:
    """Make `mmdet.models` importable and runnable without compiled mmcv. Call it first.

    Returns whether the stand-ins are in use: False with compiled ops, or without mmcv.

    Examples:
        >>> _ = mmavg.compat.use_torchvision_ops()
        >>> from mmcv.ops import nms
        >>> boxes = torch.tensor([[0.0, 0, 10, 10], [1, 1, 10, 10]])
        >>> nms(boxes, torch.tensor([0.6, 0.9]), iou_threshold=0.5)[1]
        tensor([1])
    """
    if isinstance(sys.modules.get(_EXTENSION), _StandInExtension):
        return True
    if find_spec('mmcv') is None or find_spec(_EXTENSION) is not None:
        return False
    extension = _StandInExtension(_EXTENSION)
    extension.__spec__ = ModuleSpec(_EXTENSION, loader=None)
    vars(extension)['nms'] = _nms
    sys.modules[_EXTENSION] = extension

    # Replacing whole autograd functions lets torchvision supply the backward passes.
    op: Any
    for module_name, function_class, op in (
        ('roi_align', 'RoIAlignFunction', roi_align),
        ('deform_conv', 'DeformConv2dFunction', deform_conv2d),
        ('modulated_deform_conv', 'ModulatedDeformConv2dFunction', modulated_deform_conv2d),
        ('focal_loss', 'SigmoidFocalLossFunction', sigmoid_focal_loss),
        ('multi_scale_deform_attn', 'MultiScaleDeformableAttnFunction', _deformable_attention),
    ):
        module = import_module(f'mmcv.ops.{module_name}')
        getattr(module, function_class).apply = staticmethod(op)
        if original := getattr(module, op.__name__, None):
            _replace_imports(original, op)
    return True


def _replace_imports(original: object, op: Callable[..., Tensor]) -> None:
    """Replace an op in the modules of mmcv that have imported it by name already."""
    for name, module in list(sys.modules.items()):
        if name.startswith('mmcv.') and vars(module).get(op.__name__) is original:
            setattr(module, op.__name__, op)


class _StandInExtension(ModuleType):
    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith('__'):
            raise AttributeError(name)
        return lambda *args, **kwargs: _refuse(name)


def _refuse(op: str) -> NoReturn:
    """Raise the error of an op that only compiled mmcv has."""
    remedy = (
        'Replace mmcv-lite with full mmcv: pip uninstall mmcv-lite && mim install "mmcv==2.1.0".'
    )
    if uses_onedl():
        remedy = (
            'Compile the ops of onedl-mmcv: MMCV_WITH_OPS=1 pip install --force-reinstall '
            '--no-deps --no-cache-dir --no-build-isolation onedl-mmcv'
        )
    raise NotImplementedError(f'The op {op} has no torchvision stand-in. {remedy}')


def _torchvision() -> Any:
    return import_module('torchvision.ops')


def _nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    boxes = boxes.to(torch.promote_types(boxes.dtype, torch.float32))
    if offset:
        boxes = torch.cat([boxes[:, :2], boxes[:, 2:] + offset], dim=1)
    return _torchvision().nms(boxes, scores.to(boxes.dtype), iou_threshold)


def roi_align(
    features: Tensor,
    rois: Tensor,
    output_size: Any,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    pool_mode: str = 'avg',
    aligned: bool = True,
) -> Tensor:
    """Run torchvision's RoIAlign with mmcv's arguments."""
    if pool_mode != 'avg':
        _refuse(f'RoIAlign(pool_mode={pool_mode!r})')
    return _torchvision().roi_align(
        features, rois.to(features.dtype), output_size, spatial_scale, sampling_ratio, aligned
    )


def modulated_deform_conv2d(
    features: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    *inferred_from_shapes: Any,
) -> Tensor:
    """Run torchvision's deformable convolution with mmcv's arguments."""
    # As in mmcv, the offset's dtype decides: under AMP it comes from an autocast convolution.
    return _torchvision().deform_conv2d(
        features.type_as(offset),
        offset,
        weight.type_as(offset),
        None if bias is None else bias.type_as(offset),
        _pair(stride),
        _pair(padding),
        _pair(dilation),
        None if mask is None else mask.type_as(offset),
    )


def deform_conv2d(features: Tensor, offset: Tensor, weight: Tensor, *geometry: Any) -> Tensor:
    """Run that convolution without a mask."""
    return modulated_deform_conv2d(features, offset, None, weight, None, *geometry)


def sigmoid_focal_loss(
    logits: Tensor,
    labels: Tensor,
    gamma: float = 2.0,
    alpha: float = 0.25,
    weight: Tensor | None = None,
    reduction: str = 'mean',
) -> Tensor:
    """Compute torchvision's focal loss with mmcv's arguments."""
    # The label that equals the class count is the background, whose row is all zeros.
    targets = labels[:, None] == torch.arange(logits.size(1), device=labels.device)
    loss = _torchvision().sigmoid_focal_loss(logits, targets.to(logits.dtype), alpha, gamma)
    if weight is not None:
        loss = loss * torch.cat([weight, weight.new_ones(1)])[labels, None]
    if reduction == 'none':
        return loss
    return loss.sum() / logits.size(0) if reduction == 'mean' else loss.sum()


def _deformable_attention(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor, step: int
) -> Tensor:
    """Run mmcv's own PyTorch version of deformable attention."""
    module = import_module('mmcv.ops.multi_scale_deform_attn')
    return module.multi_scale_deformable_attn_pytorch(
        value, shapes, locations.type_as(value), weights.type_as(value)
    )
