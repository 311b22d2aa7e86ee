"""The callback: how a Hugging Face Trainer's events reach its `Averager`."""

from __future__ import annotations

import os
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence

from mmavg.averaging.methods import Method
from mmavg.checkpoint.format import SAVED_CONTENT, SAVED_NAMES, STATE_NAME, save_torch
from mmavg.checkpoint.reading import is_state_of, read_checkpoint, saved_content
from mmavg.integrations.huggingface import internals
from mmavg.integrations.huggingface.host import TrainerHost, has_summary, saved_names
from mmavg.training.learning_rate import constant_lr
from mmavg.training.outcome import Outcome, load_into
from mmavg.training.settings import Device, Settings
from mmavg.utils.errors import InputError, check_bool, install_hint
from mmavg.utils.files import PathLike, absolute, staged
from mmavg.utils.patching import replaced
from mmavg.utils.ranks import on_rank_zero
from mmavg.utils.sharding import has_shards
from mmavg.workdir.checkpoints import RECORD_NAME, UNPUSHED
from mmavg.workdir.folder import Position
from mmavg.workdir.metrics import merged, scalars
from mmavg.workdir.ranking import Best
from mmavg.workdir.reading import read_record
from mmavg.workdir.rows import RAW
from mmavg.workdir.trainers import eval_key, scores_in

if find_spec('transformers') is None:
    raise ImportError(install_hint('transformers', 'mmavg.huggingface', 'huggingface'))

from typing import ContextManager

from transformers import EarlyStoppingCallback, Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from mmavg.training.callback_run import CallbackRun
from mmavg.training.folder_weights import FolderWeights
from mmavg.training.in_hand import AverageInHand
from mmavg.training.run import Run
from mmavg.utils.zero import adopt_loaded_weights
from mmavg.workdir.earlier_releases import move_into_subfolder

__all__ = ['auto_average']


def auto_average(
    trainer: Any,
    *,
    method: Method | None = None,
    begin: float = 0,
    interval: int = 1,
    work_dir: PathLike | None = None,
    hold_lr: bool | float = False,
    stop_on_average: bool = False,
    metric: str | None = None,
    rule: str | None = None,
    budget: int = 4,
    device: Device = None,
    prefix: str = 'swa_',
    copy: Sequence[str] = (),
    eval_interval: int = 1,
    refresh: Callable[[Any], object] | None = None,
) -> AutoAverage:
    """Have a Trainer average its weights, score them beside the raw ones, and name the best folder.

    - `evaluate()` returns the raw scores alone, and so is the objective of `hyperparameter_search`.
      `mmavg report OUTPUT_DIR/run-N` names the best folder of trial N.
    - With `load_best_model_at_end`, `trainer.state` and the model card have the best folder's
      scores.
    - Each `checkpoint-N` carries the averages in `mmavg_state.pt`, except with `save_only_model`. A
      prompt's adapter has `mmavg_prompt_encoder.pt`, with the encoder that PEFT leaves out.
    - It refuses `metric_for_best_model='swa_loss'`, for which the Trainer would keep raw weights,
      and `hold_lr` beside a layerwise optimizer, whose rates it cannot reach.

    Args:
        trainer: A `transformers.Trainer`, before its `train`.
        work_dir: Where mmavg's files go. The default is `_mmavg` in `output_dir`, which
            the Trainer never pushes to a hub. Each trial of a search has its own.
        hold_lr: True keeps the learning rate at half its peak, and a number at that share of it.
        stop_on_average: Whether the trainer's `EarlyStoppingCallback` follows the average's score.
        metric: The key of the score that ranks checkpoints. It defaults to
            `metric_for_best_model`, and else to the loss.
        rule: Whether a `'greater'` or a `'less'` score is better.

    The other arguments are those of `mmavg.Averager`.

    Examples:
        >>> from mmavg.huggingface import auto_average
        >>> averaging = auto_average(trainer, method=mmavg.Exponential(decay=0.9))
        >>> output = trainer.train()
        {...}
        >>> averaging.best.path
        '.../_mmavg/..._best'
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
        metric=eval_key(metric) if metric and isinstance(metric, str) else metric,
        rule=rule,
        budget=budget,
        device=device,
        prefix=prefix,
        copy=copy,
        eval_interval=eval_interval,
        refresh=refresh,
    )
    _check(trainer, settings)
    is_out_of_reach = trainer.args.optim.endswith('layerwise') or trainer.is_deepspeed_enabled
    if constant_lr(hold_lr) and is_out_of_reach:
        raise InputError(
            'hold_lr cannot reach the rates of DeepSpeed or of a layerwise optimizer. Set '
            "lr_scheduler_type='constant_with_warmup' instead."
        )
    averaging = AutoAverage(trainer, settings, work_dir, hold_lr, stop_on_average)
    # First, so that the trackers are still open when it ends.
    trainer.callback_handler.callbacks.insert(0, averaging)
    return averaging


def _check(trainer: Any, settings: Settings) -> None:
    """Refuse a Trainer that mmavg cannot follow, and a metric that is an average's."""
    internals.check_private_parts(trainer)
    for name, key in (
        ('metric_for_best_model', trainer.args.metric_for_best_model),
        ('metric', settings.metric),
    ):
        if key and eval_key(key).startswith(eval_key(settings.prefix)):
            raise InputError(
                f'{name}={key!r} would keep raw weights for an averaged score. Give it without '
                f'{settings.prefix}: auto_average writes {settings.prefix}best by itself, and '
                'load_best_model_at_end loads the best of both.'
            )


