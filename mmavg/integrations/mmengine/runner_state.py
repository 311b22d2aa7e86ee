"""What the hooks need to know about a run that is training."""

from __future__ import annotations

import math
import os
from dataclasses import replace
from functools import reduce
from typing import Any, Iterable, Iterator, NamedTuple

from mmengine.hooks import CheckpointHook, EarlyStoppingHook
from mmengine.hooks import EMAHook as MMEngineEMAHook
from mmengine.optim import OptimWrapper, OptimWrapperDict
from mmengine.runner import IterBasedTrainLoop, Runner
from torch import Tensor
from torch.optim import Optimizer

from mmavg.averaging.live import LiveTensors
from mmavg.integrations.mmengine.internals import accumulation_of, validation_settings
from mmavg.integrations.mmengine.phase_lr import PhaseLR, all_schedulers
from mmavg.utils.modules import unwrap, without_wrappers
from mmavg.utils.sharding import first_sharded
from mmavg.workdir.importer.logs import shipped_half
from mmavg.workdir.metrics import AUTO, Preference
from mmavg.workdir.rows import MMENGINE_EMA, RAW
from mmavg.workdir.validation_id import ValidationSetup, digest, setup_of, test_settings


class OutDir(NamedTuple):
    """Where a CheckpointHook saves."""

    path: str
    backend_args: dict[str, Any] | None


def counts_epochs(runner: Runner) -> bool:
    """Tell whether the training loop counts epochs, and not iterations."""
    return not isinstance(runner.train_loop, IterBasedTrainLoop)


def unit_name(by_epoch: bool) -> str:
    """Name what a loop or a hook counts."""
    return 'epoch' if by_epoch else 'iteration'


def file_step(runner: Runner) -> int:
    """Return the N of file names, during validation and after training."""
    return runner.epoch if counts_epochs(runner) else runner.iter


def iteration_at(runner: Runner, epochs: int) -> int:
    """Count the iterations after that many epochs, also if a resume changed their length."""
    return runner.iter + (epochs - runner.epoch) * len(runner.train_dataloader)


def last_iteration(runner: Runner) -> int:
    """Count the iterations that are done when the run ends."""
    return iteration_at(runner, runner.max_epochs) if counts_epochs(runner) else runner.max_iters


def phases(runner: Runner) -> list[PhaseLR]:
    """List the schedulers of the SWA phase, one for each optimizer."""
    return [each for each in all_schedulers(runner) if isinstance(each, PhaseLR)]


def phase_begin(runner: Runner) -> int | None:
    """Count the epochs before the SWA phase, if the run has one."""
    return min((phase.begin_epoch for phase in phases(runner)), default=None)


def phase_shift(runner: Runner) -> int:
    """Count the epochs by which the SWA phase has moved from where the config has it."""
    return next((phase.shift for phase in phases(runner)), 0)


def optim_wrappers(runner: Runner) -> list[OptimWrapper]:
    """List the runner's optimizer wrappers, of which a GAN has several."""
    wrapper = runner.optim_wrapper
    return list(wrapper.values()) if isinstance(wrapper, OptimWrapperDict) else [wrapper]


def accumulation(runner: Runner) -> int:
    """Count the iterations after which every optimizer has stepped."""
    return max(map(accumulation_of, optim_wrappers(runner)))


def optimizers(runner: Runner) -> Iterator[Optimizer]:
    """Yield the torch optimizers inside the wrappers."""
    for wrapper in optim_wrappers(runner):
        yield wrapper.optimizer
        if hasattr(wrapper.optimizer, 'optim'):  # ZeroRedundancyOptimizer's own shard.
            yield wrapper.optimizer.optim


def checkpoint_hooks(runner: Runner) -> list[CheckpointHook]:
    """List the runner's CheckpointHooks."""
    return [hook for hook in runner.hooks if isinstance(hook, CheckpointHook)]


def checkpoints_kept(runner: Runner) -> int:
    """Count the numbered checkpoints that CheckpointHook leaves when the run ends."""
    counts = [0]
    for saver in checkpoint_hooks(runner):
        length = runner.max_epochs if saver.by_epoch else last_iteration(runner)
        count = math.ceil(length / saver.interval) if saver.interval > 0 else 1
        if saver.max_keep_ckpts > 0:
            count = min(count, saver.max_keep_ckpts)
        counts.append(count)
    return max(counts)


def is_training_checkpoint(runner: Runner, name: str) -> bool:
    """Tell whether a file that is being saved is one of CheckpointHook's numbered ones."""
    steps = runner.epoch, runner.epoch + 1, runner.iter, runner.iter + 1
    savers = checkpoint_hooks(runner)
    return any(name == saver.filename_tmpl.format(step) for saver in savers for step in steps)


