"""What Lightning's trainer keeps private, in `lightning.pytorch` and `pytorch_lightning` alike.

Can go when it can validate inside `fit` without a trace, and gives a checkpoint's content.
"""

from __future__ import annotations

import copy
import math
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from itertools import islice
from operator import attrgetter
from typing import Any, Callable, ContextManager, Iterator, Sequence

from mmavg.averaging.isolation import attributes_restored, preserved, undo_sending
from mmavg.utils.errors import InputError
from mmavg.utils.patching import nothing, replaced, with_own_workers
from mmavg.utils.sharding import is_a

_NEEDED = (
    '_checkpoint_connector.dump_checkpoint',
    '_logger_connector._callback_metrics',
    'fit_loop._combined_loader',
    'fit_loop.epoch_loop._batches_that_stepped',
    *(
        f'fit_loop.epoch_loop.val_loop._{name}'
        for name in ('trainer_fn', 'stage', 'data_source', 'combined_loader', 'max_batches')
    ),
    'fit_loop.epoch_loop.val_loop._results',
    'fit_loop.epoch_loop.val_loop._data_fetcher',
)
_TRAINING_STATE = ('callbacks', 'optimizer_states', 'lr_schedulers')
_VALIDATION_HOOKS = [
    f'on_validation_{part}{edge}' for part in ('', 'epoch_', 'batch_') for edge in ('start', 'end')
]


def _module(trainer: Any, name: str) -> Any:
    package = type(trainer.fit_loop).__module__.rpartition('.loops')[0]
    return import_module(f'{package}.{name}')


def check_private_parts(trainer: Any) -> None:
    """Refuse a release of Lightning that lacks a private part that mmavg uses."""
    try:
        attrgetter(*_NEEDED)(trainer)
    except AttributeError as error:
        raise InputError(
            f'This Lightning lacks a part that mmavg needs ({error}). Install a release from 2.2 '
            'to 2.6, or use mmavg.Averager.'
        ) from None


def logger_step(trainer: Any) -> int:
    """Return the step at which the trainer's loggers are."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def validation_loaders(trainer: Any) -> list[Any]:
    """List the loaders of the validation within `fit`."""
    return getattr(trainer.fit_loop.epoch_loop.val_loop._combined_loader, 'flattened', [])


def training_loaders(trainer: Any) -> list[Any]:
    """List the loaders of the training."""
    return getattr(trainer.fit_loop._combined_loader, 'flattened', [])


def weights_checkpoint(trainer: Any) -> dict[str, Any]:
    """Make a checkpoint as the trainer would, but without the training's state."""
    with replaced(trainer.strategy, 'optimizer_state', lambda _: {}):  # It may be gathered.
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
    left_out = (*_TRAINING_STATE, type(trainer.precision_plugin).__qualname__)
    return {key: value for key, value in checkpoint.items() if key not in left_out}


def around_fitting(
    trainer: Any, callback: object, context: Callable[[], ContextManager[None]]
) -> None:
    """Run the coming training inside `context()`, also if a resume finds nothing left to do.

    A finder of the learning rate or the batch size runs the loop first, without the callbacks.
    """
    loop = trainer.fit_loop
    run = partial(type(loop).run, loop)

    def run_inside() -> None:
        if callback not in trainer.callbacks:
            return run()
        del loop.run
        with context():
            return run()

    loop.run = run_inside


def before_each_validation(trainer: Any, action: Callable[[], None]) -> ContextManager[None]:
    """Call `action` before each validation within the block.

    The first hook comes too late: by then the loaders have drawn their seeds.
    """
    loop = trainer.fit_loop.epoch_loop.val_loop
    run = loop.run

    def run_after() -> object:
        loop.setup_data()
        if not loop.skip:
            action()
        return run()

    return replaced(loop, 'run', run_after)


@contextmanager
def in_epoch(trainer: Any, epoch: int) -> Iterator[None]:
    """Have the trainer report that epoch within the block."""
    counts = trainer.fit_loop.epoch_progress.current
    with attributes_restored(counts):
        counts.processed = counts.completed = epoch
        yield


