"""`--average` for any trainer but MMEngine's, and `Averager`, which brings it to a plain loop."""

from __future__ import annotations

import logging
import sys
import weakref
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import nn

from mmavg.averaging.batchnorm import refresh_batchnorm
from mmavg.averaging.isolation import private_random_streams
from mmavg.averaging.methods import Power
from mmavg.averaging.model import resolve_device
from mmavg.averaging.tensors import check_patterns
from mmavg.averaging.weights import Saved, Weights
from mmavg.checkpoint.format import KEY, save_torch, track_states, weights_file
from mmavg.checkpoint.headers import Header
from mmavg.checkpoint.layouts import stored_weights
from mmavg.checkpoint.reading import read_checkpoint
from mmavg.compat.modules import unwrap
from mmavg.compat.sharding import first_sharded
from mmavg.errors import InputError, check_choice, check_int, check_prefix
from mmavg.files import PathLike
from mmavg.ranks import failing_together, on_rank_zero, rank
from mmavg.record.advice import closing_text
from mmavg.record.metrics import Preference, choose_criterion, prefixed, scalars
from mmavg.record.verdict import Best, Verdict
from mmavg.record.yardstick import Measure
from mmavg.run.cadence import ThinningCadence
from mmavg.run.course import Extent
from mmavg.run.folder import Position, new_start
from mmavg.run.host import Host, Writer
from mmavg.run.run import LIVE, Plan, Run
from mmavg.run.tracks import DEFAULT_WIDTH, OTHER_WIDTHS, WidthsTrack
from mmavg.text import training_logger
from mmavg.version import FORMAT, check_format

Device = Any  # A torch.device, its name or its index; None for the model's own.


@dataclass(frozen=True)
class AutoSettings:
    """The arguments that `Averager` and the other trainers' hosts share."""

    metric: str | None = None
    rule: str | None = None
    budget: int = 8
    device: Device = None
    prefix: str = 'swa_'
    copy: Sequence[str] = ()
    eval_interval: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.metric, (str, type(None))):
            raise InputError(f'metric must be the name of one score, not {self.metric!r}.')
        check_choice('rule', self.rule, ('greater', 'less', None))
        check_int('budget', self.budget, 0)
        check_int('eval_interval', self.eval_interval, 1)
        resolve_device(self.device)
        check_patterns(self.copy)
        if check_prefix(self.prefix) == 'raw_':
            raise InputError("The prefix raw_ is that of the raw weights. Use another, as 'swa_'.")

    @property
    def preference(self) -> Preference:
        return Preference(self.metric or 'auto', self.rule)


class AutoRun:
    """A run with the three widths, whose steps are optimizer steps."""

    def __init__(
        self,
        name: str,
        host: Host,
        settings: AutoSettings,
        work_dir: Path,
        step: int,
        extent: Extent,
        state: Mapping[str, Any] | None = None,
        option_names: tuple[str, str] = ('metric', 'rule'),
        resume: str = '',
        longer: str = '',
    ) -> None:
        refuse_sharded(host.model)
        self._logger = host.logger
        # No end is set, so that a longer resume samples as an unbroken run does.
        cadence = ThinningCadence(1, 1, sys.maxsize, sigma_rel=min(OTHER_WIDTHS))
        track = WidthsTrack(
            host.model,
            Power(DEFAULT_WIDTH),
            cadence,
            by_epoch=False,
            device=resolve_device(settings.device),
            copy=check_patterns(settings.copy),
            budget=settings.budget,
        )
        self._plan = plan = Plan(
            name,
            settings.prefix,
            track,
            settings.preference,
            max_keep=1,
            interval=settings.eval_interval,
        )
        warnings, resumed = list(track.warnings()), None
        if state is not None:
            resumed = Header(iteration=step, start=state['start'], run_ids=(state['run'],))
            for saved in track_states(dict(state)).values():
                warnings += track.resume(saved, step) if saved.average else []
        if step and not track.averages:
            warnings.append('the checkpoint has no average, so a new one starts.')
        host.logger.info(
            plan.about(f'{track.describe(True, plan.interval)} Its files go to {work_dir}.')
        )
        for warning in warnings:
            host.logger.warning(plan.about(warning))
        start = replace(
            new_start('iteration', settings.preference, Measure()),
            step=step,
            resume=resume,
            longer=longer,
        )
        self.run = Run(host, [plan], work_dir, start, extent, resumed, option_names=option_names)
        self.close = weakref.finalize(self, self.run.close)

    def sample(self, step: int, extent: Extent) -> None:
        self.run.advance(step, extent)
        self.run.sample(self._plan, step)

    def validate(self, at: Position, metrics: Mapping[str, object]) -> dict[str, object]:
        """After the trainer's own validation. Returns the average's metrics under prefixed keys."""
        prefix = self._plan.prefix
        scores = self.run.validate(at, metrics)[prefix]
        return {prefixed(key, prefix): value for key, value in scores.items()}

    def finish(
        self, at: Position, validates: bool, weights: Weights | None = LIVE
    ) -> Verdict | None:
        result = self.run.finish(at, validates, weights)
        if result is not None:
            self._logger.info(closing_text(result))
        return result

    def state_dict(self, step: int) -> dict[str, Any]:
        states = {prefix: state.stored() for prefix, state in self.run.states().items()}
        start = self.run.start
        return {'format': FORMAT, 'start': start.id, 'run': start.run, 'step': step, KEY: states}