def out_dirs(runner: Runner) -> list[OutDir]:
    """List the folders that those save to."""
    folders = []
    for saver in checkpoint_hooks(runner):
        path = str(saver.out_dir or runner.work_dir)
        # The hook adds the work dir's name itself, when training starts.
        if path != runner.work_dir and not hasattr(saver, 'file_backend'):
            path = f'{path.rstrip("/")}/{os.path.basename(runner.work_dir.rstrip(os.sep))}'
        folders.append(OutDir(path, saver.backend_args))
    return folders


def saver_preferences(runner: Runner) -> list[Preference]:
    """List the keys that CheckpointHooks save their best files by."""
    savers = checkpoint_hooks(runner)
    return [
        Preference(*wish)
        for s in savers
        for wish in zip(s.save_best or (), getattr(s, 'rules', ()))
    ]


def preference(runner: Runner, own: Iterable[Preference]) -> Preference:
    """Return the hooks' `own` wishes, with their gaps filled from the config."""
    half = Preference(scope=shipped_half(unwrap(runner.model)))
    return reduce(Preference.over, [*own, *saver_preferences(runner), half], AUTO)


def with_direction(runner: Runner, asked: Preference) -> Preference:
    """Give `asked` the rule that the config has elsewhere for that very key."""
    stoppers = (hook for hook in runner.hooks if isinstance(hook, EarlyStoppingHook))
    wishes = [*saver_preferences(runner), *(Preference(s.monitor, s.rule) for s in stoppers)]
    return asked if asked.key == 'auto' else reduce(Preference.over, wishes, asked)


def mmengine_emas(runner: Runner) -> list[MMEngineEMAHook]:
    """List the hooks that are MMEngine's own EMAHook."""
    return [hook for hook in runner.hooks if isinstance(hook, MMEngineEMAHook)]


def raw_tag(runner: Runner) -> str:
    """Find which weights the runner's own validation scores."""
    return MMENGINE_EMA if mmengine_emas(runner) else RAW


def mmengine_ema_tensors(runner: Runner) -> dict[str, Tensor]:
    """Return what MMEngine's EMAHook swaps in for a validation."""
    tensors: dict[str, Tensor] = {}
    for hook in mmengine_emas(runner):
        average = hook.ema_model
        live = LiveTensors(average.module)
        left_out = set() if average.update_buffers else live.buffer_names
        tensors.update({name: live.tensors[name] for name in live.tensors.keys() - left_out})
    return tensors


def validation_setup(runner: Runner) -> ValidationSetup:
    """Return what the runner's validation measures."""
    loop = runner.val_loop
    if loop is None:
        return ValidationSetup(data='none')
    found = setup_of(*validation_settings(runner), runner.cfg.get('model'))
    if first_sharded(runner.model):  # Its shapes depend on the number of ranks.
        return found
    model = unwrap(runner.model)
    shapes = {without_wrappers(name): each.shape for name, each in model.named_parameters()}
    settings = [test_settings(getattr(model, name, None)) for name in ('test_cfg', 'semi_test_cfg')]
    return replace(found, tensors=digest([shapes, settings, type(loop).__name__]))


def last_step(runner: Runner) -> int:
    """Return the run's length, in what its loop counts."""
    return runner.max_epochs if counts_epochs(runner) else runner.max_iters


def val_begin(runner: Runner) -> int:
    """Return the first epoch or iteration that may be validated."""
    return getattr(runner.train_loop, 'val_begin', 1)  # A loop of one's own may have none.


def validation_steps(runner: Runner, after: int) -> Iterator[int]:
    """Return the later epochs or iterations after which the loop validates."""
    if runner.val_loop is None:
        return
    loop, last = runner.train_loop, last_step(runner)
    first = max(after + 1, val_begin(runner))
    # An interval applies from the step before its milestone.
    edges = [max(first, milestone - 1) for milestone in getattr(loop, 'dynamic_milestones', [0])]
    intervals = getattr(loop, 'dynamic_intervals', [getattr(loop, 'val_interval', 1)])
    for begin, end, interval in zip(edges, [*edges[1:], last], intervals):
        yield from range(math.ceil(begin / interval) * interval, min(end, last), interval)
    if first <= last:
        yield last


def validation_is_due(runner: Runner) -> bool:
    """Tell whether the loop validates at the very point that the runner is at."""
    step = file_step(runner)
    in_mid_epoch = counts_epochs(runner) and runner.iter % len(runner.train_dataloader) != 0
    return not in_mid_epoch and next(validation_steps(runner, after=step - 1), None) == step
