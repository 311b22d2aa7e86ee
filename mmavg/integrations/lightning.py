"""Lightning as a host: `Trainer(callbacks=[AutoAverage()])`."""

from __future__ import annotations

import math
import os
import re
from contextlib import ExitStack, contextmanager
from functools import reduce
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence

import torch
from torch import nn

from mmavg.averaging.methods import Method
from mmavg.averaging.weights import Weights
from mmavg.checkpoint.format import save_torch, weights_file
from mmavg.checkpoint.headers import read_header
from mmavg.integrations import lightning_internals as internals
from mmavg.integrations.trackers import add_texts
from mmavg.training.averager import Averager
from mmavg.training.host import Host, Writer
from mmavg.training.learning_rate import ConstantLR, constant_lr, saved_state
from mmavg.training.outcome import Outcome, load_into
from mmavg.training.settings import Device, Settings
from mmavg.utils.errors import InputError, check_choice, install_hint
from mmavg.utils.files import is_remote
from mmavg.utils.patching import replaced
from mmavg.utils.ranks import failing_together
from mmavg.utils.sharding import is_a
from mmavg.workdir.folder import Position
from mmavg.workdir.metrics import (
    AUTO,
    Metrics,
    Preference,
    has_prefix,
    is_of_training,
    prefixed,
    scalars,
    unprefixed,
)
from mmavg.workdir.ranking import Best, rank_files
from mmavg.workdir.record import read_record, upgraded

__all__ = ['AutoAverage']

_PACKAGES = {'lightning': 'lightning.pytorch', 'pytorch_lightning': 'pytorch_lightning'}
# The two packages are copies with classes of their own, and each accepts only its own callbacks.
_BASES: Any = [import_module(name).Callback for top, name in _PACKAGES.items() if find_spec(top)]
if not _BASES:
    raise ImportError(install_hint('lightning', 'mmavg.lightning', 'lightning'))
_SHARDING = ('DeepSpeedStrategy', 'FSDPStrategy', 'ModelParallelStrategy', 'XLAFSDPStrategy')
_RULES = {'min': 'less', 'max': 'greater'}
_LOADER_INDEX = re.compile(r'/dataloader_idx_\d+$')


class _LightningHost(Host):
    name, option_names, ending = 'AutoAverage', ('monitor', 'mode'), '.ckpt'

    def __init__(self, trainer: Any, settings: Settings) -> None:
        super().__init__(trainer.lightning_module, refresh=settings.refresh)
        self._trainer = trainer
        self.can_validate = trainer.enable_validation
        self.preference = _configured(trainer, settings)

    def evaluate(self, weights: Weights, prefix: str) -> Mapping[str, object]:
        with failing_together():
            for module in self.model.modules():  # They still hold the raw pass.
                if is_a(module, 'Metric') and hasattr(module, 'reset'):
                    module.reset()  # type: ignore[operator]
            metrics = internals.silent_validation(self._trainer)
        return metrics

    def refresh(self, batches: int, step: int) -> None:
        with self._trainer.precision_plugin.forward_context():
            super().refresh(batches, step)

    def writer(self) -> Writer:
        checkpoint = internals.weights_checkpoint(self._trainer)
        weights = checkpoint['state_dict']
        return lambda path, meta: save_torch({**checkpoint, **weights_file(weights, meta)}, path)

    def averaged_key(self, key: str, prefix: str) -> str:
        name = _LOADER_INDEX.sub('', key)
        return prefixed(name, prefix) + key[len(name) :]

    def log_best(self, numbers: Metrics, texts: Mapping[str, str]) -> None:
        _log(self._trainer, numbers)
        for logger in self._trainer.loggers:
            experiment, run_id = (getattr(logger, name, None) for name in ('experiment', 'run_id'))
            add_texts(experiment, texts, internals.logger_step(self._trainer), run_id)

    def how_to_go_on(self, at: Position) -> tuple[str, str]:
        how = 'call fit with ckpt_path set to the newest checkpoint'
        length = 'max_epochs' if at.total_unit == 'epoch' else 'max_steps'
        return how, f'set {length}={math.ceil(1.5 * (at.total or 0))}, and {how}'


