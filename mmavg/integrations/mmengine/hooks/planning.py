"""The facts about a run from which a hook plans its sampling."""

from __future__ import annotations

from dataclasses import dataclass

from mmengine.hooks import EarlyStoppingHook
from mmengine.runner import Runner

from mmavg.averaging.methods import Method
from mmavg.checkpoint.format import TrackState
from mmavg.integrations.mmengine import runner_state
from mmavg.integrations.mmengine.phase_lr import all_schedulers
from mmavg.integrations.mmengine.schedules.constant_lr import ConstantLRHook
from mmavg.training.cadence import Cadence, steps_left_out
from mmavg.training.tracks import Sampling
from mmavg.workdir.metrics import has_prefix


@dataclass(frozen=True)
class RunShape:
    """How long a run is, and what schedules it. It refers to no runner, so plans are pure."""

    counts_epochs: bool
    max_epochs: int
    max_iters: int
    last_iteration: int  # Differs from `max_iters` if a resume changed the length of an epoch.
    epoch_length: int  # 0 in an iteration-based loop.
    accumulation: int  # The iterations between two optimizer steps.
    phase_begin: int | None  # The epochs before the SWA phase, if there is one.
    phase_shift: int  # The epochs by which that has moved from where the config has it.
    monitored_keys: tuple[str, ...]  # Those that early stopping or a scheduler follows.
    scheduled_share: float  # The share of the run in which a scheduler sets the learning rate.

    @classmethod
    def of(cls, runner: Runner) -> RunShape:
        """Read the facts off a runner that is about to train."""
        counts_epochs = runner_state.counts_epochs(runner)
        stoppers = [hook for hook in runner.hooks if isinstance(hook, EarlyStoppingHook)]
        followers = [*all_schedulers(runner), *stoppers]
        return cls(
            counts_epochs=counts_epochs,
            max_epochs=runner.max_epochs,
            max_iters=runner.max_iters,
            last_iteration=runner_state.last_iteration(runner),
            epoch_length=len(runner.train_dataloader) if counts_epochs else 0,
            accumulation=runner_state.accumulation(runner),
            phase_begin=runner_state.phase_begin(runner),
            phase_shift=runner_state.phase_shift(runner),
            monitored_keys=tuple(getattr(each, 'monitor', '') for each in followers),
            scheduled_share=_scheduled_share(runner),
        )

    def iteration_at(self, epochs: int) -> int:
        """Count the iterations that are done after that many epochs."""
        return self.last_iteration - (self.max_epochs - epochs) * self.epoch_length

    def left_out(self, begin: float, by_epoch: bool) -> int:
        """Turn a hook's `begin` into the epochs or iterations that it leaves out in this run."""
        if by_epoch and self.phase_shift and begin + self.phase_shift == self.phase_begin:
            return int(begin + self.phase_shift)  # It averages the phase, wherever that is now.
        if by_epoch:
            return steps_left_out(begin, self.max_epochs)
        steps = steps_left_out(begin, self.max_iters)
        if 0 < begin < 1 and self.counts_epochs:
            return self.iteration_at(0) + steps
        return steps

    def cadence(self, by_epoch: bool, first: int, interval: int) -> Cadence:
        """Sample at `first`, and then every `interval` epochs or iterations to the end."""
        if by_epoch:
            return Cadence(first, interval, self.max_epochs)
        return Cadence(first, interval, self.last_iteration, self.accumulation)

    def spread(self, begin: int, samples: int) -> Cadence:
        """Spread about that many samples evenly from the iteration `begin` to the end."""
        interval = max(1, round((self.last_iteration - begin) / samples))
        return Cadence.ending_at(self.last_iteration, begin, interval, self.accumulation)

    def needs_each_epoch_scored(self, prefix: str) -> bool:
        """Tell whether something follows that average's score from the first epoch on."""
        return self.counts_epochs and any(has_prefix(key, prefix) for key in self.monitored_keys)


def continued(saved: TrackState, run: RunShape, method: Method, mode: str) -> Sampling:
    """Go on sampling at the spacing that a saved average has had."""
    first, latest = saved.sampled
    interval = max(1, (latest - first) // max(1, saved.n_averaged - 1))
    cadence = run.cadence(saved.by_epoch, first, interval)
    return Sampling(method, cadence, mode, saved.by_epoch, begin=first - 1)


def _scheduled_share(runner: Runner) -> float:
    """Find the share of the run up to which a scheduler sets the learning rate."""
    if any(isinstance(hook, ConstantLRHook) for hook in runner.hooks):
        return 0
    shares = [0.0]
    for scheduler in all_schedulers(runner):
        if getattr(scheduler, 'param_name', None) == 'lr':
            length = runner.max_epochs if scheduler.by_epoch else runner.max_iters
            shares.append(scheduler.end / max(1, length))
    return max(shares)