def refuse_sharded(model: nn.Module) -> None:
    if found := first_sharded(model):
        raise InputError(
            f'{found}, and this trainer has no whole weights to score and write. Use DDP, or run '
            '`mmavg average` on consolidated checkpoints afterwards.'
        )


def checked_state(state: object) -> Mapping[str, Any]:
    if not isinstance(state, Mapping) or not {'format', 'start', 'run', 'step', KEY} <= set(state):
        raise InputError(
            'That is no saved state of an averaging. Give what `state_dict()` returned.'
        )
    check_format(state['format'], 'The saved average')
    return state


def refresh_with(model: nn.Module, forward: Callable[[], object], step: int) -> None:
    """`forward` runs training batches through the model, drawn by random streams of its own."""
    with private_random_streams(model, (step + 7919 * rank()) % 2**31):
        refresh_batchnorm(model, [None], lambda _: forward())


def _evaluated(model: nn.Module, evaluate: Callable[[Any], Any]) -> Mapping[str, object]:
    with failing_together():
        model.eval()
        metrics = evaluate(model)
    return metrics


class _LoopHost(Host):
    ending = '.pth'

    def __init__(
        self,
        model: nn.Module,
        evaluate: Callable[[Any], Any],
        refresh: Callable[[Any], object] | None,
    ) -> None:
        self.model = model
        self.logger: logging.Logger = training_logger()
        self.refresh_batches = int(refresh is not None)  # It is one call, however long.
        self._evaluate = evaluate
        self._refresh = refresh

    def score(self, weights: Weights, prefix: str) -> Mapping[str, object]:
        metrics = _evaluated(self.model, self._evaluate)
        return on_rank_zero(lambda: _checked_scores(metrics))

    def refresh(self, batches: int, step: int) -> None:
        refresh_with(self.model, lambda: self._refresh and self._refresh(self.model), step)

    def writer(self) -> Writer:
        state_dict = unwrap(self.model).state_dict()
        return lambda path, meta: save_torch(weights_file(state_dict, meta), path)

    def read(self, path: Path) -> Weights:
        return Saved(stored_weights(read_checkpoint(path, lazy=True), path), path)


def _checked_scores(metrics: object) -> dict[str, Any]:
    if not isinstance(metrics, Mapping):
        raise InputError(
            f"evaluate returned {type(metrics).__name__}, not a dict such as {{'accuracy': 0.91}}."
        )
    if not (numbers := scalars(metrics)):
        found = ', '.join(f'{key} is a {type(value).__name__}' for key, value in metrics.items())
        raise InputError(
            f'evaluate returned no number ({found or "the dict is empty"}). Return at least one, '
            "as in {'accuracy': 0.91}."
        )
    return {**{str(key): value for key, value in metrics.items()}, **numbers}


