"""The callback: how a Lightning trainer's events reach its `Averager`."""

from __future__ import annotations

import json
import math
import os
import tempfile
import uuid
import weakref
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Callable, ContextManager, Iterator, Mapping, Sequence

import torch
from torch import nn

from mmavg.averaging.methods import Method
from mmavg.checkpoint.headers import read_header
from mmavg.integrations.lightning import internals
from mmavg.integrations.lightning.host import (
    RULES,
    CheckpointWeights,
    LightningHost,
    is_averaged_key,
)
from mmavg.training.callback_run import CallbackRun
from mmavg.training.in_hand import AverageInHand
from mmavg.training.learning_rate import ConstantLR
from mmavg.training.outcome import Outcome, load_into
from mmavg.training.saved_state import from_rank_zero
from mmavg.training.settings import Device, Settings
from mmavg.utils.errors import InputError, check_bool, check_choice, install_hint
from mmavg.utils.files import absolute, is_remote
from mmavg.utils.patching import replaced
from mmavg.utils.ranks import is_rank_zero
from mmavg.utils.sharding import has_shards, is_a
from mmavg.workdir.checkpoints import versions_of_the_run
from mmavg.workdir.folder import Position
from mmavg.workdir.metrics import scalars
from mmavg.workdir.ranking import Best
from mmavg.workdir.reading import read_record

__all__ = ['AutoAverage']

_PACKAGES = {'lightning': 'lightning.pytorch', 'pytorch_lightning': 'pytorch_lightning'}
# The two packages are copies with classes of their own, and each accepts only its own callbacks.
_BASES: Any = [import_module(name).Callback for top, name in _PACKAGES.items() if find_spec(top)]
if not _BASES:
    raise ImportError(install_hint('lightning', 'mmavg.lightning', 'lightning'))
_SHARDING = ('DeepSpeedStrategy', 'FSDPStrategy', 'XLAFSDPStrategy')


