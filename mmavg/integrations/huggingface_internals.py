"""What the Hugging Face Trainer offers no interface for.

Can go when it can evaluate without events, and save a model without pushing it.
"""

from __future__ import annotations

import copy
import inspect
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any, Callable, ContextManager, Iterator

from mmavg.utils.errors import InputError
from mmavg.utils.patching import replaced


def check_private_parts(trainer: Any) -> None:
    from transformers import Trainer

    can_keep_local = '_internal_call' in inspect.signature(Trainer.save_model).parameters
    has_parts = hasattr(trainer.callback_handler, 'callbacks') and hasattr(
        trainer, '_get_learning_rate'
    )
    if not (can_keep_local and has_parts):
        raise InputError(
            'This transformers lacks a part that mmavg needs. Install a release from 4.57 to 5, '
            'or use mmavg.Averager.'
        )


def save_without_pushing(trainer: Any, folder: Path) -> None:
    trainer.save_model(str(folder), _internal_call=True)


def silent_evaluation(trainer: Any, evaluate: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """A pass that no callback hears of, and that leaves no row in the history."""
    state = copy.copy(trainer.state)
    state.log_history = []
    with ExitStack() as stack:
        for owner, name, value in (
            (trainer.callback_handler, 'callbacks', []),
            (trainer, 'state', state),
            (trainer, 'control', copy.copy(trainer.control)),
            (trainer, '_eval_dataloaders', {}),  # Their workers keep random streams.
        ):
            stack.enter_context(replaced(owner, name, value))
        return evaluate()


def logging_rate(trainer: Any, used: Callable[[float], float]) -> ContextManager[None]:
    """Have the trainer log `used(rate)` in place of its scheduler's learning rate."""
    scheduled = trainer._get_learning_rate
    return replaced(trainer, '_get_learning_rate', lambda: used(scheduled()))


def training_batches(trainer: Any, count: int) -> Iterator[Any]:
    """On the model's device, from a loader that the training does not use."""
    for batch in islice(trainer.get_train_dataloader(), count):
        yield trainer._prepare_inputs(batch)


def experiment_of(callback: object) -> object:
    """The tracker's own object behind an integration's callback, if it has one."""
    found = (getattr(callback, name, None) for name in ('tb_writer', '_wandb', '_ml_flow'))
    return next(filter(None, found), None)
