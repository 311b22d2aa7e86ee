"""What only a trainer knows. All ranks call each method together, unless it says otherwise."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any, Callable, Mapping, Protocol, Sequence

from torch import nn

from mmavg.averaging.tensors import STATISTICS
from mmavg.averaging.weights import Overlay, Weights, buffers_of

# Writes a file or a folder at a path, with these entries in its meta. Rank 0 alone calls it.
Writer = Callable[[Path, Mapping[str, Any]], None]
# Enough for BatchNorm's statistics to settle, and less work than most validation passes.
REFRESH_BATCHES = 100


class Scorer(Protocol):
    """Both methods run inside `swapped_in`, which undoes what they do to the model."""

    model: nn.Module
    refresh_batches: int  # How many training batches `refresh` can run; 0 if none.

    def score(self, weights: Weights, prefix: str) -> Mapping[str, object]:
        """A validation pass that the trainer does not notice. The model holds `weights`."""

    def refresh(self, batches: int, step: int) -> None:
        """Call `refresh_batchnorm` with training batches that depend on `step` alone."""


class Host(Scorer, Protocol):
    logger: logging.Logger
    ending: str  # Of the trainer's files, such as '.pth'; '' for folders.

    def writer(self) -> Writer:
        """For the weights that the model holds now, in the form that the trainer opens."""

    def read(self, path: Path) -> Weights:
        """The weights of such a file."""

    def mirror(self, written: Sequence[Path], removed: Sequence[Path]) -> None:
        """Repeat these changes in a remote folder, if the trainer keeps one."""
        return


def refreshed_statistics(scorer: Scorer, weights: Weights, batches: int, step: int) -> Overlay:
    """Inside `swapped_in(model, weights)`: those weights with new BatchNorm statistics."""
    scorer.refresh(batches, step)
    statistics = {n: t for n, t in buffers_of(scorer.model).items() if n.endswith(STATISTICS)}
    return Overlay({n: t for n, t in statistics.items() if t.isfinite().all()}, weights)
