"""What MMEngine's runners keep private, and the events that they lack.

Can go when they expose their resume settings, and tell hooks of a saved file and of a crash.
"""

from __future__ import annotations

import copy
from functools import lru_cache, wraps
from typing import Any, Callable, ContextManager

from mmengine.runner import FlexibleRunner, Runner
from torch.utils.data import DataLoader

from mmavg.compat.loaders import with_own_workers
from mmavg.compat.modules import unwrap
from mmavg.compat.sharding import FSDP, is_a


def will_train(runner: Runner) -> bool:
    return not (runner._train_loop is None or isinstance(runner._train_loop, dict))


def will_resume(runner: Runner) -> bool:
    return bool(runner._resume) and not runner._has_loaded


def load_source(runner: Runner) -> str | None:
    return runner._resume if isinstance(runner._resume, str) else runner._load_from


def set_load_source(runner: Runner, path: str | None, resume: bool) -> None:
    runner._load_from, runner._resume = path, resume


def train_loader_setting(runner: Runner) -> object:
    """The config of the training loader, or the loader if it was given as an object."""
    return runner._train_dataloader


def validation_settings(runner: Runner) -> tuple[object, object]:
    return runner._val_dataloader, runner._val_evaluator


def accumulation_of(optim_wrapper: Any) -> int:
    return optim_wrapper._accumulative_counts


def detach_hook_list(runner: Runner) -> None:
    """Let hooks be reordered from within a hook: the call in progress keeps the old list."""
    runner._hooks = list(runner._hooks)


def around_training(runner: Runner, context: Callable[[], ContextManager[None]]) -> None:
    """Run the next training inside `context()`, which so learns of an exception too."""
    loop = runner.train_loop
    run = loop.run

    def run_inside() -> object:
        loop.run = run
        with context():
            return run()

    loop.run = run_inside


@lru_cache(maxsize=None)
def around_every_resume(context: Callable[[Runner], ContextManager[None]]) -> None:
    """On the classes, since a runner can resume before it first calls a hook."""

    def wrapped(resume: Callable[..., None]) -> Callable[..., None]:
        @wraps(resume)
        def resume_inside(runner: Runner, *args: Any, **kwargs: Any) -> None:
            with context(runner):
                resume(runner, *args, **kwargs)

        return resume_inside

    for kind in (Runner, FlexibleRunner):
        kind.resume = wrapped(kind.resume)  # type: ignore[method-assign]


def around_saving(
    runner: Runner, context: Callable[[str, str], ContextManager[None]]
) -> Callable[[], None]:
    """Save each checkpoint inside `context(folder, name)`, until the result is called."""
    save = runner.save_checkpoint

    def save_inside(out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
        with context(str(out_dir), filename):
            save(out_dir, filename, *args, **kwargs)

    runner.save_checkpoint = save_inside
    return lambda: setattr(runner, 'save_checkpoint', save)


def can_run_forward(runner: Runner) -> bool:
    return hasattr(unwrap(runner.model), '_run_forward')


def forward_loss(runner: Runner, batch: object) -> None:
    """A training pass without its backward. Some detectors (DINO) have no working tensor mode."""
    inner: Any = unwrap(runner.model)
    outer = runner.model if is_a(runner.model, FSDP) else inner
    outer._run_forward(inner.data_preprocessor(batch, True), mode='loss')


def set_epoch(runner: Runner, epoch: int) -> None:
    runner.train_loop._epoch = epoch


def loop_copy(loop: Any, runner: object) -> Any:
    """A loop that reports to `runner`, and whose workers are its own."""
    twin = copy.copy(loop)
    vars(twin).pop('run', None)
    twin._runner = runner
    for name, value in vars(loop).items():
        if isinstance(value, DataLoader):
            setattr(twin, name, with_own_workers(value))
        elif isinstance(value, list) and value and isinstance(value[0], DataLoader):
            setattr(twin, name, list(map(with_own_workers, value)))
    return twin


def visual_backends(runner: Runner) -> list[Any]:
    return list(runner.visualizer._vis_backends.values())
