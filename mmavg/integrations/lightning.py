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

from mmavg.averaging.weights import Weights
from mmavg.checkpoint.format import save_torch, weights_file
from mmavg.checkpoint.headers import read_header
from mmavg.integrations import lightning_internals as internals
from mmavg.integrations.trackers import add_texts
from mmavg.training.auto import (
    AutoHost,
    AutoRun,
    AutoSettings,
    Device,
    read_saved,
)
from mmavg.training.constant_lr import HeldRate, held_fraction
from mmavg.training.course import Extent
from mmavg.training.host import Writer
from mmavg.training.outcome import Outcome, load_into
from mmavg.utils.errors import InputError, check_choice, install_hint
from mmavg.utils.files import PathLike, is_remote
from mmavg.utils.patching import replaced
from mmavg.utils.ranks import failing_together
from mmavg.utils.sharding import is_a
from mmavg.workdir.folder import Position
from mmavg.workdir.importer import load_record
from mmavg.workdir.metrics import (
    AUTO,
    Preference,
    has_prefix,
    is_of_training,
    prefixed,
    scalars,
    unprefixed,
)
from mmavg.workdir.ranking import Best, rank_files
from mmavg.workdir.record import read_record

__all__ = ['AutoAverage']

_PACKAGES = {'lightning': 'lightning.pytorch', 'pytorch_lightning': 'pytorch_lightning'}
# The two packages are copies with classes of their own, and each accepts only its own callbacks.
_BASES: Any = [import_module(name).Callback for top, name in _PACKAGES.items() if find_spec(top)]
if not _BASES:
    raise ImportError(install_hint('lightning', 'mmavg.lightning', 'lightning'))
_SHARDING = ('DeepSpeedStrategy', 'FSDPStrategy', 'ModelParallelStrategy', 'XLAFSDPStrategy')
_RULES = {'min': 'less', 'max': 'greater'}
_LOADER_INDEX = re.compile(r'/dataloader_idx_\d+$')


class _LightningHost(AutoHost):
    ending = '.ckpt'

    def __init__(self, trainer: Any, refresh: Callable[[Any], object] | None) -> None:
        super().__init__(trainer.lightning_module, refresh)
        self._trainer = trainer

    def score(self, weights: Weights, prefix: str) -> Mapping[str, object]:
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


