"""Weights in, metrics out, with no trace left on the run. Nothing else validates."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from typing import Iterator

import torch
from mmengine import dist
from mmengine.hooks import EMAHook, Hook, IterTimerHook, RuntimeInfoHook, SyncBuffersHook
from mmengine.runner import Runner
from torch import nn

from mmavg.averaging.batchnorm import training_batchnorms
from mmavg.averaging.isolation import preserved, private_random_streams
from mmavg.averaging.live import LiveTensors, put, restored
from mmavg.averaging.tensors import STATISTICS
from mmavg.compat.modules import unwrap
from mmavg.compat.runners import can_run_forward
from mmavg.ranks import failing_together, on_rank_zero
from mmavg.scoring.passes import run_pass
from mmavg.scoring.refresh import refresh_on_training_data
from mmavg.scoring.weights import Overlay, Weights

# What these do before a validation concerns the run or other weights, not the ones to be scored.
_BOOKKEEPERS = (EMAHook, IterTimerHook, RuntimeInfoHook, SyncBuffersHook)


class Scorer:
    def __init__(self, runner: Runner, backup_device: torch.device | None = None) -> None:
        self.runner = runner
        self._backup_device = backup_device

    @contextmanager
    def holding(self, weights: Weights) -> Iterator[nn.Module]:
        """The model with `weights`, in training mode, as a fresh one has them after loading.

        Its mode methods are not called on the way out: those of an adapter that merges itself
        into a weight would round that weight. Its state is put back instead.
        """
        model = self.runner.model
        with ExitStack() as stack:
            with failing_together():
                stack.enter_context(private_random_streams(model))
                stack.enter_context(preserved(model))
                stack.enter_context(restored(model, self._backup_device))
                model.train()
                weights.copy_to(model)
            if dist.get_world_size() > 1:
                # Ranks differ in their BatchNorm statistics, and files hold those of rank 0.
                put(model, on_rank_zero(lambda: _buffers(model)))
            yield model

    def score(self, weights: Weights, dump_prefix: str, split: str = 'val') -> dict[str, object]:
        loop = getattr(self.runner, f'{split}_loop')
        with self.holding(weights), self._prepared_by_hooks(weights, split):
            return run_pass(self.runner, loop, dump_prefix)

    def can_refresh(self) -> bool:
        """Whether the model has BatchNorm layers that train, and a way to run them."""
        model = self.runner.model
        with self.holding(Overlay({})):
            return can_run_forward(self.runner) and bool(training_batchnorms(model))

    def refreshed(self, weights: Weights, batches: int, step: int) -> Overlay:
        """`weights` with BatchNorm statistics from training batches that depend on `step`."""
        with self.holding(weights) as model:
            refresh_on_training_data(self.runner, batches, step)
            statistics = {n: t for n, t in _buffers(model).items() if n.endswith(STATISTICS)}
        finite = {name: tensor for name, tensor in statistics.items() if tensor.isfinite().all()}
        return Overlay(finite, weights)

    @contextmanager
    def _prepared_by_hooks(self, weights: Weights, split: str) -> Iterator[None]:
        """Let hooks derive from the weights what a validation needs, such as a gallery."""
        model = self.runner.model
        calls = list(preparing_hooks(self.runner, split))
        hooks = [hook for hook, _ in calls]
        with ExitStack() as stack:
            if calls:
                stack.enter_context(preserved(model, hooks, exempt=self.runner))
            for part in (value for hook in hooks for value in vars(hook).values()):
                if isinstance(part, nn.Module) and unwrap(part) is not unwrap(model):
                    stack.enter_context(restored(part))
            for hook, stage in calls:
                getattr(hook, f'before_{stage}')(self.runner)
                # A hook that acts afterwards too may have swapped weights of its own in.
                if _overrides(hook, f'after_{stage}') and model.training:
                    weights.copy_to(model)
            yield


def preparing_hooks(runner: Runner, split: str) -> Iterator[tuple[Hook, str]]:
    for stage in (split, f'{split}_epoch'):
        for hook in runner.hooks:
            is_ours = type(hook).__module__.startswith('mmavg.')
            if _overrides(hook, f'before_{stage}') and not (
                is_ours or isinstance(hook, _BOOKKEEPERS)
            ):
                yield hook, stage


def _overrides(hook: Hook, stage: str) -> bool:
    return getattr(type(hook), stage) is not getattr(Hook, stage)


def _buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    live = LiveTensors(model)
    return {name: live.tensors[name].to('cpu', copy=True) for name in live.buffer_names}
