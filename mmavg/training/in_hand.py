"""An average that the user asks for, to hold for a while or to keep."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Callable, ContextManager

from torch import nn

from mmavg.averaging.weights import Weights, in_its_present_mode
from mmavg.training.evaluator import Evaluator
from mmavg.training.host import Host
from mmavg.training.outcome import Outcome, read_checked
from mmavg.training.tracks import Track
from mmavg.utils.errors import InputError
from mmavg.utils.zero import adopt_loaded_weights

NO_SAMPLE_YET = (
    'There is no average yet, since no sample has been taken. Train past `begin` first, or resume '
    'from a checkpoint.'
)


@dataclass(frozen=True)
class AverageInHand:
    """An average and the model to put it into. Nothing here waits for another rank."""

    model: nn.Module
    weights: Weights
    swap: Callable[[Weights], ContextManager[None]]

    @classmethod
    def of_track(cls, track: Track, evaluator: Evaluator) -> AverageInHand:
        """Take a running average, and refuse one that has no sample or is not finite."""
        if not track.is_ready:
            raise InputError(NO_SAMPLE_YET)
        if broken := track.first_non_finite():
            raise InputError(
                f'{broken} of the average is not finite. Resume an earlier checkpoint.'
            )
        return cls(track.model, track.weights, evaluator.swap)

    @classmethod
    def of_file(
        cls, model: nn.Module, outcome: Outcome | None, read: Callable[[Path], Weights]
    ) -> AverageInHand:
        """Take the best average that a run has written."""
        if outcome is None or outcome.average is None:
            raise InputError(
                'There is no average yet, since the run has written none. Finish a training first.'
            )
        return cls(model, read_checked(outcome.average, read), Evaluator(Host(model)).swap)

    def applied(self) -> ContextManager[None]:
        """Give the model the average within a block, in the mode that the model is in."""
        return in_its_present_mode(self.model, self.swap(self.weights))

    def load(self) -> None:
        """Overwrite the model's weights with the average."""
        self.weights.copy_to(self.model)
        adopt_loaded_weights(self.model)
