"""How a Lightning trainer evaluates, refreshes, saves, loads and logs for an `Averager`."""

from __future__ import annotations

import inspect
import re
from contextlib import ExitStack
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import nn

from mmavg.averaging.weights import FileWeights, Weights
from mmavg.checkpoint.format import save_torch, weights_file
from mmavg.checkpoint.reading import read_checkpoint
from mmavg.integrations.lightning import internals
from mmavg.integrations.trackers import add_texts
from mmavg.training.host import REFRESH_BATCHES, Host, Traits, Writer
from mmavg.training.settings import Settings
from mmavg.utils.patching import nothing, replaced
from mmavg.utils.ranks import failing_together
from mmavg.utils.sharding import whole_state_dict
from mmavg.workdir.metrics import (
    AUTO,
    Metrics,
    Preference,
    has_prefix,
    is_of_training,
    prefixed,
    unprefixed,
)

RULES = {'min': 'less', 'max': 'greater'}
_LOADER_INDEX = re.compile(r'/dataloader_idx_\d+$')
# With which a training step logs and optimizes.
_ACTIONS = ('log', 'log_dict', 'manual_backward', 'clip_gradients')
_TOGGLES = ('toggle_optimizer', 'untoggle_optimizer')


@dataclass(frozen=True)
class CheckpointWeights:
    """The weights in a checkpoint, in whatever form the module and the callbacks saved them."""

    path: Path

    def copy_to(self, model: nn.Module) -> None:
        """Load the checkpoint into the module, through its own hook if keys differ."""
        checkpoint = read_checkpoint(self.path, lazy=True, skip_objects=True)
        weights, own = checkpoint['state_dict'], model.state_dict()
        for key in [key for key in weights if f'{key}_orig' in own and f'{key}_mask' in own]:
            weights[f'{key}_orig'] = weights.pop(key)  # Pruning was not begun, or made permanent.
            weights[f'{key}_mask'] = torch.ones_like(own[f'{key}_mask'])
        if weights.keys() != own.keys():
            getattr(model, 'on_load_checkpoint', nothing)(checkpoint)
        FileWeights(checkpoint['state_dict'], self.path).copy_to(model)


