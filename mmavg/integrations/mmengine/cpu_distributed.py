"""Distributed runs on machines without an accelerator.

MMEngine's launchers select a CUDA device, and its runners pass one to DDP and FSDP, even on a
CPU. Can go when they check for a device first.
"""

from __future__ import annotations

import torch
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.dist import init_dist, is_distributed

from mmavg.utils.patching import replaced


def prepare_cpu_ranks(cfg: Config) -> None:
    """Start a gloo group and take the devices out of the config, if there is no GPU."""
    if cfg.get('launcher', 'none') == 'none' or get_device() != 'cpu':
        return
    if not is_distributed():
        dist_cfg = {**cfg.get('env_cfg', {}).get('dist_cfg', {}), 'backend': 'gloo'}
        with replaced(torch.cuda, 'set_device', lambda device: None):
            init_dist(cfg.launcher, **dist_cfg)
    ddp = {
        'broadcast_buffers': False,
        'find_unused_parameters': cfg.get('find_unused_parameters', False),
    }
    if 'FlexibleRunner' not in str(cfg.get('runner_type')):
        cfg.model_wrapper_cfg = {**(cfg.get('model_wrapper_cfg') or ddp), 'device_ids': None}
        return
    cfg.strategy = cfg.get('strategy') or {'type': 'DDPStrategy'}
    wrapper = cfg.strategy.get('model_wrapper')
    if 'FSDP' in str(cfg.strategy.type):
        cfg.strategy.model_wrapper = {**(wrapper or {}), 'device_id': 'cpu'}
    elif 'DDP' in str(cfg.strategy.type):
        cfg.strategy.model_wrapper = {**(wrapper or ddp), 'device_ids': None}
