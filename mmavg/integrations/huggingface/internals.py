"""What the Hugging Face Trainer offers no interface for.

Can go when it can evaluate without events, and save a model without pushing it.
"""

from __future__ import annotations

import copy
import inspect
import tempfile
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, Callable, ContextManager, Iterator

from mmavg.averaging.isolation import attributes_restored, preserved
from mmavg.utils.errors import InputError
from mmavg.utils.patching import replaced

_NEEDED = (
    '_get_learning_rate',
    '_get_output_dir',
    '_load_best_model',
    '_load_from_checkpoint',
    '_save',
)


def check_private_parts(trainer: Any) -> None:
    """Refuse a release of transformers that lacks a private part that mmavg calls."""
    from transformers import Trainer

    can_keep_local = '_internal_call' in inspect.signature(Trainer.save_model).parameters
    if not (can_keep_local and all(hasattr(trainer, name) for name in _NEEDED)):
        raise InputError(
            'This transformers lacks a part that mmavg needs. Install a release from 4.57 to 5, '
            'or use mmavg.Averager.'
        )


def output_dir(trainer: Any) -> Path:
    """Return the Trainer's output folder, which in a hyperparameter search is the trial's."""
    return Path(trainer._get_output_dir(getattr(trainer, '_trial', None)))


def save_without_pushing(trainer: Any, folder: Path, gathered: dict[str, Any] | None) -> None:
    """Save the model on one rank, and push nothing to a hub.

    Under FSDP and DeepSpeed, `save_model` would wait for the other ranks.
    """
    if gathered is None:
        trainer.save_model(str(folder), _internal_call=True)
    else:
        trainer._save(str(folder), state_dict=dict(gathered))  # It empties what it is given.


def own_loader(trainer: Any) -> Callable[[str], None] | None:
    """Find how a subclass that saves in a layout of its own loads a folder into its model."""
    from transformers import Trainer

    is_own = type(trainer)._load_from_checkpoint is not Trainer._load_from_checkpoint
    return trainer._load_from_checkpoint if is_own else None


def before_loading_the_best(trainer: Any, action: Callable[[], None]) -> ContextManager[None]:
    """Call `action` before the Trainer loads its best checkpoint.

    The end of the training is announced only when its last weights are gone.
    """
    load = trainer._load_best_model

    def load_after(*arguments: object, **keywords: object) -> None:
        action()
        load(*arguments, **keywords)

    return replaced(trainer, '_load_best_model', load_after)


@contextmanager
def without_callbacks(trainer: Any) -> Iterator[None]:
    """Hide the block from the callbacks. It leaves no row in the history and no worker."""
    accelerator, handler = trainer.accelerator, trainer.callback_handler
    shared = trainer, handler, accelerator, accelerator.gradient_state
    with attributes_restored(*shared), ExitStack() as stack:
        handler.callbacks = []
        trainer.args, trainer.state, trainer.control = (
            copy.copy(each) for each in (trainer.args, trainer.state, trainer.control)
        )
        trainer.state.log_history = list(trainer.state.log_history)
        trainer.args.dataloader_persistent_workers = False  # They keep their random streams.
        # It keeps each loader and model that it has prepared.
        accelerator._dataloaders, accelerator._models = [], list(accelerator._models)
        # Sentence Transformers' evaluators add rows to a file, and to the model's card.
        if getattr(trainer, 'evaluator', None) is not None:
            trainer.args.output_dir = stack.enter_context(tempfile.TemporaryDirectory())
        if card := getattr(trainer.model, 'model_card_data', None):
            stack.enter_context(preserved(card))
        yield


def logging_rate(trainer: Any, used: Callable[[float], float]) -> ContextManager[None]:
    """Have the trainer log `used(rate)` in place of its scheduler's learning rate."""
    scheduled = trainer._get_learning_rate
    return replaced(trainer, '_get_learning_rate', lambda: used(scheduled()))


def training_batches(trainer: Any, count: int) -> Iterator[Any]:
    """Yield training batches on the model's device, from a loader of their own."""
    for batch in islice(trainer.get_train_dataloader(), count):
        yield trainer._prepare_inputs(batch)


def experiment_of(callback: object) -> object:
    """Return the tracker's own object behind an integration's callback, if it has one."""
    found = (getattr(callback, name, None) for name in ('tb_writer', '_wandb', '_ml_flow'))
    return next(filter(None, found), None)