class LightningHost(Host):
    """Evaluates, saves and logs through a trainer. `listeners` hear of the extra pass."""

    ending = '.ckpt'

    def __init__(self, trainer: Any, settings: Settings, listeners: Sequence[object]) -> None:
        super().__init__(trainer.lightning_module, refresh=settings.refresh)
        self._trainer = trainer
        self._listeners = listeners
        self.epoch = trainer.current_epoch  # Of the latest step. At its end the trainer is past it.
        self.is_saving = False
        self.traits = Traits(
            name='AutoAverage',
            option_names=('monitor', 'mode'),
            key_remedy='If a callback logs it, give that in AutoAverage(callbacks=[...]).',
            preference=_configured(trainer, settings),
        )

    def can_validate(self) -> bool:
        """Tell whether the trainer has a validation loop."""
        return self._trainer.enable_validation

    def evaluate(self, weights: Weights, prefix: str) -> Mapping[str, object]:
        """Run a validation that only the listeners hear of, and return what it logged."""
        with failing_together(), internals.in_epoch(self._trainer, self.epoch):
            metrics = internals.silent_validation(self._trainer, self._listeners)
        return metrics

    def generators(self) -> Sequence[object]:
        """List the data loaders, which may have generators of their own."""
        trainer = self._trainer
        return [*internals.validation_loaders(trainer), *internals.training_loaders(trainer)]

    def optimizers(self) -> Sequence[object]:
        """List the trainer's optimizers."""
        return self._trainer.optimizers

    @property
    def refresh_batches(self) -> int:
        """1 if a refresh is possible, since that is one call, and else 0."""
        takes_batches = 'dataloader_iter' not in self._step_parameters
        return 1 if self._refresh is not None or takes_batches else 0

    @property
    def _step_parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self._trainer.lightning_module.training_step).parameters

    def run_training_batches(self) -> None:
        """Run `training_step` with nothing to step, since only it can feed the module."""
        trainer = self._trainer
        module, count = trainer.lightning_module, min(REFRESH_BATCHES, trainer.num_training_batches)
        with trainer.precision_plugin.forward_context(), ExitStack() as stack:
            if self._refresh is not None:
                return super().run_training_batches()
            for name in (*_ACTIONS, *_TOGGLES):
                stack.enter_context(replaced(module, name, nothing))
            stack.enter_context(replaced(module, 'optimizers', _idle(trainer.optimizers)))
            stack.enter_context(internals.in_epoch(trainer, self.epoch))
            batches = stack.enter_context(internals.training_batches(trainer, count))
            first, *others = self._step_parameters.values()
            takes_an_index = bool(others) or first.kind == first.VAR_POSITIONAL
            for index, batch in enumerate(batches):
                if takes_an_index:
                    module.training_step(batch, index)
                else:
                    module.training_step(batch)

    def writer(self) -> Writer:
        """Return a function that saves the present weights as a checkpoint of Lightning's."""
        with replaced(self, 'is_saving', True), internals.in_epoch(self._trainer, self.epoch):
            checkpoint = internals.weights_checkpoint(self._trainer)
        # A hook may rename tensors or leave them out, but not put others in their place.
        scored, weights = whole_state_dict(self.model), checkpoint['state_dict']
        weights.update({key: scored[key] for key in weights if key in scored})
        return lambda path, meta: save_torch({**checkpoint, **weights_file(weights, meta)}, path)

    def load(self, path: Path) -> Weights:
        """Open such a checkpoint."""
        return CheckpointWeights(path)

    def averaged_key(self, key: str, prefix: str) -> str:
        """Put the prefix on the metric's name, which a loader's index may follow."""
        name = _LOADER_INDEX.sub('', key)
        return prefixed(name, prefix) + key[len(name) :]

    def log(self, metrics: Mapping[str, float]) -> None:
        """Send scores to the trainer's loggers."""
        if not metrics:
            return
        for logger in self._trainer.loggers:
            logger.log_metrics(dict(metrics), step=internals.logger_step(self._trainer))
            logger.save()

    def log_best(self, numbers: Metrics, texts: Mapping[str, str]) -> None:
        """Tell the trainer's loggers of the best file."""
        self.log(numbers)
        for logger in self._trainer.loggers:
            experiment, run_id = (getattr(logger, name, None) for name in ('experiment', 'run_id'))
            add_texts(experiment, texts, internals.logger_step(self._trainer), run_id)


def _idle(optimizers: Sequence[Any]) -> Callable[..., object]:
    """Stand in for `LightningModule.optimizers`, with steps that only run their closures."""
    idle = [
        SimpleNamespace(
            step=lambda closure=nothing, **_: closure(),
            zero_grad=nothing,
            param_groups=each.param_groups,
        )
        for each in optimizers
    ]
    return lambda *_, **__: idle[0] if len(idle) == 1 else idle


def is_averaged_key(key: object, prefix: str) -> bool:
    """Tell whether a monitored key is that of the average with this prefix."""
    return isinstance(key, str) and has_prefix(_LOADER_INDEX.sub('', key), prefix)


def _configured(trainer: Any, settings: Settings) -> Preference:
    """Find the key and the direction that the trainer's own callbacks follow."""

    def raw(key: str) -> str:
        name, is_averaged = _LOADER_INDEX.sub('', key), is_averaged_key(key, settings.prefix)
        return unprefixed(name, settings.prefix) + key[len(name) :] if is_averaged else key

    plateaus = [
        (each.monitor, each.scheduler.mode)
        for each in trainer.lr_scheduler_configs
        if hasattr(each.scheduler, 'mode') and each.reduce_on_plateau
    ]
    callbacks = (*trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks)
    monitors = [(getattr(each, 'monitor', None), getattr(each, 'mode', '')) for each in callbacks]
    wishes = [
        Preference(raw(key), RULES.get(mode))
        for key, mode in (*monitors, *plateaus)
        if key and key not in ('step', 'global_step', 'epoch') and not is_of_training(key)
    ]
    return reduce(Preference.over, [settings.preference, *wishes], AUTO)
