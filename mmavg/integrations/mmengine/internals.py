"""What MMEngine's runners keep private, and the events that they lack.

Can go when they expose their resume settings, and tell hooks of a saved file and of a crash.
"""

from __future__ import annotations

import copy
import inspect
import os
import sys
from contextlib import contextmanager
from functools import lru_cache, wraps
from pathlib import Path
from typing import IO, Any, Callable, ContextManager, Iterator

from mmengine.config import Config
from mmengine.fileio import LocalBackend
from mmengine.logging import MessageHub, MMLogger
from mmengine.runner import BaseLoop, FlexibleRunner, Runner
from mmengine.visualization import Visualizer
from torch.utils.data import DataLoader

from mmavg.utils.modules import unwrap
from mmavg.utils.patching import replaced, with_own_workers
from mmavg.utils.ranks import rank
from mmavg.utils.sharding import FSDP, is_a


def will_train(runner: Runner) -> bool:
    """Tell whether the runner has built its training loop, as `train()` does first."""
    return not (runner._train_loop is None or isinstance(runner._train_loop, dict))


def will_resume(runner: Runner) -> bool:
    """Tell whether the runner is still to resume a checkpoint."""
    return bool(runner._resume) and not runner._has_loaded


def load_source(runner: Runner) -> str | None:
    """Return the checkpoint that the runner loads or resumes."""
    return runner._resume if isinstance(runner._resume, str) else runner._load_from


def set_load_source(runner: Runner, path: str | None, resume: bool) -> None:
    """Set that checkpoint, and whether it is resumed."""
    runner._load_from, runner._resume = path, resume


def train_loader_setting(runner: Runner) -> object:
    """Return the config of the training loader, or the loader if it was given as an object."""
    return runner._train_dataloader


def built_val_loop(runner: Runner) -> object:
    """Return the validation loop if it exists already. Asking the runner would build it."""
    return None if isinstance(runner._val_loop, dict) else runner._val_loop


def validation_settings(runner: Runner) -> tuple[object, object]:
    """Return the validation's loader and evaluator as they were given."""
    return runner._val_dataloader, runner._val_evaluator


def accumulation_of(optim_wrapper: Any) -> int:
    """Count the iterations between two steps of an optimizer."""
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
    """Run every `resume` of any runner inside `context(runner)`.

    It is set on the classes, since a runner can resume before it first calls a hook.
    """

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
        with context(str(out_dir), filename), _writing_whole_files():
            save(out_dir, filename, *args, **kwargs)

    runner.save_checkpoint = save_inside
    return lambda: setattr(runner, 'save_checkpoint', save)


def _writing_whole_files() -> ContextManager[None]:
    """Have MMEngine give a local file its name only when it is complete.

    It writes in place, and with `save_best` writes the newest checkpoint a second time.
    """
    put = LocalBackend.put

    def put_whole(backend: LocalBackend, content: bytes, filepath: str | Path) -> None:
        path = Path(filepath)
        ending = f'{rank()}.saving'  # Under FSDP, all ranks may write into one folder at once.
        for leftover in path.parent.glob(f'.*.{ending}'):  # Of a kill.
            leftover.unlink()
        partial = path.with_name(f'.{path.name}.{ending}')
        try:
            put(backend, content, partial)
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)

    return replaced(LocalBackend, 'put', put_whole)


def deleting_after_saving(saver: Any) -> ContextManager[None]:
    """Have a CheckpointHook delete its oldest checkpoint only once the new one is written."""
    save = saver._save_checkpoint_with_step

    def save_then_delete(*arguments: object, **keywords: object) -> None:
        backend = saver.file_backend
        outdated: list[str] = []
        with replaced(backend, 'remove', outdated.append):
            save(*arguments, **keywords)
        for path in outdated:
            if path != saver.last_ckpt:
                backend.remove(path)

    return replaced(saver, '_save_checkpoint_with_step', save_then_delete)


def is_own_validation(runner: Runner) -> bool:
    """Tell whether the hook that is being called hears of `runner.val_loop`.

    A hook may run a second loop on other data, and no argument says which loop is calling.
    """
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get('self') if 'self' in frame.f_code.co_varnames else None
        if isinstance(caller, BaseLoop):
            return caller is runner._val_loop or caller is runner._train_loop
        frame = frame.f_back
    return True


@contextmanager
def forgetting_instances() -> Iterator[None]:
    """Drop the loggers, message hubs and visualizers that the block makes, which stay current."""
    registries = [each._instance_dict for each in (MMLogger, MessageHub, Visualizer)]
    before = [set(each) for each in registries]
    try:
        yield
    finally:
        for registry, names in zip(registries, before):
            for name in registry.keys() - names:
                del registry[name]


def can_run_forward(runner: Runner) -> bool:
    """Tell whether the model derives from MMEngine's `BaseModel`."""
    return hasattr(unwrap(runner.model), '_run_forward')


def forward_loss(runner: Runner, batch: object) -> None:
    """Compute a batch's loss without a backward pass.

    Some detectors, such as DINO, have no working tensor mode.
    """
    inner: Any = unwrap(runner.model)
    outer = runner.model if is_a(runner.model, FSDP) else inner
    outer._run_forward(inner.data_preprocessor(batch, True), mode='loss')


def set_epoch(runner: Runner, epoch: int) -> None:
    """Have the runner report that epoch."""
    runner.train_loop._epoch = epoch


def set_max_epochs(runner: Runner, epochs: int) -> None:
    """Change the length of a training that has begun."""
    loop = runner.train_loop
    loop._max_epochs, loop._max_iters = epochs, epochs * len(loop.dataloader)
    runner.message_hub.update_info_dict({'max_epochs': epochs, 'max_iters': loop.max_iters})


def base_names(path: Path) -> list[str]:
    """List what a config file names in `_base_`."""
    with reading_configs(path.parent):
        return Config._get_base_files(str(path))


def loop_copy(loop: Any, runner: object) -> Any:
    """Copy a loop, so that it reports to `runner` and has workers of its own."""
    clone = copy.copy(loop)
    vars(clone).pop('run', None)
    clone._runner = runner
    for name, value in vars(loop).items():
        if isinstance(value, DataLoader):
            setattr(clone, name, with_own_workers(value))
        elif isinstance(value, list) and value and isinstance(value[0], DataLoader):
            setattr(clone, name, list(map(with_own_workers, value)))
    return clone


def visual_backends(runner: Runner) -> list[Any]:
    """List the backends of the runner's visualizer."""
    return list(runner.visualizer._vis_backends.values())


@contextmanager
def reading_configs(examples: Path) -> Iterator[None]:
    """Let MMEngine read files with a byte-order mark, and find `_base_ = 'mmavg::...'`.

    It knows only OpenMMLab's packages, and would build a base's parts in that package's scope.
    """
    find = Config._get_cfg_path

    def path_and_scope(name: str, filename: str) -> tuple[str, str | None]:
        if name.startswith('mmavg::'):
            return str(examples / name.partition('::')[2]), None
        return find(name, filename)

    def open_text(path: str, mode: str = 'r', encoding: str = 'utf-8') -> IO[Any]:
        return open(path, mode, encoding='utf-8-sig' if mode == 'r' else encoding)

    with replaced(Config, '_get_cfg_path', staticmethod(path_and_scope)):  # noqa: SIM117
        with replaced(sys.modules[Config.__module__], 'open', open_text):
            yield