@contextmanager
def _without_logging(trainer: Any) -> Iterator[None]:
    """Let hooks read the trainer's metrics and its loggers' folders, and write to neither."""
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    with attributes_restored(trainer, trainer.state, *schedulers):
        own, trainer._logger_connector = (
            trainer._logger_connector,
            type(trainer._logger_connector)(trainer),
        )
        for name in ('_callback_metrics', '_logged_metrics', '_progress_bar_metrics'):
            setattr(trainer._logger_connector, name, dict(getattr(own, name)))
        experiment = _module(trainer, 'loggers.logger').DummyLogger().experiment
        trainer.loggers = [_mute_copy(logger, experiment) for logger in trainer.loggers]
        trainer.profiler = _module(trainer, 'profilers').PassThroughProfiler()
        yield


def _mute_copy(logger: object, experiment: object) -> object:
    """Copy a logger so that it writes nothing. It keeps its class, since hooks ask for that."""
    kind: Any = type(logger)
    writers = (n for n in dir(kind) if n.startswith('log_') and callable(getattr(kind, n)))
    parts: dict[str, object] = dict.fromkeys((*writers, 'save', 'finalize'), nothing)
    parts['experiment'] = property(lambda _: experiment)
    mute: object = object.__new__(type(kind)(kind.__name__, (kind,), parts))
    vars(mute).update(vars(logger))
    return mute


def silent_validation(trainer: Any, listeners: Sequence[object]) -> dict[str, Any]:
    """Validate in a loop of which only these callbacks hear, and return what it logged."""
    epoch_loop, loop = trainer.fit_loop.epoch_loop, _loop_copy(trainer)
    for result in epoch_loop.val_loop._results.values():
        if is_a(metric := getattr(result, 'value', None), 'Metric'):  # It may hold the raw pass.
            metric.reset()  # type: ignore[union-attr]
    with _without_logging(trainer), ExitStack() as stack:
        stack.enter_context(preserved(*listeners))
        stack.callback(undo_sending(trainer.strategy.model))
        stack.enter_context(replaced(epoch_loop, 'val_loop', loop))
        others = [each for each in trainer.callbacks if each not in listeners]
        for callback in others:
            for hook in _VALIDATION_HOOKS:
                stack.enter_context(replaced(callback, hook, nothing))
        trainer.state.stage = loop._stage
        before = dict(trainer.callback_metrics)
        try:
            loop.run()
        finally:
            if loop._data_fetcher is not None:  # The loop's teardown sends metrics to the CPU.
                loop._data_fetcher.teardown()
        return logged_since(before, trainer)


def logged_since(before: dict[str, Any], trainer: Any) -> dict[str, Any]:
    """Select the trainer's metrics that were logged after it had `before`."""
    metrics = trainer.callback_metrics
    return {key: value for key, value in metrics.items() if value is not before.get(key)}


def _loop_copy(trainer: Any) -> Any:
    """Make a validation loop like the trainer's, with workers of its own."""
    original = trainer.fit_loop.epoch_loop.val_loop
    loop = type(original)(
        trainer, original._trainer_fn, original._stage, False, original.inference_mode
    )
    loop._data_source, loop._max_batches = original._data_source, original._max_batches
    loop._last_val_dl_reload_epoch = math.inf  # It keeps the loaders that score the raw weights.
    if original._combined_loader is not None:
        loop._combined_loader = _loaders_copy(original._combined_loader)
    return loop


def _loaders_copy(combined: Any) -> Any:
    loaders = copy.copy(combined)
    loaders._iterator = None
    loaders.flattened = list(map(with_own_workers, loaders.flattened))
    return loaders


@contextmanager
def training_batches(trainer: Any, count: int) -> Iterator[Iterator[Any]]:
    """Yield an iterator of training batches on the module's device. No logger hears of it."""
    loaders = _loaders_copy(trainer.fit_loop._combined_loader)

    def on_device(batch: object) -> object:
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
        return trainer.strategy.batch_to_device(batch, dataloader_idx=0)

    with _without_logging(trainer), ExitStack() as stack:
        stack.callback(loaders.reset)
        trainer.training = True
        yield (on_device(batch) for batch, _, _ in islice(loaders, count))
