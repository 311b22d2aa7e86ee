"""What the hooks need to know about a run that is training."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any, Iterator

from mmengine.hooks import CheckpointHook
from mmengine.hooks import EMAHook as StockEMAHook
from mmengine.optim import OptimWrapperDict
from mmengine.runner import IterBasedTrainLoop, Runner


def counts_epochs(runner: Runner) -> bool:
    return not isinstance(runner.train_loop, IterBasedTrainLoop)


def unit_name(by_epoch: bool) -> str:
    return 'epoch' if by_epoch else 'iteration'


def file_step(runner: Runner) -> int:
    """The N of file names, during validation and after training."""
    return runner.epoch if counts_epochs(runner) else runner.iter


def iteration_at(runner: Runner, epochs: int) -> int:
    """The iteration count after `epochs` epochs, also if a resume changed the epoch length."""
    return runner.iter + (epochs - runner.epoch) * len(runner.train_dataloader)


def resolve_begin(runner: Runner, begin: float, by_epoch: bool) -> int:
    if isinstance(begin, int) or begin == 0:
        return int(begin)
    # By its decimal digits: the float 0.29 times 100 is just below 29.
    share = Fraction(str(begin))
    if by_epoch:
        return math.floor(share * runner.max_epochs)
    shift = iteration_at(runner, 0) if counts_epochs(runner) else 0
    return math.floor(share * runner.max_iters) + shift


def _optim_wrappers(runner: Runner) -> list[Any]:
    wrapper = runner.optim_wrapper
    return list(wrapper.values()) if isinstance(wrapper, OptimWrapperDict) else [wrapper]


def accumulation(runner: Runner) -> int:
    return max(wrapper._accumulative_counts for wrapper in _optim_wrappers(runner))


def optimizers(runner: Runner) -> Iterator[Any]:
    for wrapper in _optim_wrappers(runner):
        yield wrapper.optimizer
        if hasattr(wrapper.optimizer, 'optim'):  # ZeroRedundancyOptimizer's own shard.
            yield wrapper.optimizer.optim


def checkpoint_hooks(runner: Runner) -> list[CheckpointHook]:
    return [hook for hook in runner.hooks if isinstance(hook, CheckpointHook)]


def has_stock_ema(runner: Runner) -> bool:
    return any(isinstance(hook, StockEMAHook) for hook in runner.hooks)


def plain_weights_name(runner: Runner) -> str:
    return "stock EMAHook's average" if has_stock_ema(runner) else 'raw weights'


def validation_steps(runner: Runner) -> Iterator[int]:
    """The epochs or iterations still to come after which the loop validates."""
    loop = runner.train_loop
    last = runner.max_epochs if counts_epochs(runner) else runner.max_iters
    intervals = list(zip(loop.dynamic_milestones, loop.dynamic_intervals))
    for step in range(max(file_step(runner) + 1, loop.val_begin), last + 1):
        interval = [value for milestone, value in intervals if milestone <= step + 1][-1]
        if step % interval == 0 or step == last:
            yield step