class AutoAverage(*_BASES):  # type: ignore[misc]
    """Tracks several averages, scores them beside the raw model, and names the best file.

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
    ) -> None:
        check_choice('mode', mode, ('min', 'max', None))
        if (monitor and metric) or (mode and rule):
            raise InputError('monitor and mode mean the same as metric and rule. Give one pair.')
        rule = _RULES.get(mode or '', rule)
        self._settings = AutoSettings(
            monitor or metric, rule, budget, device, prefix, copy, eval_interval, refresh
        )
        if self._is_averaged(self._settings.metric):
            raise InputError(f'monitor={monitor or metric!r} must be given without {prefix}.')
        self._hold_lr, self._fraction = hold_lr, held_fraction(hold_lr)
        self._work_dir = work_dir
        self._held: HeldRate | None = None
        self._run: AutoRun | None = None
        self._state: Mapping[str, Any] = {}
        self._module: nn.Module | None = None
        self._outcome: Outcome | None = None
        self._before_validation: dict[str, object] = {}
        self._has_own_folder = False
        self._step = 0

    @property
    def best(self) -> Best | None:
        """The best file of the run, once `fit` has ended."""
        outcome = self._result()
        return outcome.best if outcome else None

    def _result(self) -> Outcome | None:
        if self._module is None and self._work_dir and Path(self._work_dir).is_dir():
            # A spawned process has done the training.
            return Outcome.of(rank_files(load_record(Path(self._work_dir))))
        return self._outcome

    def load_best(self, module: nn.Module | None = None) -> None:
        """Put that file's weights into the trained module, or into the given one."""
        load_into(self._module if module is None else module, self._result(), read_saved)

    def _is_averaged(self, key: object) -> bool:
        prefix = self._settings.prefix
        return isinstance(key, str) and has_prefix(_LOADER_INDEX.sub('', key), prefix)

    def _averaged(self, key: str) -> str:
        name = _LOADER_INDEX.sub('', key)
        return prefixed(name, self._settings.prefix) + key[len(name) :]

    def _raw(self, key: str) -> str:
        name = _LOADER_INDEX.sub('', key)
        if not self._is_averaged(key):
            return key
        return unprefixed(name, self._settings.prefix) + key[len(name) :]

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
                    f'averaged score. Use the unprefixed key: AutoAverage writes '
                    f'{self._settings.prefix}best.ckpt by itself.'
                )
        self._has_own_folder = getattr(trainer.checkpoint_callback, 'dirpath', None) is not None
        # First, so that early stopping sees the average's scores.
        trainer.callbacks = [self, *(other for other in trainer.callbacks if other is not self)]

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._module, self._outcome = pl_module, None
        internals.around_fitting(trainer, lambda: self._fitting(trainer))

    @contextmanager
    def _fitting(self, trainer: Any) -> Iterator[None]:
        state = self._state if self._state.get('step') == trainer.global_step > 0 else {}
        self._fraction = held_fraction(self._hold_lr, state)
        self._state, self._step = state, trainer.global_step
        with ExitStack() as stack:
            stack.callback(self._close)
            if self._fraction is not None:
                self._held = HeldRate(self._fraction, state.get('peaks', ()))
                stack.enter_context(_stepping_at(self._held, trainer))
            yield
            if self._run is None and state:  # A kill may have cut the closing passes short.
                self.on_train_start(trainer, trainer.lightning_module)
                self.on_train_end(trainer, trainer.lightning_module)
            failure = self._run.run.last_write_error if self._run else None
        if failure is not None and self._outcome is None:
            raise failure

    def _close(self) -> None:
        if self._run is not None:
            self._state = self.state_dict()
            self._run.close()
        self._run = self._held = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.fast_dev_run:  # It writes no file, and its one step must displace none.
            return
        settings = self._settings
        extent = _extent(trainer, trainer.current_epoch)
        how = 'call fit with ckpt_path set to the newest checkpoint'
        length = 'max_epochs' if extent.unit == 'epoch' else 'max_steps'
        self._run = AutoRun(
            'AutoAverage',
            _LightningHost(trainer, settings.refresh),
            settings,
            self._folder(trainer),
            trainer.global_step,
            extent,
            self._state or None,
            ('monitor', 'mode'),
            resume=how,
            longer=f'set {length}={math.ceil(1.5 * (extent.total or 0))}, and {how}',
            configured=self._configured(trainer),
        )
        self._state = {}
        if self._run.has_an_unknown_past and trainer.enable_validation:
            savers = (
                each for each in trainer.checkpoint_callbacks if getattr(each, 'monitor', None)
            )
            for path in filter(os.path.isfile, dict.fromkeys(s.best_model_path for s in savers)):
                self._run.run.add_baseline(path, read_header(Path(path)).iteration or 0)

    def _configured(self, trainer: Any) -> Preference:
        """What the trainer's own parts follow: the given key's direction, or else the first key."""
        plateaus = [
            (each.monitor, each.scheduler.mode)
            for each in trainer.lr_scheduler_configs
            if hasattr(each.scheduler, 'mode') and each.reduce_on_plateau
        ]
        callbacks = (*trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks)
        monitors = [
            (getattr(each, 'monitor', None), getattr(each, 'mode', '')) for each in callbacks
        ]
        wishes = [
            Preference(self._raw(key), _RULES.get(mode))
            for key, mode in (*monitors, *plateaus)
            if key and key not in ('step', 'global_step', 'epoch') and not is_of_training(key)
        ]
        return reduce(Preference.over, [self._settings.preference, *wishes], AUTO)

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
        if self._held is not None:
            self._held.hold(trainer.optimizers)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *batch: object) -> None:
        self.on_train_epoch_start(trainer, pl_module)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: object, batch: object, batch_idx: int
    ) -> None:
        if self._held is not None:
            self._held.release()
        if self._run is not None and trainer.global_step > self._step:
            is_last = trainer.is_last_batch or batch_idx + 1 >= trainer.num_training_batches
            self._step = trainer.global_step
            self._run.sample(self._step, _extent(trainer, trainer.current_epoch + is_last))

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._run is not None and trainer.global_step == 0:
            self._run.run.warn(
                'AutoAverage has seen no optimizer step, so nothing is averaged. Step the '
                'optimizers that self.optimizers() returns, without use_pl_optimizer=False.'
            )

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._before_validation = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.sanity_checking or not (self._run or trainer.fast_dev_run):
            return
        before, metrics = self._before_validation, trainer.callback_metrics
        raw = {key: value for key, value in metrics.items() if value is not before.get(key)}
        scores = scalars(self._run.validate(_position(trainer), raw)) if self._run else {}
        named = {self._averaged(key): value for key, value in scores.items()}
        for key in map(self._averaged, raw):
            metrics.pop(key, None)
        metrics.update({key: torch.tensor(value) for key, value in named.items()})
        if named:
            _log(trainer, {**named, 'epoch': trainer.current_epoch})
            return
        for owner in (*trainer.early_stopping_callbacks, *trainer.lr_scheduler_configs):
            if self._is_averaged(owner.monitor):
                owner.strict = False  # It then sits this validation out.

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._run is None:
            return
        result = self._run.finish(_position(trainer), trainer.enable_validation)
        self._outcome = Outcome.of(result)
        with self._run.publishing(result) as (numbers, texts):
            _log(trainer, numbers)
            for logger in trainer.loggers:
                experiment, run_id = (
                    getattr(logger, 'experiment', None),
                    getattr(logger, 'run_id', None),
                )
                add_texts(experiment, texts, internals.logger_step(trainer), run_id)

    def state_dict(self) -> dict[str, Any]:
        if self._run is None:
            return dict(self._state)
        peaks = list(self._held.peaks) if self._held else []
        return {**self._run.state_dict(self._step), 'held': self._fraction, 'peaks': peaks}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = state_dict


def _position(trainer: Any) -> Position:
    return Position(trainer.global_step, None, trainer.global_step)


def _extent(trainer: Any, epochs_done: int) -> Extent:
    if trainer.max_steps > 0 or (trainer.max_epochs or -1) < 0:
        return Extent(trainer.global_step, trainer.max_steps if trainer.max_steps > 0 else None)
    return Extent(epochs_done, trainer.max_epochs, 'epoch')


def _log(trainer: Any, metrics: Mapping[str, float]) -> None:
    for logger in trainer.loggers if metrics else ():
        logger.log_metrics(dict(metrics), step=internals.logger_step(trainer))
        logger.save()


@contextmanager
def _stepping_at(rate: HeldRate, trainer: Any) -> Iterator[None]:
    """Schedulers step right after the optimizer, also after a step that AMP has skipped."""
    step = trainer.strategy.optimizer_step

    def held_step(*arguments: Any, **keywords: Any) -> Any:
        rate.hold(trainer.optimizers)
        try:
            return step(*arguments, **keywords)
        finally:
            rate.release()

    with replaced(trainer.strategy, 'optimizer_step', held_step):
        yield
