"""How a Hugging Face Trainer evaluates, refreshes, saves, loads and logs for an `Averager`."""

from __future__ import annotations

import copy
from collections import defaultdict
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

from torch import Tensor, nn

from mmavg.averaging.live import LiveTensors
from mmavg.averaging.weights import Weights
from mmavg.checkpoint.format import builtin, on_host, save_torch
from mmavg.checkpoint.model_folders import save_folder_meta
from mmavg.checkpoint.reading import read_weights
from mmavg.integrations.huggingface import internals
from mmavg.integrations.trackers import add_texts
from mmavg.training.folder_weights import PROMPT_ENCODER, FolderWeights, is_prompted
from mmavg.training.host import REFRESH_BATCHES, Host, Traits, Writer
from mmavg.training.settings import Settings
from mmavg.utils.errors import InputError
from mmavg.utils.modules import unwrap
from mmavg.utils.ranks import failing_together, is_rank_zero
from mmavg.utils.sharding import has_shards, whole_state_dict
from mmavg.workdir.folder import Position
from mmavg.workdir.metrics import AUTO, Metrics, Preference
from mmavg.workdir.record import RunRecord
from mmavg.workdir.rows import Start
from mmavg.workdir.trainers import eval_key, scores_in

_KEY_REMEDY = 'Compute it in compute_metrics or in evaluate, since no callback hears that pass.'


