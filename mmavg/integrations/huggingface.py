"""The Hugging Face Trainer as a host: `auto_average(trainer)`."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

from torch import nn

from mmavg.averaging.methods import Method
from mmavg.averaging.weights import Weights
from mmavg.checkpoint.format import FOLDER_META, builtin, save_torch
from mmavg.checkpoint.headers import read_header
from mmavg.checkpoint.model_folders import save_folder_meta, shards_in
from mmavg.checkpoint.reading import read_checkpoint
from mmavg.integrations import huggingface_internals as internals
from mmavg.integrations.trackers import add_texts
from mmavg.training.averager import LIVE, Averager
from mmavg.training.host import REFRESH_BATCHES, Host, Writer
from mmavg.training.learning_rate import ConstantLR, constant_lr, saved_state
from mmavg.training.outcome import Outcome, load_into
from mmavg.training.settings import Device, Settings
from mmavg.utils.errors import InputError, install_hint
from mmavg.utils.files import PathLike, staged
from mmavg.utils.modules import unwrap
from mmavg.utils.ranks import failing_together, is_rank_zero, on_rank_zero
from mmavg.workdir.checkpoints import RECORD_NAME, SET_ASIDE, UNPUSHED
from mmavg.workdir.folder import Position
from mmavg.workdir.metrics import Metrics, Preference, scalars
from mmavg.workdir.ranking import Best
from mmavg.workdir.record import read_record

if find_spec('transformers') is None:
    raise ImportError(install_hint('transformers', 'mmavg.huggingface', 'huggingface'))

from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

__all__ = ['auto_average']

_STATE_NAME = 'mmavg_state.pt'
_NO_SCORE = re.compile(r'.*_(runtime|per_second|time|mem_\w+_delta)|(?!eval_).*')


def auto_average(
    trainer: Any,
    *,
    method: Method | None = None,
    begin: float = 0,
    interval: int = 1,
    work_dir: PathLike | None = None,
    hold_lr: bool | float = False,
    metric: str | None = None,
    rule: str | None = None,
    budget: int = 8,
    device: Device = None,
    prefix: str = 'swa_',
    copy: Sequence[str] = (),
    eval_interval: int = 1,
    refresh: Callable[[Any], object] | None = None,
) -> AutoAverage:
    """Have a Trainer average its weights, score them beside the raw ones, and name the best folder.

    For example::

        averaging = auto_average(trainer, method=mmavg.Exponential(decay=0.999))
        trainer.train()
        print(averaging.best.path)

    Args:
        trainer: A `transformers.Trainer`, before its `train`.
        work_dir: For the record and the folders. The default is `_mmavg` in `output_dir`, which
            the Trainer never pushes to a hub.
        hold_lr: True keeps the learning rate at half its peak, and a number at that share of it.
        metric, rule: They default to `metric_for_best_model`, and else to the loss.

    The other arguments are those of `mmavg.Averager`.
    """
    if not isinstance(trainer, Trainer):
        raise InputError(
            f'auto_average needs a transformers.Trainer, not {type(trainer).__name__}.'
        )
    if any(isinstance(each, AutoAverage) for each in trainer.callback_handler.callbacks):
        raise InputError('This trainer has an auto_average already. Call it once.')
    settings = Settings(
        method=method,
        begin=begin,
        interval=interval,
        metric=_key(metric) if metric and isinstance(metric, str) else metric,
        rule=rule,
        budget=budget,
        device=device,
        prefix=prefix,
        copy=copy,
        eval_interval=eval_interval,
        refresh=refresh,
    )
    _check(trainer, settings)
    if constant_lr(hold_lr) and trainer.args.optim.endswith('layerwise'):
        raise InputError(
            'hold_lr cannot reach the rates of a layerwise optimizer. Set '
            "lr_scheduler_type='constant_with_warmup' instead."
        )
    averaging = AutoAverage(trainer, settings, work_dir, hold_lr)
    # First, so that the trackers are still open when it ends.
    trainer.callback_handler.callbacks.insert(0, averaging)
    return averaging


def _key(name: str) -> str:
    return name if name.startswith('eval_') else f'eval_{name}'


def _check(trainer: Any, settings: Settings) -> None:
    internals.check_private_parts(trainer)
    if (
        trainer.args.deepspeed
        or trainer.args.fsdp
        or trainer.is_fsdp_enabled
        or trainer.is_deepspeed_enabled
    ):
        raise InputError(
            'DeepSpeed and FSDP shard the weights, which auto_average cannot score and write. Use '
            'DDP, or `mmavg average` on consolidated checkpoints.'
        )
    for name, key in (
        ('metric_for_best_model', trainer.args.metric_for_best_model),
        ('metric', settings.metric),
    ):
        if key and _key(key).startswith(_key(settings.prefix)):
            raise InputError(
                f'{name}={key!r} would keep raw weights for an averaged score. Give it without '
                f'{settings.prefix}: auto_average writes {settings.prefix}best by itself, and '
                'load_best_model_at_end loads the best of both.'
            )


@dataclass(frozen=True)
class _Folder:
    """The weights that `save_model` wrote, whose keys need not be the model's."""

    path: Path

    def copy_to(self, model: nn.Module) -> None:
        inner: Any = unwrap(model)
        weights = read_checkpoint(self.path, lazy=True)['state_dict']
        if shards_in(self.path)[0].name.startswith('adapter_'):
            from peft import set_peft_model_state_dict

            is_wrapper = not callable(inner.active_adapters)  # Or else `add_adapter` made it.
            names = inner.active_adapters if is_wrapper else inner.active_adapters()
            inside = {key.replace('base_model.model.', '', 1): v for key, v in weights.items()}
            set_peft_model_state_dict(inner, weights if is_wrapper else inside, names[0])
            return
        if not weights.keys() <= inner.state_dict().keys():  # Only its class knows the old names.
            weights = type(inner).from_pretrained(self.path, config=inner.config).state_dict()
        inner.load_state_dict(weights, strict=False)  # A tied weight is saved under one name.


