"""The life cycle that the callbacks of Lightning and of the Hugging Face Trainer share."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping

from mmavg.training.averager import Averager
from mmavg.training.host import Host
from mmavg.training.learning_rate import constant_lr, constant_lr_state_of
from mmavg.training.outcome import Outcome
from mmavg.training.run import Run
from mmavg.training.settings import Settings
from mmavg.utils.ranks import collective
from mmavg.workdir.folder import Position


class CallbackRun:
    """What a callback holds before, during and after each of its trainer's trainings.

    A training is `prepare`, `start` and `stop`. Outside of that span it refers to no trainer, so
    that a callback can be pickled.
    """

    def __init__(self, settings: Settings, hold_lr: bool | float) -> None:
        self.settings = settings
        self.constant = constant_lr(hold_lr)  # None unless the learning rate is held.
        self.run: Run | None = None  # Only between `start` and `stop`.
        self._hold_lr = hold_lr
        self._outcome: Outcome | None = None

    def prepare(self, saved: Mapping[str, Any] | None) -> None:
        """Forget the last training, and refuse to resume `saved` with another `hold_lr`."""
        self._outcome = None
        self.constant = constant_lr(self._hold_lr, saved)

    @collective
    def start(
        self,
        host: Host,
        work_dir: Path,
        at: Position,
        total_steps: int | None,
        saved: Mapping[str, Any] | None,
    ) -> Run:
        """Open the work dir for a training that begins at `at`, or goes on from `saved`."""
        self.stop()
        averager = Averager(host, work_dir=work_dir, total_steps=total_steps, **vars(self.settings))
        if saved:
            averager.load_state_dict(saved)
        self.run = averager.open(at)
        return self.run

    def stop(self) -> None:
        """Release the work dir, and remember the best file. Also after an exception."""
        if self.run is not None:
            self._outcome = self.run.outcome_so_far()
            self.run.close()
            self.run = None

    def step(self, at: Position) -> None:
        """Sample, unless the trainer has taken no optimizer step since the last call."""
        if self.run is not None and at.step > self.run.at.step:
            self.run.step(at)

    def outcome(self) -> Outcome | None:
        """Find the best file of the present training so far, or else of the last."""
        return self.run.outcome_so_far() if self.run is not None else self._outcome

    @collective
    def state_dict(self, with_averages: bool = True) -> dict[str, Any]:
        """Return the state of the averages and of the learning rate, during a training."""
        assert self.run is not None
        return {**self.run.state_dict(with_averages), **constant_lr_state_of(self.constant)}
