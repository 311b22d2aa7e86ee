"""All that touches private parts of MMEngine or torch. Each file says when it can go."""

from mmavg.compat.safe_loading import allow_mmengine_checkpoints
from mmavg.compat.torchvision_ops import use_torchvision_ops

__all__ = ['allow_mmengine_checkpoints', 'use_torchvision_ops']