class _TrainerHost(Host):
    name, ending = 'auto_average', ''
    refresh_batches = 1

    def __init__(self, trainer: Any, evaluate: Callable[[], Any], settings: Settings) -> None:
        super().__init__(trainer.model, refresh=settings.refresh)
        self._trainer = trainer
        self._evaluate_again = evaluate
        self.can_validate = trainer.eval_dataset is not None
        self.preference = _configured(trainer, settings.metric)

    def evaluate(self, weights: Weights, prefix: str) -> Mapping[str, object]:
        with failing_together():
            metrics = internals.silent_evaluation(self._trainer, self._evaluate_again)
        return _scores(metrics)

    def run_training_batches(self) -> None:
        if self._refresh is not None:
            super().run_training_batches()
            return
        for batch in internals.training_batches(self._trainer, REFRESH_BATCHES):
            self.model(**batch)

    def writer(self) -> Writer:
        def write(folder: Path, meta: Mapping[str, Any]) -> None:
            internals.save_without_pushing(self._trainer, folder)
            save_folder_meta(folder, builtin(meta))

        return write

    @staticmethod
    def load(path: Path) -> Weights:
        return _Folder(path)

    def averaged_key(self, key: str, prefix: str) -> str:
        return _key(prefix) + key[len('eval_') :]

    def log_best(self, numbers: Metrics, texts: Mapping[str, str]) -> None:
        trainer = self._trainer
        if numbers:
            trainer.log(dict(numbers))
        for callback in trainer.callback_handler.callbacks if is_rank_zero() else ():
            add_texts(internals.experiment_of(callback), texts, trainer.state.global_step)

    def how_to_go_on(self, at: Position) -> tuple[str, str]:
        how = 'call trainer.train(resume_from_checkpoint=True)'
        length = 'num_train_epochs' if at.total_unit == 'epoch' else 'max_steps'
        return how, f'set {length}={math.ceil(1.5 * (at.total or 0))}, and {how}'


def _scores(metrics: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in metrics.items() if not _NO_SCORE.fullmatch(key)}