class AutoAverage(*_BASES):  # type: ignore[misc]
    """A callback that averages the weights, scores the average, and names the best file.

    For example::

        averaging = AutoAverage('val_loss', method=mmavg.Uniform(), begin=0.75)
        Trainer(callbacks=[averaging]).fit(module, data)
        Module.load_from_checkpoint(averaging.best.path)

    Args:
        monitor, mode: The key that ranks files, and `'min'` or `'max'`. They default to those of a
            `ModelCheckpoint` or of `EarlyStopping`, and else are inferred.
        work_dir: For the record and the files. The default is the folder of the checkpoints.
        hold_lr: True keeps the learning rate at half its peak, and a number at that share of it.

    The other arguments are those of `mmavg.Averager`.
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
        metric: str | None = None,
        rule: str | None = None,
        budget: int = 8,
        device: Device = None,
        prefix: str = 'swa_',
        copy: Sequence[str] = (),
        eval_interval: int = 1,
        refresh: Callable[[Any], object] | None = None,
    ) -> None:
        check_choice('mode', mode, ('min', 'max', None))
        if (monitor and metric) or (mode and rule):
            raise InputError('monitor and mode mean the same as metric and rule. Give one pair.')
        rule = _RULES.get(mode or '', rule)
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
        self._hold_lr, self._constant = hold_lr, constant_lr(hold_lr)
        self._work_dir = work_dir
        self._averager: Averager | None = None  # Only during `fit`, since callbacks are pickled.
        self._state: Mapping[str, Any] = {}
        self._module: nn.Module | None = None
        self._outcome: Outcome | None = None
        self._before_validation: dict[str, object] = {}
        self._has_own_folder = False

    @property
    def best(self) -> Best | None:
        """The best file of the run, once `fit` has ended."""
        outcome = self._result()
        return outcome.best if outcome else None

    def _result(self) -> Outcome | None:
        if self._module is None and self._work_dir:  # A spawned process has done the training.
            return Outcome.of(rank_files(upgraded(read_record(Path(self._work_dir))).on_disk()))
        return self._outcome

    def load_best(self, module: nn.Module | None = None) -> None:
        """Put that file's weights into the trained module, or into the given one."""
        load_into(self._module if module is None else module, self._result(), Host.load)

    def _is_averaged(self, key: object) -> bool:
        return _has_prefix(key, self._settings.prefix)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != 'fit':
            return
        internals.check_private_parts(trainer)
        if is_a(trainer.strategy, *_SHARDING):
            raise InputError(
                f'{type(trainer.strategy).__name__} shards the weights, which AutoAverage cannot '
                'score and write. Use DDP, or `mmavg average` on consolidated checkpoints.'
            )
        for other in trainer.callbacks:
            if is_a(other, 'WeightAveraging', 'StochasticWeightAveraging'):
                raise InputError(
                    f'{type(other).__name__} replaces the raw weights, so their scores and files '
                    'would not match. Remove it: AutoAverage does its job.'
                )
        for saver in trainer.checkpoint_callbacks:
            if self._is_averaged(key := getattr(saver, 'monitor', None)):
                raise InputError(
                    f'{type(saver).__name__}(monitor={key!r}) would save raw weights for an '
                    f'averaged score. Use the raw key: AutoAverage writes '
                    f'{self._settings.prefix}best.ckpt by itself.'
                )
        self._has_own_folder = getattr(trainer.checkpoint_callback, 'dirpath', None) is not None
        # First, so that early stopping sees the average's scores.
        trainer.callbacks = [self, *(other for other in trainer.callbacks if other is not self)]

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._module, self._outcome = pl_module, None
        internals.around_fitting(trainer, self, lambda: self._fitting(trainer))

    @contextmanager
    def _fitting(self, trainer: Any) -> Iterator[None]:
        state = self._state if self._state.get('step') == trainer.global_step > 0 else {}
        self._state, self._constant = state, constant_lr(self._hold_lr, state)
        with ExitStack() as stack:
            stack.callback(self._close)
            if self._constant is not None:
                stack.enter_context(_stepping_at(self._constant, trainer))
            yield
            if self._averager is None and state:  # A kill may have cut the run's end short.
                self.on_train_start(trainer, trainer.lightning_module)
                self.on_train_end(trainer, trainer.lightning_module)
            failure = self._averager.write_error if self._averager else None
        if failure is not None and self._outcome is None:
            raise failure

    def _close(self) -> None:
        if self._averager is not None:
            self._state = self.state_dict()
            self._averager.close()
        self._averager = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.fast_dev_run:  # It writes no file, and its one step must displace none.
            return
        averager = Averager(
            _LightningHost(trainer, self._settings),
            work_dir=self._folder(trainer),
            total_steps=_total_steps(trainer) if self._settings.method else None,
            **vars(self._settings),
        )
        if self._state:
            averager.load_state_dict(self._state)
        averager.open(_position(trainer, trainer.current_epoch))
        self._averager, self._state = averager, {}
        if averager.has_an_unknown_past and trainer.enable_validation:
            savers = (s for s in trainer.checkpoint_callbacks if getattr(s, 'monitor', None))
            for path in filter(os.path.isfile, dict.fromkeys(s.best_model_path for s in savers)):
                averager.add_baseline(path, read_header(Path(path)).iteration or 0)

    def _folder(self, trainer: Any) -> Path:
        folder = self._work_dir or getattr(trainer.checkpoint_callback, 'dirpath', None)
        folder = folder or f'{trainer.log_dir}/checkpoints'
        if is_remote(folder):
            raise InputError(f'AutoAverage cannot write to {folder}. Give it a local work_dir.')
        if self._state and not (self._work_dir or self._has_own_folder):
            # A resume gets a new version_N, but the files to beat are in the old one.
            earlier = Path(trainer.ckpt_path or folder).parent
            if self._state['start'] in read_record(earlier).starts:
                return earlier
        return Path(folder).expanduser()

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._constant is not None:  # Already, so that a monitor logs the rate that is used.
            self._constant.hold(trainer.optimizers)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *batch: object) -> None:
        self.on_train_epoch_start(trainer, pl_module)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: object, batch: object, batch_idx: int
    ) -> None:
        if self._constant is not None:
            self._constant.restore()
        if self._averager is not None and trainer.global_step > self._averager.at.step:
            is_last = trainer.is_last_batch or batch_idx + 1 >= trainer.num_training_batches
            self._averager.step(_position(trainer, trainer.current_epoch + is_last))

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._averager is not None and trainer.global_step == 0:
            self._averager.warn(
                'AutoAverage has seen no optimizer step, so nothing is averaged. Step the '
                'optimizers that self.optimizers() returns, without use_pl_optimizer=False.'
            )

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._before_validation = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.sanity_checking or not (self._averager or trainer.fast_dev_run):
            return
        before, metrics = self._before_validation, trainer.callback_metrics
        raw = {key: value for key, value in metrics.items() if value is not before.get(key)}
        named: Metrics = {}
        if (averager := self._averager) is not None:
            named = scalars({k: v for k, v in averager.validate(raw).items() if k not in raw})
            for key in raw:
                metrics.pop(averager.host.averaged_key(key, self._settings.prefix), None)
        metrics.update({key: torch.tensor(value) for key, value in named.items()})
        if named:
            _log(trainer, {**named, 'epoch': trainer.current_epoch})
            return
        for owner in (*trainer.early_stopping_callbacks, *trainer.lr_scheduler_configs):
            if self._is_averaged(owner.monitor):
                owner.strict = False  # It then sits this validation out.

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._averager is not None:
            self._averager.conclude()
            self._outcome = self._averager.outcome

    def state_dict(self) -> dict[str, Any]:
        if self._averager is None:
            return dict(self._state)
        return {**self._averager.state_dict(), **saved_state(self._constant)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = state_dict


def _has_prefix(key: object, prefix: str) -> bool:
    return isinstance(key, str) and has_prefix(_LOADER_INDEX.sub('', key), prefix)


def _configured(trainer: Any, settings: Settings) -> Preference:
    """What the trainer's own parts follow: the given key's direction, or else the first key."""

    def raw(key: str) -> str:
        name, is_averaged = _LOADER_INDEX.sub('', key), _has_prefix(key, settings.prefix)
        return unprefixed(name, settings.prefix) + key[len(name) :] if is_averaged else key

    plateaus = [
        (each.monitor, each.scheduler.mode)
        for each in trainer.lr_scheduler_configs
        if hasattr(each.scheduler, 'mode') and each.reduce_on_plateau
    ]
    callbacks = (*trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks)
    monitors = [(getattr(each, 'monitor', None), getattr(each, 'mode', '')) for each in callbacks]
    wishes = [
        Preference(raw(key), _RULES.get(mode))
        for key, mode in (*monitors, *plateaus)
        if key and key not in ('step', 'global_step', 'epoch') and not is_of_training(key)
    ]
    return reduce(Preference.over, [settings.preference, *wishes], AUTO)


def _position(trainer: Any, epochs_done: int) -> Position:
    if trainer.max_steps > 0 or (trainer.max_epochs or -1) < 0:
        total = trainer.max_steps if trainer.max_steps > 0 else None
        return Position(trainer.global_step, total=total)
    return Position(trainer.global_step, epochs_done, trainer.max_epochs, 'epoch')


def _total_steps(trainer: Any) -> int | None:
    """As `global_step` counts them, which is once for each optimizer."""
    batches = trainer.estimated_stepping_batches
    if not 0 < batches < math.inf:
        return None
    steps = int(batches) * max(1, len(trainer.optimizers))
    return min(steps, trainer.max_steps) if trainer.max_steps > 0 else steps


def _log(trainer: Any, metrics: Mapping[str, float]) -> None:
    for logger in trainer.loggers if metrics else ():
        logger.log_metrics(dict(metrics), step=internals.logger_step(trainer))
        logger.save()


@contextmanager
def _stepping_at(constant: ConstantLR, trainer: Any) -> Iterator[None]:
    """Schedulers step right after the optimizer, also after a step that AMP has skipped."""
    step = trainer.strategy.optimizer_step
    owners = type(trainer.lightning_module).__mro__
    # A module may set a warm-up after each step, which leaves the first step at the full rate.
    sets_its_own = sum('optimizer_step' in vars(each) for each in owners) > 1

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
