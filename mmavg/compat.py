"""For scripts of your own that use MMDetection with `mmcv-lite` or a recent torch."""

from mmavg.integrations.mmengine.loading import allow_mmengine_checkpoints
from mmavg.integrations.mmengine.torchvision_ops import use_torchvision_ops

__all__ = ['allow_mmengine_checkpoints', 'use_torchvision_ops']