class AutoAverage(TrainerCallback):
    """What `auto_average` returns. `best` is the best folder of the run."""

    def __init__(
        self,
        trainer: Any,
        settings: Settings,
        work_dir: PathLike | None,
        hold_lr: bool | float,
        stop_on_average: bool,
    ) -> None:
        self._trainer = trainer
        self._settings = settings
        self._work_dir = absolute(work_dir)
        self._training = CallbackRun(settings, hold_lr)
        self._stops_on_average = check_bool('stop_on_average', stop_on_average)
        self._host: TrainerHost | None = None
        self._patches = ExitStack()  # What lasts until `train` returns.
        self._state: Mapping[str, Any] | None = None  # To resume, until the training begins.
        self._is_evaluating = self._is_concluded = False
        self._ignored_keys: list[str] | None = None
        self._loaded: tuple[int, dict[str, Any]] | None = None  # A place in the history, and a row.
        # No event names the resumed folder, frames a whole evaluation, or comes before a rotation.
        self._train, self._evaluate = trainer.train, trainer.evaluate
        self._save_model, self._create_card = trainer.save_model, trainer.create_model_card
        trainer.train, trainer.evaluate = self._train_with_averaging, self._evaluating
        trainer.save_model, trainer.create_model_card = self._saving, self._creating_card

    @property
    def best(self) -> Best | None:
        """The best folder so far. After a hyperparameter search, that of the last trial."""
        outcome = self._training.outcome()
        return outcome.best if outcome else None

    def load_best(self) -> None:
        """Put that folder's weights into the trainer's model, and say so in its state."""
        trainer, outcome = self._trainer, self._training.outcome()
        load_into(trainer.model, outcome, self._read)
        self._after_loading(outcome)

    def applied(self) -> ContextManager[None]:
        """Give the model the average within a `with` block, and then its own weights back.

        During `train` that is the running average, and afterwards the best one.
        """
        return self._average_in_hand().applied()

    def load_average(self) -> None:
        """Put that average into the model for good, so that `save_model` saves it."""
        self._average_in_hand().load()
        outcome = self._training.outcome() if self._training.run is None else None
        is_scored = outcome is not None and outcome.named.score is not None
        self._after_loading(outcome.average if outcome and is_scored else None)

    def _average_in_hand(self) -> AverageInHand:
        """Take the running average during `train`, and else the best one's folder."""
        if self._training.run is None:
            return AverageInHand.of_file(self._trainer.model, self._training.outcome(), self._read)
        self._sample()
        return self._training.run.average_in_hand()

    def _after_loading(self, loaded: Outcome | None) -> None:
        """Tell DeepSpeed of the model's new weights, and the trainer of their folder."""
        if self._trainer.is_deepspeed_enabled:
            adopt_loaded_weights(self._trainer.model_wrapped)
        if loaded is not None:
            self._note_loaded(loaded)

    def _read(self, path: Path) -> FolderWeights:
        return FolderWeights(path, internals.own_loader(self._trainer))

    def _note_loaded(self, outcome: Outcome) -> None:
        """Have the trainer's state and its model card tell of the loaded weights."""
        args, state, best = self._trainer.args, self._trainer.state, outcome.best
        self._loaded = len(state.log_history), {**outcome.metrics, 'step': best.step}
        if not _is_the_trainers_own_best(best, state):
            state.best_model_checkpoint, state.best_global_step = best.path, best.step
            key = eval_key(args.metric_for_best_model or '')
            state.best_metric = outcome.metrics.get(key, best.score)

    def _creating_card(self, *args: Any, **kwargs: Any) -> Any:
        """Create the model card with the loaded weights' scores as the last evaluation's."""
        state = self._trainer.state
        history = list(state.log_history)
        if self._loaded is not None:
            history.insert(*self._loaded)
        with replaced(state, 'log_history', history):
            return self._create_card(*args, **kwargs)

    def _train_with_averaging(
        self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Stand in for `Trainer.train`, so that the work dir is released however it ends."""
        trainer, handler = self._trainer, self._trainer.callback_handler
        _check(trainer, self._settings)
        if self._stops_on_average and not _stoppers(trainer):
            raise InputError(
                'stop_on_average needs an EarlyStoppingCallback. Give the trainer one.'
            )
        self._loaded = None
        self._state = self._saved_state(resume_from_checkpoint)
        self._training.prepare(self._state)
        self._ignored_keys, step_end = kwargs.get('ignore_keys_for_eval'), handler.on_step_end

        def end_step_and_sample(*arguments: object, **keywords: object) -> object:
            control = step_end(*arguments, **keywords)  # A callback may still clip the weights.
            self._sample()
            return control

        with ExitStack() as stack:
            stack.callback(self._close)
            stack.enter_context(internals.logging_rate(trainer, self._used_rate))
            stack.enter_context(internals.before_loading_the_best(trainer, self._conclude))
            stack.enter_context(replaced(handler, 'on_step_end', end_step_and_sample))
            output = self._train(resume_from_checkpoint, *args, **kwargs)
            if self._training.run is not None:
                self._training.run.check_written()
        return output

    def _close(self) -> None:
        self._patches.close()
        self._training.stop()
        self._host = None

    def _saved_state(self, source: Any) -> Mapping[str, Any] | None:
        """Read the averages in the checkpoint that the training resumes, if it has any."""
        source = get_last_checkpoint(self._trainer.args.output_dir) if source is True else source
        path = Path(source or '', STATE_NAME)
        # Mapped, so that it takes no memory once the averages are restored.
        state = read_checkpoint(path, lazy=True) if source and path.is_file() else None
        return state if state and is_state_of(state, path.parent) else None

    def _used_rate(self, scheduled: float) -> float:
        constant = self._training.constant
        return constant.factor * max([scheduled, *constant.peaks[:1]]) if constant else scheduled

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        """Open the work dir, and let the Trainer's best checkpoint from before compete."""
        self._close()  # auto_find_batch_size starts over.
        self._host = host = TrainerHost(self._trainer, self._evaluate_again, self._settings)
        at, total_steps = _position(args, state), int(state.max_steps) or None
        run = self._training.start(host, self._folder(state), at, total_steps, self._state)
        if not args.auto_find_batch_size:
            self._state = None
        self._is_concluded = False
        if self._stops_on_average:
            for stopper in _stoppers(self._trainer):
                following = _following_the_average(stopper, host, self._settings.prefix)
                self._patches.enter_context(following)
        if run.has_an_unknown_past and host.can_validate():
            _add_baseline(run, args, state)

    def _folder(self, state: Any) -> Path:
        output_dir = internals.output_dir(self._trainer)
        if self._work_dir is None:
            return on_rank_zero(lambda: _own_folder(output_dir))
        return self._work_dir / output_dir.name if state.is_hyper_param_search else self._work_dir

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        """Hold the learning rate for this step."""
        if self._training.constant is not None:
            self._training.constant.hold([self._trainer.optimizer])

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        """Give the scheduler its own learning rate back."""
        if self._training.constant is not None:
            self._training.constant.release()

    def _sample(self) -> None:
        self._training.step(_position(self._trainer.args, self._trainer.state))

    def _whole_evaluation(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Run the Trainer's `evaluate`, which calls itself for each of several data sets."""
        with replaced(self, '_is_evaluating', True):
            return self._evaluate(*args, **kwargs)

    def _evaluate_again(self) -> dict[str, Any]:
        return self._whole_evaluation(ignore_keys=self._ignored_keys)

    def _evaluating(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Stand in for `Trainer.evaluate`, and score the average before a regular evaluation.

        It returns no score of ours: a hyperparameter search would add them to its objective.
        """
        run, host = self._training.run, self._host
        is_regular = not (self._is_evaluating or args or kwargs.keys() - {'ignore_keys'})
        is_training = self._trainer.state.global_step > 0 and not self._is_concluded
        if run is None or host is None or not (is_regular and is_training):
            return self._whole_evaluation(*args, **kwargs)
        self._ignored_keys = kwargs.get('ignore_keys')
        self._sample()
        if ahead := scalars(run.before_validation()):
            host.log(ahead)
        metrics = self._whole_evaluation(**kwargs)
        found = scalars(run.validate(scores_in(metrics)))
        if late := {k: v for k, v in found.items() if k not in metrics and k not in ahead}:
            host.log(late)
        return metrics

    def _saving(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Stand in for `Trainer.save_model`, and add the averages to each training checkpoint."""
        self._save_model(output_dir, *args, **kwargs)
        folder, step = Path(output_dir or ''), self._trainer.state.global_step
        if self._training.run is None or self._trainer.args.save_only_model:
            return
        is_sharded, saves = has_shards(self._trainer.model), self._trainer.args.should_save
        if folder.name != f'checkpoint-{step}' or not (saves or is_sharded):
            return
        self._sample()
        with self._training.run.failures.survived('Saving the averages'):
            state = self._training.state_dict()
            if saves:
                state[SAVED_CONTENT] = saved_content(folder)
                with suppress(InputError):  # A subclass may save in a layout of its own.
                    state[SAVED_NAMES] = (
                        None if is_sharded else saved_names(folder, self._trainer.model)
                    )
                with staged(folder / STATE_NAME) as path:
                    save_torch(state, path)

    def _conclude(self) -> None:
        if self._training.run is not None and not self._is_concluded:
            self._is_concluded = True
            self._training.run.conclude()

    def on_train_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        """Name the best folder, and load it if the Trainer is to load its best."""
        is_pruned = state.is_hyper_param_search and not (self._is_concluded or has_summary(state))
        if self._training.run is None or is_pruned:
            return
        self._conclude()
        outcome = self._training.run.outcome
        if args.load_best_model_at_end and outcome is not None and self._training.run.has_a_result:
            if outcome.best.path == os.path.abspath(state.best_model_checkpoint or ''):
                self._note_loaded(outcome)  # The Trainer has loaded it.
            else:
                self.load_best()


def _is_the_trainers_own_best(best: Best, state: Any) -> bool:
    """Tell whether the Trainer's own best checkpoint has the same weights."""
    name = Path(state.best_model_checkpoint or '').name
    return best.weights == RAW and name == f'checkpoint-{best.step}'


def _add_baseline(run: Run, args: Any, state: Any) -> None:
    """Let the Trainer's best checkpoint from before mmavg compete, with its logged scores."""
    stored = Path(state.best_model_checkpoint or '')
    places = (stored, Path(args.output_dir, stored.name))  # The folder may have moved.
    best = next((each.absolute() for each in places if stored.name and each.is_dir()), None)
    if best is not None:
        step = int(best.name.rpartition('-')[2])
        rows = [scores_in(row) for row in state.log_history if row.get('step') == step]
        run.add_baseline(best, step, known=merged(map(scalars, rows)) or None)


@contextmanager
def _following_the_average(stopper: Any, host: TrainerHost, prefix: str) -> Iterator[None]:
    """Have early stopping follow the average's score within the block.

    It reads the average's scores from the history, and sits out an evaluation without one.
    """
    check = stopper.check_metric_value

    def check_the_average(args: Any, state: Any, control: Any, raw_score: float) -> None:
        key = host.averaged_key(eval_key(args.metric_for_best_model), prefix)
        scores = {row['step']: row[key] for row in state.log_history if key in row}
        if (score := scores.pop(state.global_step, None)) is not None:
            best = (max if args.greater_is_better else min)(scores.values(), default=None)
            with replaced(state, 'best_metric', best):
                check(args, state, control, score)

    with replaced(stopper, 'check_metric_value', check_the_average):
        yield


def _stoppers(trainer: Any) -> list[EarlyStoppingCallback]:
    return [c for c in trainer.callback_handler.callbacks if isinstance(c, EarlyStoppingCallback)]


def _own_folder(output_dir: Path) -> Path:
    """Return mmavg's folder within the Trainer's, with any files of an earlier release in it."""
    folder = output_dir / UNPUSHED
    if (output_dir / RECORD_NAME).is_file() and not (folder / RECORD_NAME).exists():
        move_into_subfolder(read_record(output_dir), folder)
    return folder


def _position(args: Any, state: Any) -> Position:
    if args.max_steps > 0 or args.num_train_epochs % 1:
        return Position(state.global_step, total=int(state.max_steps))
    epochs = int((state.epoch or 0) + 1e-9)
    return Position(state.global_step, epochs, int(args.num_train_epochs), 'epoch')