class AutoAverage(TrainerCallback):
    """What `auto_average` returns. `best` is the best folder, once `train` has ended."""

    def __init__(
        self, trainer: Any, settings: Settings, work_dir: PathLike | None, hold_lr: bool | float
    ) -> None:
        self._outcome: Outcome | None = None
        self._trainer = trainer
        self._settings = settings
        self._work_dir = work_dir
        self._hold_lr = hold_lr
        self._constant: ConstantLR | None = None
        self._averager: Averager | None = None
        self._state: Mapping[str, Any] | None = None
        self._is_evaluating = False
        self._ignored_keys: list[str] | None = None
        # No event names the resumed folder, ends a whole evaluation, or comes before a rotation.
        self._train, self._evaluate = trainer.train, trainer.evaluate
        self._save_model = trainer.save_model
        trainer.train, trainer.evaluate = self._training, self._evaluating
        trainer.save_model = self._saving

    @property
    def best(self) -> Best | None:
        return self._outcome.best if self._outcome else None

    def load_best(self) -> None:
        """Put that folder's weights into the trainer's model."""
        load_into(self._trainer.model, self._outcome, _Folder)

    def _training(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        _check(self._trainer, self._settings)
        self._outcome, self._state = None, self._saved_state(resume_from_checkpoint)
        self._constant = constant_lr(self._hold_lr, self._state)
        self._ignored_keys = kwargs.get('ignore_keys_for_eval')
        try:
            with internals.logging_rate(self._trainer, self._used_rate):
                output = self._train(resume_from_checkpoint, *args, **kwargs)
            failure = self._averager.write_error if self._averager else None
        finally:
            if self._averager is not None:
                self._averager.close()
            self._averager = self._state = None
        if failure is not None and self.best is None:
            raise failure
        return output

    def _saved_state(self, source: Any) -> Mapping[str, Any] | None:
        source = get_last_checkpoint(self._trainer.args.output_dir) if source is True else source
        path = Path(source or '', _STATE_NAME)
        return read_checkpoint(path) if source and path.is_file() else None

    def _used_rate(self, scheduled: float) -> float:
        constant = self._constant
        return constant.factor * max([scheduled, *constant.peaks[:1]]) if constant else scheduled

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if self._averager is not None:  # auto_find_batch_size starts over.
            self._averager.close()
        self._averager = averager = Averager(
            _TrainerHost(self._trainer, self._evaluate_again, self._settings),
            work_dir=self._work_dir or on_rank_zero(lambda: _own_folder(Path(args.output_dir))),
            total_steps=state.max_steps or None,
            **vars(self._settings),
        )
        if self._state is not None:
            averager.load_state_dict(self._state)
        averager.open(_position(args, state))
        stored = Path(state.best_model_checkpoint or '')
        places = (stored, Path(args.output_dir, stored.name))  # The folder may have moved.
        best = next((each for each in places if stored.name and each.is_dir()), None)
        if best is not None and averager.has_an_unknown_past and averager.host.can_validate:
            averager.add_baseline(best, read_header(best).iteration or 0)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if self._constant is not None:
            self._constant.hold([self._trainer.optimizer])

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if self._constant is not None:
            self._constant.release()

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if self._averager is not None:
            self._averager.step(_position(args, state))

    def _whole_evaluation(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """With several data sets, `evaluate` calls itself for each."""
        was_evaluating, self._is_evaluating = self._is_evaluating, True
        try:
            return self._evaluate(*args, **kwargs)
        finally:
            self._is_evaluating = was_evaluating

    def _evaluate_again(self) -> dict[str, Any]:
        return self._whole_evaluation(ignore_keys=self._ignored_keys)

    def _evaluating(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        is_regular = not (self._is_evaluating or args or kwargs.keys() - {'ignore_keys'})
        metrics = self._whole_evaluation(*args, **kwargs)
        step = self._trainer.state.global_step
        if self._averager is None or not is_regular or step == 0:
            return metrics
        self._ignored_keys = kwargs.get('ignore_keys')
        found = self._averager.validate(_scores(metrics))
        named = scalars({key: value for key, value in found.items() if key not in metrics})
        if named:
            self._trainer.log(dict(named))
        return {**metrics, **named}

    def _saving(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        self._save_model(output_dir, *args, **kwargs)
        folder, step = Path(output_dir or ''), self._trainer.state.global_step
        if self._averager is None or self._trainer.args.save_only_model:
            return
        if folder.name == f'checkpoint-{step}' and self._trainer.args.should_save:
            with self._averager.contained('Saving the averages'):
                state = {**self._averager.state_dict(), **saved_state(self._constant)}
                with staged(folder / _STATE_NAME) as path:
                    save_torch(state, path)

    def on_train_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if self._averager is None:
            return
        is_replaced = args.load_best_model_at_end and state.best_model_checkpoint is not None
        self._averager.conclude(None if is_replaced else LIVE)
        self._outcome = self._averager.outcome
        if args.load_best_model_at_end and self.best is not None:
            self.load_best()


def _configured(trainer: Any, metric: str | None) -> Preference:
    """The Trainer's own key, or else its loss. `greater_is_better` alone is about `metric`."""
    args, sets = trainer.args, trainer.eval_dataset
    loss = f'{next(iter(sets))}_loss' if isinstance(sets, dict) and sets else 'loss'
    rule = {True: 'greater', False: 'less', None: None}[args.greater_is_better]
    if key := args.metric_for_best_model or metric:
        return Preference(_key(key), rule)
    return Preference(_key(loss))


def _own_folder(output_dir: Path) -> Path:
    """Files that lie in the output folder itself, as format 1 allows, move in with their record."""
    folder = output_dir / UNPUSHED
    if (output_dir / RECORD_NAME).is_file() and not (folder / RECORD_NAME).exists():
        folder.mkdir(exist_ok=True)
        ours = (each.parent.name for each in output_dir.glob(f'*/{FOLDER_META}'))
        recorded = {file.path for file in read_record(output_dir).files}
        # The record last, so that the next start completes a move that a kill has cut short.
        for name in (*recorded.intersection(ours), SET_ASIDE, RECORD_NAME):
            if (output_dir / name).exists():
                (output_dir / name).rename(folder / name)
    return folder


def _position(args: Any, state: Any) -> Position:
    if args.max_steps > 0 or args.num_train_epochs % 1:
        return Position(state.global_step, total=state.max_steps)
    epochs = int((state.epoch or 0) + 1e-9)
    return Position(state.global_step, epochs, int(args.num_train_epochs), 'epoch')
