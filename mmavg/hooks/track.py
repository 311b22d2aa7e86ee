"""One average through a run: when to sample, and its state for a resume."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Iterator, Sequence

import torch
from torch import nn

from mmavg.averaging.methods import Method, Power, format_method
from mmavg.averaging.model import AveragedModel
from mmavg.averaging.profiles import Profile, mixing_weights
from mmavg.averaging.window import Window
from mmavg.checkpoint.format import StateDict, TrackState, plain
from mmavg.errors import InputError, describe_mismatch
from mmavg.hooks import shards
from mmavg.hooks.cadence import Cadence
from mmavg.scoring.weights import Mix, Weights

_REMEDY = 'Restore the setting, or give the hook another prefix to start a new average.'


@dataclass
class Track:
    model: nn.Module
    method: Method
    cadence: Cadence
    by_epoch: bool
    mode: str = 'state_dict'
    device: torch.device | None = None
    copy: Sequence[str] = ()
    begin: int = 0
    min_samples: int = 1
    # Empty until the first sample. The first is that of `method`.
    averages: list[AveragedModel] = field(default_factory=list)
    sampled: list[int] = field(default_factory=list)  # The first and the latest sampled step.

    @property
    def methods(self) -> list[Method]:
        return [self.method]

    @property
    def copies(self) -> int:
        """Of the model, in memory and in each training checkpoint."""
        return len(self.methods) + (self.method.k if isinstance(self.method, Window) else 0)

    @property
    def n_averaged(self) -> int:
        return int(self.averages[0].n_averaged) if self.averages else 0

    @property
    def is_ready(self) -> bool:
        return self.n_averaged >= self.min_samples

    def sample(self, step: int) -> None:
        if not self.averages:
            self._begin([step, step])
        for average in self.averages:
            average.update_parameters(self.model, self._weight(average.method, step))
        self.sampled[1] = step

    def _weight(self, method: Method, step: int) -> float | None:
        """None leaves it to the method."""
        return None

    def _begin(self, sampled: list[int]) -> None:
        self.averages = [
            AveragedModel(self.model, self.device, mode=self.mode, method=method, copy=self.copy)
            for method in self.methods
        ]
        self.sampled = sampled

    def forget(self) -> None:
        self.averages, self.sampled = [], []

    def first_non_finite(self) -> str | None:
        return next(filter(None, (average.first_non_finite() for average in self.averages)), None)

    def state(self, with_average: bool) -> TrackState:
        average = shards.stored(self.averages[0], self.model) if with_average else None
        method = plain(self.method.describe())
        sampled = list(self.sampled)
        return TrackState(method, self.mode, self.n_averaged, self.by_epoch, sampled, average)

    def resume(self, state: TrackState, position: int) -> Iterator[str]:
        """Go on from a saved average, if the settings allow it, and yield what to warn of."""
        first, latest = state.sampled
        if state.by_epoch != self.by_epoch:
            first, latest = min(self.cadence.first, position), position
            yield 'by_epoch has changed, so the old and the new samples are spaced differently.'
        if latest <= self.begin:
            yield f'begin={self.begin} leaves out every saved sample, so a new average starts.'
            return
        saved, wanted = state.method, plain(self.method.describe())
        if any(saved.get(key) != wanted.get(key) for key in ('name', 'k')):
            raise InputError(
                f'The saved average has the method {format_method(saved)}, but the config has '
                f'{self.method}. {_REMEDY}'
            )
        if saved != wanted:
            old = format_method(saved)
            yield f'the average was made with {old} and goes on with {self.method}.'
        if state.mode != self.mode:
            yield f'the average was made with mode={state.mode!r} and goes on with {self.mode!r}.'
        if first <= self.begin:
            yield f'the average goes on with its samples since {first}, despite begin={self.begin}.'
        self.load(state, [first, latest])

    def load(self, state: TrackState, sampled: list[int], strict: bool = False) -> None:
        """Unless `strict`, a tensor that only one side has is no error: models grow buffers."""
        self._begin(sampled)
        for average in self.averages:
            saved = self._saved_average(state, average.method)
            try:
                shards.load(average, self.model, saved, strict)
            except RuntimeError as error:
                difference = describe_mismatch(error)
                raise InputError(
                    f'The saved average does not fit the model: {difference}. {_REMEDY}'
                ) from None

    def _saved_average(self, state: TrackState, method: Method) -> StateDict:
        return state.average or {}


@dataclass
class WidthsTrack(Track):
    """Power EMAs of several widths, weighted by time so that samples may be spaced at will."""

    other_widths: Sequence[float] = ()

    @property
    def methods(self) -> list[Method]:
        return [self.method, *map(Power, self.other_widths)]

    @property
    def widths(self) -> list[float]:
        return [method.sigma_rel for method in self.methods if isinstance(method, Power)]

    def _weight(self, method: Method, step: int) -> float | None:
        assert isinstance(method, Power)
        return method.weight_between(self.sampled[1], step)

    def of_width(self, sigma_rel: float) -> Weights:
        if sigma_rel in self.widths:
            return self.averages[self.widths.index(sigma_rel)]
        stored = [Profile(1, width) for width in self.widths]
        return Mix(list(zip(self.averages, mixing_weights(stored, Profile(1, sigma_rel)))))

    def state(self, with_average: bool) -> TrackState:
        others = zip(self.other_widths, self.averages[1:] if with_average else ())
        stored = {width: shards.stored(average, self.model) for width, average in others}
        return replace(super().state(with_average), other_widths=stored)

    def _saved_average(self, state: TrackState, method: Method) -> StateDict:
        assert isinstance(method, Power)
        return (state.other_widths or {}).get(method.sigma_rel) or state.average or {}