class AutoAverage(*_BASES):  # type: ignore[misc]
    """A callback that averages the weights, scores the average, and names the best checkpoint.

    - It works in `lightning.pytorch` and in `pytorch_lightning`.
    - The average's pass calls the module's validation hooks. BatchNorm is refreshed by
      `training_step`, without logging or stepping; for a step that needs gradients, give `refresh`.
    - Files go through your `on_save_checkpoint` hooks. A checkpoint with `save_weights_only`
      carries no averages, and `fast_dev_run` writes nothing.
    - A resume into a new `version_N` keeps the earlier folder, which has the files to beat.
    - After `ddp_spawn` or `ddp_notebook`, `best` works as ever, and `load_best` needs the module.
    - It refuses a `ModelCheckpoint` on a `swa_` key, which would save raw weights for that score,
      Lightning's own averaging callbacks, and a validation loader that is an iterator.

    Args:
        monitor: The key of the score that ranks checkpoints. It defaults to that of a
            `ModelCheckpoint` or of `EarlyStopping`, and else is inferred.
        mode: Whether the `'min'` or the `'max'` is best. It has the same defaults.
        work_dir: Where mmavg's files go. The default is the folder of the checkpoints.
        hold_lr: True keeps the learning rate at half its peak, and a number at that share of it.
        load_best_at_end: Whether `fit` leaves the best file's weights in the module.
        callbacks: Those that compute a score, and so must hear of the average's pass. One that the
            trainer lacks is added to it.

    The other arguments are those of `mmavg.Averager`.

    Examples:
        >>> from mmavg.lightning import AutoAverage
        >>> averaging = AutoAverage('val_loss', method=mmavg.Uniform(), begin=0.5)
        >>> trainer = Trainer(max_epochs=4, callbacks=[averaging], enable_progress_bar=False)
        >>> trainer.fit(module, data)
        >>> averaging.best.path
        '....ckpt'
    """

    def __init__(
        self,
        monitor: str | None = None,
        mode: str | None = None,
        *,
        method: Method | None = None,
        begin: int | float = 0,
        interval: int = 1,
        work_dir: str | Path | None = None,
        hold_lr: bool | float = False,
        load_best_at_end: bool = False,
        callbacks: Sequence[Any] = (),
        metric: str | None = None,
        rule: str | None = None,
        budget: int = 4,
        device: Device = None,
        prefix: str = 'swa_',
        copy: Sequence[str] = (),
        eval_interval: int = 1,
        refresh: Callable[[Any], object] | None = None,
    ) -> None:
        check_choice('mode', mode, ('min', 'max', None))
        if (monitor and metric) or (mode and rule):
            raise InputError('monitor and mode mean the same as metric and rule. Give one pair.')
        rule = RULES.get(mode or '', rule)
        self._settings = Settings(
            method=method,
            begin=begin,
            interval=interval,
            metric=monitor or metric,
            rule=rule,
            budget=budget,
            device=device,
            prefix=prefix,
            copy=copy,
            eval_interval=eval_interval,
            refresh=refresh,
        )
        if self._is_averaged(self._settings.metric):
            raise InputError(f'monitor={monitor or metric!r} must be given without {prefix}.')
        self._training = CallbackRun(self._settings, hold_lr)
        self._work_dir = work_dir if is_remote(work_dir or '') else absolute(work_dir)
        self._loads_best = check_bool('load_best_at_end', load_best_at_end)
        self._callbacks = _checked_callbacks(callbacks)
        self._host: LightningHost | None = None  # Only during `fit`, since callbacks are pickled.
        self._unsampled: Position | None = None
        self._state: Mapping[str, Any] = {}
        self._only_rank_zero_has_it = False  # Whether that state is what the last `fit` has left.
        self._module: nn.Module | None = None
        self._before_validation: dict[str, object] = {}
        self._has_own_folder = False
        # No hook runs in a process that spawns its ranks, so they leave a note here of their run.
        self._note_for_parent = Path(tempfile.gettempdir(), f'mmavg-{uuid.uuid4().hex}.json')
        weakref.finalize(self, self._note_for_parent.unlink, missing_ok=True)

    @property
    def best(self) -> Best | None:
        """The best file of the run so far."""
        outcome = self._result()
        return outcome.best if outcome else None

    def _result(self) -> Outcome | None:
        """Find the best file, also if the training ran in spawned processes."""
        if self._training.run is None and self._note_for_parent.is_file():
            folder, run = json.loads(self._note_for_parent.read_bytes())
            return Outcome.on_disk(Path(folder), run)
        return self._training.outcome()

    def load_best(self, module: nn.Module | None = None) -> None:
        """Put that file's weights into the trained module, or into the given one."""
        load_into(self._given_or_trained(module), self._result(), CheckpointWeights)

    def applied(self, module: nn.Module | None = None) -> ContextManager[None]:
        """Give the module the average within a `with` block, and then its own weights back.

        During `fit` that is the running average, and afterwards the best one.
        """
        return self._average_in_hand(module).applied()

    def load_average(self, module: nn.Module | None = None) -> None:
        """Put that average into the module for good, whatever the scores say."""
        self._average_in_hand(module).load()

    def _average_in_hand(self, module: nn.Module | None) -> AverageInHand:
        """Take the running average during `fit`, and else the best one's file."""
        if self._training.run is None:
            module = self._given_or_trained(module)
            return AverageInHand.of_file(module, self._result(), CheckpointWeights)
        if module is not None and module is not self._module:
            raise InputError('During fit, only the module that trains can take the average.')
        self._sample()
        return self._training.run.average_in_hand()

    def _given_or_trained(self, module: nn.Module | None) -> nn.Module:
        if module is not None:
            return module
        if self._module is None:
            raise InputError('No module was trained in this process. Train first, or give one.')
        return self._module

    def _is_averaged(self, key: object) -> bool:
        return is_averaged_key(key, self._settings.prefix)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Put this callback first, add those that compute a score, and check the trainer."""
        added = [c for c in _listeners(trainer, self._callbacks) if c not in trainer.callbacks]
        for callback in added:
            callback.setup(trainer, pl_module, stage)
        # First, so that early stopping sees the average's scores.
        trainer.callbacks = [
            self,
            *added,
            *(each for each in trainer.callbacks if each is not self),
        ]
        if stage == 'fit':
            _check(trainer, self._settings.prefix)
            self._has_own_folder = getattr(trainer.checkpoint_callback, 'dirpath', None) is not None

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        """Have the coming training run inside `_fitting`."""
        self._module = pl_module
        internals.around_fitting(trainer, self, lambda: self._fitting(trainer))

    @contextmanager
    def _fitting(self, trainer: Any) -> Iterator[None]:
        """Surround a training, so that the work dir is released however it ends."""
        is_resumed = trainer.global_step > 0 and self._state.get('step') == trainer.global_step
        if not is_resumed:
            self._state = {}
        training = self._training
        training.prepare(self._state)
        with ExitStack() as stack:
            stack.callback(self._stop)
            stack.enter_context(
                internals.before_each_validation(trainer, lambda: self._score_averages(trainer))
            )
            if training.constant is not None:
                stack.enter_context(_stepping_at(training.constant, trainer))
            yield
            if training.run is None and is_resumed:  # A kill may have cut the run's end short.
                self.on_train_start(trainer, trainer.lightning_module)
                self.on_train_end(trainer, trainer.lightning_module)
            if training.run is not None:
                training.run.check_written()
                if self._loads_best and training.run.has_a_result:
                    self.load_best()

    def _stop(self) -> None:
        """Keep the state for a further `fit`, and let go of the trainer."""
        if (run := self._training.run) is not None:
            # Gathering shards takes every rank, and an exception may have ended only this one.
            self._state = {} if has_shards(run.host.model) else self.state_dict()
            self._only_rank_zero_has_it = True
        self._training.stop()
        self._host = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """Open the work dir, and let the trainer's best checkpoints from before compete."""
        if trainer.fast_dev_run:  # It writes no file, and its one step must displace none.
            return
        _check_loaders(trainer)
        if self._state and self._only_rank_zero_has_it:
            self._state = from_rank_zero(self._state)
        host = LightningHost(trainer, self._settings, _listeners(trainer, self._callbacks))
        host.epoch = self._state.get('epoch', host.epoch)
        total_steps = _total_steps(trainer) if self._settings.method else None
        at = _position(trainer, trainer.current_epoch)
        run = self._training.start(host, self._folder(trainer), at, total_steps, self._state)
        self._host, self._state = host, {}
        if not is_a(trainer.strategy.launcher, '_MultiProcessingLauncher'):
            self._note_for_parent.unlink(missing_ok=True)
        elif trainer.is_global_zero:
            self._note_for_parent.write_text(json.dumps([str(run.work_dir), run.lineage.run]))
        if run.has_an_unknown_past and trainer.enable_validation:
            for path in _best_checkpoints(trainer):
                run.add_baseline(path, read_header(Path(path)).iteration or 0)

    def _folder(self, trainer: Any) -> Path:
        """Choose the work dir: the one that was given, the resumed run's, or the checkpoints'."""
        folder = self._work_dir or getattr(trainer.checkpoint_callback, 'dirpath', None)
        folder = folder or f'{trainer.log_dir}/checkpoints'
        if is_remote(folder):
            raise InputError(f'AutoAverage cannot write to {folder}. Give it a local work_dir.')
        if self._state and not (self._work_dir or self._has_own_folder):
            # A resume gets a new version_N, but the files to beat are in the run's first.
            for earlier in versions_of_the_run(Path(trainer.ckpt_path or folder).parent):
                if self._state['start'] in read_record(earlier).starts:
                    return earlier
        return Path(folder).expanduser()

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        """Hold the learning rate already, so that a monitor logs the one that is used."""
        if self._training.constant is not None:
            self._training.constant.hold(trainer.optimizers)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *batch: object) -> None:
        """Sample the last step's weights, and hold the learning rate."""
        self._sample()
        self.on_train_epoch_start(trainer, pl_module)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: object, batch: object, batch_idx: int
    ) -> None:
        """Note the position, whose weights the next event samples."""
        if self._training.constant is not None:
            self._training.constant.restore()
        if self._host is not None:
            self._host.epoch = epochs_done = trainer.current_epoch
            if trainer.is_last_batch or batch_idx + 1 >= trainer.num_training_batches:
                epochs_done += 1
            self._unsampled = _position(trainer, epochs_done)

    def _sample(self) -> None:
        """Sample the latest step, as late as can be: callbacks may still clip the weights."""
        at, self._unsampled = self._unsampled, None
        if at is not None:
            self._training.step(at)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        """Sample the epoch's last step, and warn if there was none."""
        self._sample()
        if self._training.run is not None and trainer.global_step == 0:
            self._training.run.failures.warn(
                'AutoAverage has seen no optimizer step, so nothing is averaged. Step the '
                'optimizers that self.optimizers() returns, without use_pl_optimizer=False.'
            )

    def _score_averages(self, trainer: Any) -> None:
        self._sample()
        if self._training.run is not None:
            _check_loaders(trainer)  # They may have been made only now.
            self._training.run.before_validation()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        """Note the metrics so far, to tell them from those of this validation."""
        self._before_validation = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        """Keep the raw weights, and give the average's scores to the callbacks and the loggers."""
        run, host = self._training.run, self._host
        if trainer.sanity_checking or (run is None and not trainer.fast_dev_run):
            return
        raw = internals.logged_since(self._before_validation, trainer)
        if run is not None and host is not None:
            averaged = scalars({k: v for k, v in run.validate(raw).items() if k not in raw})
            metrics = trainer.callback_metrics
            for key in raw:  # An earlier validation's score must not pass for this one's.
                metrics.pop(host.averaged_key(key, self._settings.prefix), None)
            metrics.update({key: torch.tensor(value) for key, value in averaged.items()})
            if averaged:
                host.log({**averaged, 'epoch': trainer.current_epoch})
                return
        for owner in (*trainer.early_stopping_callbacks, *trainer.lr_scheduler_configs):
            if self._is_averaged(owner.monitor):
                owner.strict = False  # It then sits this validation out.

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        """Name the best file."""
        self._sample()
        if self._training.run is not None:
            self._training.run.conclude()

    def state_dict(self) -> dict[str, Any]:
        """Return the averages for a checkpoint of the trainer's."""
        if self._host is None or self._host.is_saving:
            return dict(self._state)
        self._sample()
        # Lightning asks every rank, and saves what rank 0 gives.
        with_averages = is_rank_zero() or has_shards(self._host.model)
        return {**self._training.state_dict(with_averages), 'epoch': self._host.epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keep a checkpoint's averages until the training begins."""
        self._state, self._only_rank_zero_has_it = state_dict, False


def _best_checkpoints(trainer: Any) -> list[str]:
    """List the files that the trainer's `ModelCheckpoint`s have as their best."""
    savers = [each for each in trainer.checkpoint_callbacks if getattr(each, 'monitor', None)]
    paths = dict.fromkeys(saver.best_model_path for saver in savers)
    return [path for path in paths if os.path.isfile(path)]


def _listeners(trainer: Any, given: Sequence[Any]) -> list[Any]:
    """List the trainer's callbacks that are to hear of the average's pass.

    A config cannot name one object twice, so each also stands for the trainer's of its class.
    """
    found = []
    for each in given:
        alike = [other for other in trainer.callbacks if type(other) is type(each)]
        found += [each] if each in alike or not alike else alike
    return found


def _check(trainer: Any, prefix: str) -> None:
    """Refuse a strategy or a callback beside which the averages would be wrong."""
    internals.check_private_parts(trainer)
    if is_a(trainer.strategy, *_SHARDING):
        raise InputError(
            f'{type(trainer.strategy).__name__} shards the weights in a way that AutoAverage '
            'cannot follow. Use ModelParallelStrategy with fully_shard, or DDP.'
        )
    for other in trainer.callbacks:
        if is_a(other, 'WeightAveraging', 'StochasticWeightAveraging'):
            raise InputError(
                f'{type(other).__name__} replaces the raw weights, so their scores and files '
                'would not match. Remove it: AutoAverage does its job.'
            )
    for saver in trainer.checkpoint_callbacks:
        if is_averaged_key(key := getattr(saver, 'monitor', None), prefix):
            raise InputError(
                f'{type(saver).__name__}(monitor={key!r}) would save raw weights for an averaged '
                f'score. Use the raw key: AutoAverage writes {prefix}best.ckpt by itself.'
            )


def _check_loaders(trainer: Any) -> None:
    """Refuse a validation loader that cannot be iterated twice."""
    if any(isinstance(each, Iterator) for each in internals.validation_loaders(trainer)):
        raise InputError(
            'A validation loader is an iterator, so the pass for the average would use up its '
            'batches. Give a DataLoader, or anything else that starts anew each time.'
        )


def _checked_callbacks(callbacks: object) -> list[Any]:
    """Return the argument `callbacks`, and refuse any that must not hear of a pass."""
    if not isinstance(callbacks, (list, tuple)):
        raise InputError(f'callbacks must be a list, not {type(callbacks).__name__}.')
    for each in callbacks:
        if not isinstance(each, tuple(_BASES)):
            raise InputError(f'callbacks must hold Lightning callbacks, not {each!r}.')
        if is_a(each, 'Checkpoint', 'EarlyStopping', 'ProgressBar'):
            raise InputError(
                f"{type(each).__name__} would take the average's pass for the run's own. Leave it "
                "out of AutoAverage's callbacks, which are for those that compute a score."
            )
    return list(callbacks)


def _position(trainer: Any, epochs_done: int) -> Position:
    if trainer.max_steps > 0 or (trainer.max_epochs or -1) < 0:
        total = math.ceil(trainer.max_steps) if trainer.max_steps > 0 else None
        return Position(trainer.global_step, total=total)
    return Position(trainer.global_step, epochs_done, math.ceil(trainer.max_epochs), 'epoch')


def _total_steps(trainer: Any) -> int | None:
    """Count the run's steps as `global_step` does, which is once for each optimizer."""
    batches = trainer.estimated_stepping_batches
    if not 0 < batches < math.inf:
        return None
    steps = int(batches) * max(1, len(trainer.optimizers))
    return min(steps, math.ceil(trainer.max_steps)) if trainer.max_steps > 0 else steps


@contextmanager
def _stepping_at(constant: ConstantLR, trainer: Any) -> Iterator[None]:
    """Hold the learning rate around each optimizer step within the block.

    Schedulers step right after the optimizer, also after a step that AMP has skipped.
    """
    step = trainer.strategy.optimizer_step
    owners = type(trainer.lightning_module).__mro__
    # A module may set a warm-up after each step, which leaves the first step at the full rate.
    sets_its_own = len([each for each in owners if 'optimizer_step' in vars(each)]) > 1

    def held_step(*arguments: Any, **keywords: Any) -> Any:
        constant.hold(trainer.optimizers)
        try:
            return step(*arguments, **keywords)
        finally:
            if sets_its_own and trainer.global_step == 0:
                constant.restore()
            constant.release()

    with replaced(trainer.strategy, 'optimizer_step', held_step):
        yield
