"""`Averager`, which brings `--average` to a plain loop."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import nn

from mmavg.averaging.weights import Weights
from mmavg.checkpoint.format import KEY, save_torch, weights_file
from mmavg.training.auto import AutoHost, AutoRun, AutoSettings, checked_state, refuse_sharded
from mmavg.training.course import Extent
from mmavg.training.host import Writer
from mmavg.training.outcome import Outcome, load_into
from mmavg.training.run import LIVE
from mmavg.utils.errors import InputError
from mmavg.utils.files import PathLike
from mmavg.utils.modules import unwrap
from mmavg.utils.ranks import failing_together, on_rank_zero
from mmavg.utils.version import FORMAT
from mmavg.workdir.folder import Position
from mmavg.workdir.metrics import prefixed, scalars
from mmavg.workdir.ranking import Best


class _LoopHost(AutoHost):
    ending = '.pth'

    def __init__(
        self,
        model: nn.Module,
        evaluate: Callable[[Any], Any],
        refresh: Callable[[Any], object] | None,
    ) -> None:
        super().__init__(model, refresh)
        self._evaluate = evaluate

    def score(self, weights: Weights, prefix: str) -> Mapping[str, object]:
        with failing_together():
            self.model.eval()
            metrics = self._evaluate(self.model)
        return on_rank_zero(lambda: _checked_scores(metrics))

    def writer(self) -> Writer:
        state_dict = unwrap(self.model).state_dict()
        return lambda path, meta: save_torch(weights_file(state_dict, meta), path)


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
        if not callable(evaluate):
            raise InputError(f'evaluate must be a function of the model, not {evaluate!r}.')
        refuse_sharded(model)
        self._outcome: Outcome | None = None
        self._settings = AutoSettings(
            metric, rule, budget, device, prefix, copy, eval_interval, refresh
        )
        self._host = _LoopHost(model, evaluate, refresh)
        self._work_dir = Path(work_dir).expanduser()
        self._step = self._resumed_step = 0
        self._state: Mapping[str, Any] | None = None
        self._run: AutoRun | None = None
        self._has_validated = False

    @property
    def best(self) -> Best | None:
        """The best file of the run, once `finish` has named it."""
        return self._outcome.best if self._outcome else None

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
        run, prefix = self._running(), self._settings.prefix
        try:
            metrics = self._score_raw_weights()
            scores = run.validate(self._position, metrics)
        except BaseException:
            run.close()  # A mended program may start anew in the folder. This one reopens it.
            raise
        self._has_validated = True
        return {**metrics, **{prefixed(key, prefix): value for key, value in scores.items()}}

    def _score_raw_weights(self) -> Mapping[str, object]:
        model = self._host.model
        modes = {module: module.training for module in model.modules()}
        try:
            return self._host.score(LIVE, '')
        finally:
            if modes[model]:
                model.train()
            for module, mode in modes.items():
                module.training = mode

    def finish(self) -> Best:
        """Pick among the widths, and return the best file of the run."""
        if not self._has_validated and self._step > self._resumed_step:
            self.validate()
        run = self._running()
        try:
            self._outcome = Outcome.of(run.finish(self._position, validates=True))
        finally:
            run.close()
        if self.best is None:
            raise run.run.last_write_error or InputError(
                f'{self._work_dir} has no file to name. The log above has the cause.'
            )
        return self.best

    def load_best(self) -> None:
        """Put the weights of the file that `finish` named into the model."""
        load_into(self._host.model, self._outcome, self._host.read)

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
