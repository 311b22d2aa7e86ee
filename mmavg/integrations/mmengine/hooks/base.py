"""A hook for any method: its arguments, and the runner's calls passed on to the run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping, Sequence

import torch
from mmengine.hooks import EarlyStoppingHook
from mmengine.runner import Runner

from mmavg.averaging.methods import Method, Uniform
from mmavg.averaging.model import MODES, AveragedModel, resolve_device
from mmavg.averaging.tensors import check_patterns
from mmavg.checkpoint.format import TrackState
from mmavg.integrations.mmengine import runner_state
from mmavg.integrations.mmengine.driver import RecordHook
from mmavg.integrations.mmengine.hooks import arguments
from mmavg.integrations.mmengine.hooks.evaluation import build_eval_hook
from mmavg.integrations.mmengine.phase_lr import all_schedulers
from mmavg.integrations.mmengine.registry import HOOKS
from mmavg.training.cadence import Cadence, check_begin
from mmavg.training.tracks import Track
from mmavg.utils.errors import InputError, check_bool, check_choice, check_int, check_prefix
from mmavg.workdir.metrics import AUTO, Preference, has_prefix


@dataclass(frozen=True)
class Sampling:
    """How and when a hook averages in one run."""

    method: Method
    mode: str
    by_epoch: bool
    begin: int
    cadence: Cadence


@HOOKS.register_module()
class AveragingHook(RecordHook):
    """Averages a runner's weights with any method, and scores the average at each validation.

    The other hooks take these arguments too, except for `method`.

    Samples are taken at the end of `begin + interval`, `begin + 2 * interval` and so on. One by
    iteration waits for the optimizer's step, and with several optimizers for the longest
    accumulation. `averaged_model` is None before the first, and `n_averaged` counts them.

    The priority must stay above `LoggerHook`'s. The hook samples after the other hooks of its
    priority, and scores before them.

    Args:
        method: A `Method`, or its config such as `dict(type='Power', sigma_rel=0.1)`.
        by_epoch: Whether `begin` and `interval` count epochs or iterations.
        begin: How many of those to leave out, or below 1 a share of the run.
        interval: How many lie between two samples.
        mode: `'state_dict'` averages floating-point buffers, and `'parameters'` copies them.
        copy: Patterns for the names of tensors that are copied, not averaged.
        update_bn: The training batches on which to estimate BatchNorm's statistics anew.
        device: Where the average lives. None is the model's device.
        prefix: Of the average's keys and files.
        eval_hook: The arguments of `AveragedEvalHook`. None turns scoring off.
        max_keep_ckpts: The numbered averaged files to keep; -1 keeps all. None keeps as many as
            `CheckpointHook` keeps checkpoints.
        write_back: Copy the average into the trained model after each sample.
        reset_optimizer: Clear the optimizer's state at each write-back.
    """

    track_type = Track
    min_samples = 1
    budget = 0
    fits_the_run = False  # Whether the arguments leave the timing or the method to the hook.

    def __init__(
        self,
        *,
        method: Method | Mapping[str, object] | None = None,
        by_epoch: bool = True,
        begin: float = 0,
        interval: int = 1,
        mode: str = 'state_dict',
        copy: Sequence[str] = (),
        update_bn: int = 0,
        device: torch.device | str | int | None = None,
        prefix: str = 'swa_',
        eval_hook: Mapping[str, object] | None = {},
        max_keep_ckpts: int | None = None,
        write_back: bool = False,
        reset_optimizer: bool = False,
        **unknown: object,
    ) -> None:
        super().__init__()
        arguments.refuse_unknown(type(self), unknown)
        self.method = Uniform() if method is None else arguments.build_method(method)
        self.by_epoch = check_bool('by_epoch', by_epoch)
        self.begin = check_begin(begin)
        self.interval = check_int('interval', interval, 1)
        self.mode = check_choice('mode', mode, MODES)
        self.copy = check_patterns(copy)
        self.update_bn = check_int('update_bn (a number of batches)', update_bn, 0)
        self.device = arguments.check_device(device)
        self.prefix = check_prefix(prefix)
        self.eval_hook = build_eval_hook(eval_hook)
        if max_keep_ckpts is not None:
            max_keep_ckpts = check_int('max_keep_ckpts', max_keep_ckpts, -1)
        self.max_keep_ckpts = max_keep_ckpts
        self.write_back = check_bool('write_back', write_back)
        self.reset_optimizer = check_bool('reset_optimizer', reset_optimizer)
        if reset_optimizer and not write_back:
            raise InputError('reset_optimizer acts at each write-back. Set write_back=True too.')

    @property
    def averaged_model(self) -> AveragedModel | None:
        """None before the first sample."""
        return next(iter(self.track.averages), None) if self.track else None

    @property
    def n_averaged(self) -> int:
        return self.track.n_averaged if self.track else 0

    def make_track(self, runner: Runner, resumed: Mapping[str, TrackState]) -> Track:
        # An average that began with fixed settings keeps them, whichever release began it.
        saved = resumed.get(self.prefix)
        fixed = saved if saved and saved.sampled and not saved.is_fitted else None
        if not self.fits_the_run:
            sampling = self._as_given(runner)
        else:
            sampling = self._as_saved(runner, fixed) if fixed else self._fitted(runner)
        if sampling.by_epoch and not runner_state.counts_epochs(runner):
            raise InputError(
                f'{type(self).__name__} has by_epoch=True, but the training loop counts '
                'iterations. Set by_epoch=False, and give begin and interval in iterations.'
            )
        scoring = self.eval_hook
        asked = Preference(scoring.save_best or 'auto', scoring.rule) if scoring else AUTO
        return self.track_type(
            runner.model,
            **vars(sampling),
            device=resolve_device(self.device),
            copy=self.copy,
            min_samples=self.min_samples,
            update_bn=self.update_bn,
            budget=self.budget,
            is_fitted=self.fits_the_run and not fixed,
            name=type(self).__name__,
            prefix=self.prefix,
            asked=runner_state.with_direction(runner, asked),
            is_scored=scoring is not None,
            eval_interval=scoring.interval if scoring else 1,
            keeps_best=scoring is not None and scoring.save_best is not None,
            max_keep=self._files_to_keep(runner, saved),
        )

    def _files_to_keep(self, runner: Runner, saved: TrackState | None) -> int:
        """Count the numbered averages to keep; -1 stands for all."""
        if self.max_keep_ckpts is not None:
            return self.max_keep_ckpts or -1  # To CheckpointHook too, 0 is no limit.
        if saved is not None and saved.keeps_all_files:
            return -1  # A default must not delete what the resumed run has kept.
        return max(1, runner_state.checkpoints_kept(runner))

    def _as_given(self, runner: Runner) -> Sampling:
        begin = self._resolve_begin(runner)
        cadence = runner_state.cadence(runner, self.by_epoch, self._first_due(begin), self.interval)
        method = self._make_method(runner, cadence)
        return Sampling(method, self.mode, self.by_epoch, begin, cadence)

    def _fitted(self, runner: Runner) -> Sampling:
        """The hook's own choice for this run."""
        return self._as_given(runner)

    def _is_followed(self, runner: Runner) -> bool:
        """Whether a scheduler or early stopping needs its scores, from the first validation on."""
        stoppers = (hook for hook in runner.hooks if isinstance(hook, EarlyStoppingHook))
        keys = (getattr(each, 'monitor', '') for each in (*all_schedulers(runner), *stoppers))
        return any(has_prefix(key, self.prefix) for key in keys)

    def _as_saved(self, runner: Runner, saved: TrackState) -> Sampling:
        first, latest = saved.sampled
        interval = max(1, (latest - first) // max(1, saved.n_averaged - 1))
        cadence = runner_state.cadence(runner, saved.by_epoch, first, interval)
        return Sampling(self.method, self.mode, saved.by_epoch, first - 1, cadence)

    def _spread(self, runner: Runner, begin: int, samples: int) -> Sampling:
        """About so many samples, from the iteration `begin` to the end of the run."""
        last = runner_state.last_iteration(runner)
        interval = max(1, round((last - begin) / samples))
        cadence = Cadence.ending_at(last, begin, interval, runner_state.accumulation(runner))
        return Sampling(self.method, self.mode, False, begin, cadence)

    def _make_method(self, runner: Runner, cadence: Cadence) -> Method:
        return self.method

    def _resolve_begin(self, runner: Runner) -> int:
        return runner_state.resolve_begin(runner, self.begin, self.by_epoch)

    def _first_due(self, begin: int) -> int:
        return begin + self.interval

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: object = None, outputs: object = None
    ) -> None:
        if self.track and not self.track.by_epoch:
            self._sample(runner, runner.iter + 1)

    def after_train_epoch(self, runner: Runner) -> None:
        if self.track and self.track.by_epoch:
            self._sample(runner, runner.epoch + 1)

    def _sample(self, runner: Runner, step: int) -> None:
        if not (self.track and self.averager and self.averager.sample(self.track, step)):
            return
        if self.write_back and self.track.is_ready:
            self.track.averages[0].copy_to(runner.model)
            for optimizer in runner_state.optimizers(runner) if self.reset_optimizer else ():
                optimizer.state.clear()