class Averager:
    """Tracks several averages in a loop of your own, scores them, and names the best file.

    Under DDP, give it the wrapped model and call it on every rank.

    Args:
        evaluate: Takes the model, in eval mode, and returns scores such as `{'accuracy': 0.91}`.
        work_dir: For the record and the files.
        metric, rule: The key that ranks files, and `'greater'` or `'less'`. Both are inferred.
        budget: The most validation passes to spend at the end.
        device: Where the averages live. None is the model's device.
        prefix: Of the average's keys and files.
        copy: Patterns for the names of tensors that are copied, not averaged.
        eval_interval: The average is scored at every such validation, and at the end.
        refresh: Takes the model and runs some training batches forward, for BatchNorm.
    """

    def __init__(
        self,
        model: nn.Module,
        evaluate: Callable[[Any], Mapping[str, Any]],
        work_dir: PathLike,
        *,
        metric: str | None = None,
        rule: str | None = None,
        budget: int = 8,
        device: torch.device | str | int | None = None,
        prefix: str = 'swa_',
        copy: Sequence[str] = (),
        eval_interval: int = 1,
        refresh: Callable[[Any], object] | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f'model must be a torch.nn.Module, not {type(model).__name__}.')
        for name, function in (('evaluate', evaluate), ('refresh', refresh or print)):
            if not callable(function):
                raise InputError(f'{name} must be a function of the model, not {function!r}.')
        refuse_sharded(model)
        self.best: Best | None = None
        self._settings = AutoSettings(metric, rule, budget, device, prefix, copy, eval_interval)
        self._host = _LoopHost(model, evaluate, refresh)
        self._work_dir = Path(work_dir).expanduser()
        self._step = self._resumed_step = 0
        self._state: Mapping[str, Any] | None = None
        self._run: AutoRun | None = None
        self._is_checked = False

    def _running(self) -> AutoRun:
        """Opened late, so that the model may be loaded, moved and frozen in any order before."""
        if self._run is None or not self._run.close.alive:
            state = self._run.state_dict(self._step) if self._run else self._state
            self._run = AutoRun(
                'Averager',
                self._host,
                self._settings,
                self._work_dir,
                self._step,
                Extent(self._step),
                state,
                resume='resume the loop from your checkpoint, with averager.load_state_dict(...)',
                longer='resume the loop for more steps, with averager.load_state_dict(...)',
            )
            self._state = None
        return self._run

    @property
    def _position(self) -> Position:
        return Position(self._step, None, self._step)

    def step(self) -> None:
        """Call it after each optimizer step."""
        run = self._running()
        self._step += 1
        run.sample(self._step, Extent(self._step))

    def validate(self) -> dict[str, Any]:
        """Score the raw weights and the average, and write those that are the best so far."""
        run, model = self._running(), self._host.model
        modes = {module: module.training for module in model.modules()}
        try:
            metrics = self._host.score(LIVE, '')
        finally:
            if modes[model]:
                model.train()
            for module, mode in modes.items():
                module.training = mode
        if not self._is_checked:
            choose_criterion(
                [scalars(metrics)], self._settings.preference, names=('metric', 'rule')
            )
            self._is_checked = True
        return {**metrics, **run.validate(self._position, metrics)}

    def finish(self) -> Best:
        """Pick among the widths, and return the best file of the run."""
        run = self._running()
        if not self._is_checked and self._step > self._resumed_step:
            self.validate()
        result = run.finish(self._position, validates=True)
        self.best = result.best if result else None
        run.close()
        if self.best is None:
            raise run.run.last_write_error or InputError(
                f'{self._work_dir} has no file to name. The log above has the cause.'
            )
        return self.best

    def load_best(self) -> None:
        """Put the weights of the file that `finish` named into the model."""
        if self.best is None:
            raise InputError('No file is named yet. Call finish() first.')
        self._host.read(Path(self.best.path)).copy_to(self._host.model)

    def state_dict(self) -> dict[str, Any]:
        """For your own checkpoint. Under DDP, rank 0 may call it alone once a step was taken."""
        if self._run is None and self._state is not None:
            return dict(self._state)
        if self._run is None:
            return {'format': FORMAT, 'start': '', 'run': '', 'step': 0, KEY: {}}
        return self._run.state_dict(self._step)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        state = checked_state(state_dict)
        if self._run is not None:
            self._run.close()
        self._run, self._state = None, state if state['start'] else None
        self._step = self._resumed_step = state['step']