def saved_names(folder: Path, model: nn.Module) -> dict[str, str] | None:
    """Match each key of a folder that was just saved to the model's name, by its values."""

    def mark(tensor: Tensor) -> tuple[object, ...]:
        flat = tensor.detach().flatten()
        return tensor.shape, *flat[:: len(flat) // 16 + 1].tolist()

    saved, live = read_weights(folder), LiveTensors(model).tensors
    if saved.keys() <= live.keys():
        return None
    alike = defaultdict(list)
    for name in live.keys() - saved.keys():
        alike[mark(live[name])].append(name)
    found = {key: [key] if key in live else alike[mark(tensor)] for key, tensor in saved.items()}
    # Tensors that have not moved yet may be equal, and then the names tell.
    return {key: get_close_matches(key, names, 1, 0)[0] for key, names in found.items() if names}


class TrainerHost(Host):
    """Evaluates, saves and logs through a Trainer. `evaluate` is the one that its loop calls."""

    ending = ''
    refresh_batches = 1

    def __init__(self, trainer: Any, evaluate: Callable[[], Any], settings: Settings) -> None:
        super().__init__(trainer.model, refresh=settings.refresh)
        self._trainer = trainer
        self._evaluate_again = evaluate
        self.traits = Traits(
            name='auto_average',
            key_remedy=_KEY_REMEDY,
            preference=_configured(trainer, settings.metric),
        )

    def can_validate(self) -> bool:
        """Tell whether the trainer has an evaluation set, or a Sentence Transformers evaluator."""
        has_evaluator = getattr(self._trainer, 'evaluator', None) is not None
        return self._trainer.eval_dataset is not None or has_evaluator

    def evaluate(self, weights: Weights, prefix: str) -> Mapping[str, object]:
        """Run the Trainer's evaluation, of which no callback hears."""
        with failing_together(), internals.without_callbacks(self._trainer):
            metrics = self._evaluate_again()
        return scores_in(metrics)

    def named_metric(self) -> Preference | None:
        """Return the main metric of a Sentence Transformers evaluator, if nothing else ranks."""
        evaluator = getattr(self._trainer, 'evaluator', None)
        key = getattr(evaluator, 'primary_metric', None)
        if key is None or self.traits.preference.key != 'auto':
            return None
        rule = 'greater' if getattr(evaluator, 'greater_is_better', True) else 'less'
        return Preference(eval_key(key), rule)

    def new_start(self, record: RunRecord, at: Position) -> Start:
        """Make the row for this launch. Until the evaluator has run, the last one's key stands."""
        start = super().new_start(record, at)
        if start.key == 'auto' and at.step > 0 and record.latest is not None:
            return replace(start, **vars(record.latest.preference))
        return start

    def check(self) -> None:
        """Refuse a sharded model that cannot be saved."""
        super().check()
        has_own_form = hasattr(self.model, 'prompt_encoder') or internals.own_loader(self._trainer)
        if has_own_form and has_shards(self.model):
            raise InputError(
                'A prompt, or a Trainer that saves in a layout of its own, cannot be saved from '
                'shards. Use DDP or ZeRO stage 2.'
            )

    def generators(self) -> Sequence[object]:
        """List the collator and the data sets, which may have generators of their own."""
        trainer, sets = self._trainer, self._trainer.eval_dataset
        held = sets.values() if isinstance(sets, dict) else [sets]
        return [trainer.data_collator, trainer.train_dataset, *held]

    def optimizers(self) -> Sequence[object]:
        """List the Trainer's optimizer, once it has one."""
        optimizer = self._trainer.optimizer  # A Trainer makes it when it begins to train.
        return [] if optimizer is None else [optimizer]

    def run_training_batches(self) -> None:
        """Compute the loss of some training batches, without a step."""
        if self._refresh is not None:
            return super().run_training_batches()
        trainer = self._trainer
        with internals.without_callbacks(trainer), trainer.compute_loss_context_manager():
            for batch in internals.training_batches(trainer, REFRESH_BATCHES):
                trainer.compute_loss(self.model, batch, num_items_in_batch=None)

    def writer(self) -> Writer:
        """Return a function that saves the model's present weights as `save_model` does."""
        trainer = self._trainer
        takes_all_ranks = trainer.is_deepspeed_enabled or has_shards(self.model)
        gathered = whole_state_dict(self.model) if takes_all_ranks else None

        def write(folder: Path, meta: Mapping[str, Any]) -> None:
            model: Any = unwrap(self.model)
            has_a_prompt = is_prompted(model)
            if has_a_prompt:
                model.prompt_encoder.eval()  # Saving runs it.
            internals.save_without_pushing(trainer, folder, gathered)
            if has_a_prompt:
                trained = {n: p.detach() for n, p in model.named_parameters() if p.requires_grad}
                save_torch(on_host(trained), folder / PROMPT_ENCODER)
            save_folder_meta(folder, builtin(meta))

        return write

    def load(self, path: Path) -> Weights:
        """Open such a folder."""
        return FolderWeights(path, internals.own_loader(self._trainer))

    def averaged_key(self, key: str, prefix: str) -> str:
        """Put the prefix behind `eval_`, as in `eval_swa_loss`."""
        return eval_key(prefix) + key[len('eval_') :]

    def log(self, metrics: Metrics) -> None:
        """Add a row to the history, and send it to the trackers.

        Not through `Trainer.log`, to which a subclass adds the metrics that it has gathered.
        """
        trainer, state = self._trainer, self._trainer.state
        logs, history = {**metrics, 'epoch': state.epoch}, state.log_history
        # Programs look for the training's summary in the last row.
        place = len(history) - 1 if has_summary(state) else len(history)
        history.insert(place, {**logs, 'step': state.global_step})
        trainer.callback_handler.on_log(trainer.args, state, copy.copy(trainer.control), logs)

    def log_best(self, numbers: Metrics, texts: Mapping[str, str]) -> None:
        """Tell the Trainer's trackers of the best folder."""
        trainer = self._trainer
        if numbers:
            self.log(numbers)
        if is_rank_zero():
            for callback in trainer.callback_handler.callbacks:
                add_texts(internals.experiment_of(callback), texts, trainer.state.global_step)


def has_summary(state: Any) -> bool:
    """Tell whether the training's own last row has just been logged."""
    return any('train_runtime' in row for row in state.log_history[-1:])


def _configured(trainer: Any, metric: str | None) -> Preference:
    """Return the Trainer's own key, or else its loss.

    `greater_is_better` alone is about `metric`.
    """
    args, sets = trainer.args, trainer.eval_dataset
    loss = f'{next(iter(sets))}_loss' if isinstance(sets, dict) and sets else 'loss'
    rule = {True: 'greater', False: 'less', None: None}[args.greater_is_better]
    if key := args.metric_for_best_model or metric:
        return Preference(eval_key(key), rule)
    # Without a data set there is no loss, and an evaluator names its metric when it first runs.
    return AUTO if sets is None else Preference(eval_key(loss))
