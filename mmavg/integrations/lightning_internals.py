"""What Lightning's trainer keeps private, in `lightning.pytorch` and `pytorch_lightning` alike.

Can go when it can validate inside `fit` without a trace, and gives a checkpoint's content.
"""

from __future__ import annotations

import copy
import math
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from operator import attrgetter
from typing import Any, Callable, ContextManager, Iterator

from mmavg.utils.errors import InputError
from mmavg.utils.loaders import generators_restored, with_own_workers
from mmavg.utils.patching import replaced

_NEEDED = (
    '_checkpoint_connector.dump_checkpoint',
    '_logger_connector',
    'fit_loop.epoch_loop._batches_that_stepped',
    *(
        f'fit_loop.epoch_loop.val_loop.{name}'
        for name in ('_trainer_fn', '_stage', '_data_source', '_combined_loader', '_max_batches')
    ),
)


def _package(trainer: Any) -> str:
    return type(trainer.fit_loop).__module__.rpartition('.loops')[0]


def check_private_parts(trainer: Any) -> None:
    try:
        attrgetter(*_NEEDED)(trainer)
        attrgetter('_call_callback_hooks')(import_module(f'{_package(trainer)}.trainer.call'))
    except (AttributeError, ImportError) as error:
        raise InputError(
            f'This Lightning lacks a part that mmavg needs ({error}). Install a release from 2.2 '
            'to 2.6, or use mmavg.Averager.'
        ) from None


def logger_step(trainer: Any) -> int:
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def weights_checkpoint(trainer: Any) -> dict[str, Any]:
    """What `save_checkpoint(weights_only=True)` would write."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=True)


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


def silent_validation(trainer: Any) -> dict[str, Any]:
    """A pass in a loop and a store of metrics of its own, which no callback or logger hears of."""
    package, epoch_loop = _package(trainer), trainer.fit_loop.epoch_loop
    loop, connector = _loop_copy(trainer), type(trainer._logger_connector)(trainer)
    logger = import_module(f'{package}.loggers.logger').DummyLogger()
    with ExitStack() as stack:
        for owner, name, value in (
            (epoch_loop, 'val_loop', loop),
            (trainer, '_logger_connector', connector),
            (trainer, '_loggers', [logger] if trainer.loggers else []),
            (trainer, 'should_stop', trainer.should_stop),
            (trainer, '_last_val_time', getattr(trainer, '_last_val_time', None)),
            (trainer.state, 'stage', loop._stage),
            (sys.modules[f'{package}.trainer.call'], '_call_callback_hooks', _nothing),
        ):
            stack.enter_context(replaced(owner, name, value))
        stack.enter_context(_schedules_restored(trainer))
        loop.setup_data()
        stack.enter_context(generators_restored(getattr(loop._combined_loader, 'flattened', ())))
        stack.callback(loop.teardown)
        loop.run()
        return dict(connector.callback_metrics)


def _nothing(*arguments: object, **keywords: object) -> None:
    pass


def _loop_copy(trainer: Any) -> Any:
    original = trainer.fit_loop.epoch_loop.val_loop
    loop = type(original)(
        trainer, original._trainer_fn, original._stage, False, original.inference_mode
    )
    loop._data_source, loop._max_batches = original._data_source, original._max_batches
    loop._last_val_dl_reload_epoch = math.inf  # It keeps the loaders that scored the raw weights.
    if original._combined_loader is not None:
        loop._combined_loader = loaders = copy.copy(original._combined_loader)
        loaders._iterator = None
        loaders.flattened = list(map(with_own_workers, loaders.flattened))
    return loop


@contextmanager
def _schedules_restored(trainer: Any) -> Iterator[None]:
    """A module may step a scheduler from its validation hooks."""
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    owners = [*groups, *(vars(config.scheduler) for config in trainer.lr_scheduler_configs)]
    saved = [dict(owner) for owner in owners]
    try:
        yield
    finally:
        for owner, content in zip(owners, saved):
            owner.update(content)
