"""Distributed runs on machines without an accelerator.

MMEngine's launchers select a CUDA device, and its Runner passes `device_ids` to DDP, even on a
CPU. Can go when both check for a device first.
"""

from __future__ import annotations

from unittest import mock

from mmengine.config import Config
from mmengine.device import get_device
from mmengine.dist import init_dist, is_distributed


def prepare_cpu_ranks(cfg: Config) -> None:
    if cfg.get('launcher', 'none') == 'none' or get_device() != 'cpu':
        return
    if not is_distributed():
        dist_cfg = {**cfg.get('env_cfg', {}).get('dist_cfg', {}), 'backend': 'gloo'}
        with mock.patch('torch.cuda.set_device'):
            init_dist(cfg.launcher, **dist_cfg)
    wrapper = cfg.get('model_wrapper_cfg') or {
        'broadcast_buffers': False,
        'find_unused_parameters': cfg.get('find_unused_parameters', False),
    }
    cfg.model_wrapper_cfg = {**wrapper, 'device_ids': None}
