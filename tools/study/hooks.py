"""What the study adds to a training."""

from __future__ import annotations

import math

import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

_HELD_SHARE, _FLOOR = 0.8, 0.15


@HOOKS.register_module()
class CoolingHook(Hook):
    """Lowers a held rate as `1 - sqrt(u)` in the last fifth of the run."""

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: object = None) -> None:
        progress = (runner.iter / runner.max_iters - _HELD_SHARE) / (1 - _HELD_SHARE)
        if progress > 0:
            for group in runner.optim_wrapper.param_groups:
                group['lr'] = group['initial_lr'] * (1 - (1 - _FLOOR) * math.sqrt(progress))


@HOOKS.register_module()
class BFloat16FeaturesHook(Hook):
    """Trains the backbone and the neck in mixed precision, which nearly halves FCOS's time."""

    def before_train(self, runner: Runner) -> None:
        model, extract = runner.model, runner.model.extract_feat

        def extract_feat(inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
            with torch.autocast('cpu', torch.bfloat16, enabled=model.training):
                return tuple(each.float() for each in extract(inputs))

        model.extract_feat = extract_feat
