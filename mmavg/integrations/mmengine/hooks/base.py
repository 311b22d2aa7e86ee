"""A hook for any method: its arguments, and the runner's calls passed on to the run."""

from __future__ import annotations

from dataclasses import replace
from typing import Mapping, Sequence

import torch
from mmengine.runner import Runner

from mmavg.averaging.methods import Method, Uniform
from mmavg.averaging.model import MODES, AveragedModel, resolve_device
from mmavg.averaging.tensors import check_patterns
from mmavg.checkpoint.format import TrackState
from mmavg.integrations.mmengine import runner_state
from mmavg.integrations.mmengine.driver import RecordHook
from mmavg.integrations.mmengine.hooks import arguments
from mmavg.integrations.mmengine.hooks.evaluation import build_eval_hook
from mmavg.integrations.mmengine.hooks.planning import RunShape
from mmavg.integrations.mmengine.registry import HOOKS
from mmavg.training.cadence import check_begin
from mmavg.training.tracks import Sampling, Track, TrackConfig
from mmavg.utils.errors import InputError, check_bool, check_choice, check_int, check_prefix
from mmavg.workdir.metrics import Preference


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
        device: Where the average lives. None is the model's GPU if it needs at most a tenth of
            that GPU's memory, and else the CPU.
        prefix: What the names of the average's scores and files begin with.
        eval_hook: The arguments of `AveragedEvalHook`. None turns scoring off.
        max_keep_ckpts: The numbered averaged files to keep; -1 keeps all. None keeps as many as
            `CheckpointHook` keeps checkpoints.
        write_back: Copy the average into the trained model after each sample.
        reset_optimizer: Clear the optimizer's state at each write-back.

    Examples:
        Average the ends of the latest two epochs:

        ```python
        method = dict(type='Window', k=2)
        default_hooks = dict(swa=dict(type='mmavg.AveragingHook', method=method))
        ```
    """

    track_type = Track
    min_samples = 1
    budget = 0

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
        """The average, which is None before the first sample."""
        return next(iter(self.track.averages), None) if self.track else None

    @property
    def n_averaged(self) -> int:
        """The number of samples so far."""
        return self.track.n_averaged if self.track else 0

    def plan(self, run: RunShape, fixed: TrackState | None) -> Sampling:
        """Plan how and when to sample in a run. It depends on nothing but the hook's arguments.

        `fixed` is a resumed average that began with fixed settings. A hook that would fit itself
        to the run keeps those instead.
        """
        begin = run.left_out(self.begin, self.by_epoch)
        cadence = run.cadence(self.by_epoch, begin + self.interval, self.interval)
        return Sampling(self.method, cadence, self.mode, self.by_epoch, begin)

    def make_track(self, runner: Runner, resumed: Mapping[str, TrackState]) -> Track:
        """Make the hook's track for this run. `resumed` has the checkpoint's states by prefix."""
        saved = resumed.get(self.prefix)
        has_fixed_settings = saved is not None and saved.sampled and not saved.is_fitted
        sampling = self.plan(RunShape.of(runner), saved if has_fixed_settings else None)
        if sampling.by_epoch and not runner_state.counts_epochs(runner):
            raise InputError(
                f'{type(self).__name__} has by_epoch=True, but the training loop counts '
                'iterations. Set by_epoch=False, and give begin and interval in iterations.'
            )
        config = TrackConfig(
            sampling,
            name=type(self).__name__,
            prefix=self.prefix,
            device=resolve_device(self.device),
            copy=self.copy,
            min_samples=self.min_samples,
            update_bn=self.update_bn,
            budget=self.budget,
            is_scored=False,
            keeps_best=False,
            max_keep=self._files_to_keep(runner, saved),
        )
        if (scoring := self.eval_hook) is not None:
            asked = Preference(scoring.save_best or 'auto', scoring.rule)
            config = replace(
                config,
                asked=runner_state.with_direction(runner, asked),
                is_scored=True,
                eval_interval=scoring.interval,
                keeps_best=scoring.save_best is not None,
            )
        return self.track_type(runner.model, config)

    def _files_to_keep(self, runner: Runner, saved: TrackState | None) -> int:
        """Count the numbered averages to keep; -1 stands for all."""
        if self.max_keep_ckpts is not None:
            return self.max_keep_ckpts or -1  # To CheckpointHook too, 0 is no limit.
        if saved is not None and saved.keeps_all_files:
            return -1  # A default must not delete what the resumed run has kept.
        return max(1, runner_state.checkpoints_kept(runner))

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: object = None, outputs: object = None
    ) -> None:
        """Sample, if the hook counts iterations and a sample is due."""
        if self.run is None or self.track is None or self.track.sampling.by_epoch:
            return
        if self.run.sample(self.track, runner.iter + 1):
            self._write_back(runner, self.track)

    def after_train_epoch(self, runner: Runner) -> None:
        """Sample, if the hook counts epochs and a sample is due."""
        if self.run is None or self.track is None or not self.track.sampling.by_epoch:
            return
        if self.run.sample_epoch(self.track, runner.epoch + 1):
            self._write_back(runner, self.track)

    def _write_back(self, runner: Runner, track: Track) -> None:
        """Copy the average into the trained model, if that was asked for."""
        if not (self.write_back and track.is_ready):
            return
        track.averages[0].copy_to(runner.model)
        if self.reset_optimizer:
            for optimizer in runner_state.optimizers(runner):
                optimizer.state.clear()
