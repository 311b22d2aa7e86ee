"""Whether checkpoints are related closely enough for their mean to work."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from mmavg.offline.combining import Source, tensors_of
from mmavg.text import notices

_SAMPLE = 4096  # Elements of each weight matrix.
# Independent initialisations correlate at about 0, and fine-tunes of one model at nearly 1.
_RELATED = 0.5


class _Sketch(NamedTuple):
    path: Path
    classes: tuple[str, ...]
    matrices: dict[str, Tensor]


class Kinship:
    """Compares each file with the one before it, and warns once for each cause."""

    def __init__(self) -> None:
        self._previous: _Sketch | None = None
        self._causes: set[str] = set()

    def meet(self, path: Path, source: Source) -> None:
        matrices = {
            name: tensor.flatten()[:_SAMPLE].to(torch.float32, copy=True)
            for name, tensor in tensors_of(source.weights).items()
            if tensor.dim() > 1 and tensor.is_floating_point()
        }
        previous, self._previous = self._previous, _Sketch(path, source.classes, matrices)
        if previous is None:
            return
        pair = f'{previous.path} and {path}'
        if previous.classes and source.classes and previous.classes != source.classes:
            self._warn(
                'classes',
                f'{pair} have other classes or another class order, so their mean mixes '
                'the classes up.',
            )
        if (correlation := _correlation(previous.matrices, matrices)) < _RELATED:
            self._warn(
                'start',
                f'{pair} look unrelated: their weights correlate at {correlation:.2f}. Runs that '
                'share no starting point (initialisation) do not average.',
            )

    def _warn(self, cause: str, text: str) -> None:
        if cause not in self._causes:
            self._causes.add(cause)
            notices.warning(text)


def _correlation(first: dict[str, Tensor], second: dict[str, Tensor]) -> float:
    """The mean over the matrices, by size. Equal ones, as frozen layers, tell nothing."""
    total = count = 0.0
    for name, one in first.items():
        other = second.get(name, one)
        if one.shape == other.shape and len(one) > 1 and not torch.equal(one, other):
            correlation = torch.corrcoef(torch.stack([one, other]))[0, 1]
            if correlation.isfinite():
                total, count = total + float(correlation) * len(one), count + len(one)
    return total / count if count else 1
