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
class SNOOHook(Hook):
    """Takes a Nesterov step on the weights' change over each ten iterations (arXiv 2510.15830)."""

    priority = 'HIGH'  # Before the averages take their sample.

    def before_train(self, runner: Runner) -> None:
        self._fast = [each for each in runner.model.parameters() if each.requires_grad]
        self._slow = [each.detach().clone() for each in self._fast]
        self._outer = torch.optim.SGD(self._slow, lr=0.8, momentum=0.5, nesterov=True)

    @torch.no_grad()
    def after_train_iter(self, runner: Runner, *args: object, **kwargs: object) -> None:
        if not self.every_n_train_iters(runner, 10):
            return
        for slow, fast in zip(self._slow, self._fast):
            slow.grad = slow - fast
        self._outer.step()
        for slow, fast in zip(self._slow, self._fast):
            fast.copy_(slow)


@HOOKS.register_module()
class BFloat16FeaturesHook(Hook):
    """Trains the backbone and the neck in mixed precision, which nearly halves FCOS's time."""

    def before_train(self, runner: Runner) -> None:
        model, extract = runner.model, runner.model.extract_feat

        def extract_feat(inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
            with torch.autocast('cpu', torch.bfloat16, enabled=model.training):
                return tuple(each.float() for each in extract(inputs))

        model.extract_feat = extract_feat
