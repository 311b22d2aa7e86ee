"""Weights that can be put into a model, and a model that holds them for a while."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import AbstractSet, Any, Iterator, Mapping, Protocol, Sequence

import torch
from torch import Tensor, nn

from mmavg.averaging.isolation import preserved, private_random_streams
from mmavg.averaging.live import LiveTensors, overwrite, put, restored
from mmavg.averaging.mixing import mixed
from mmavg.averaging.model import TrackedAverage
from mmavg.utils.errors import InputError, describe_mismatch
from mmavg.utils.modules import renamed, unwrap, without_wrappers
from mmavg.utils.ranks import failing_together, on_rank_zero, world_size


class Weights(Protocol):
    """An `AveragedModel` is one too."""

    def copy_to(self, model: nn.Module) -> None: ...


@dataclass(frozen=True)
class Saved:
    """A file's weights. Those that it lacks must be frozen, as after an adapter's training."""

    state_dict: Mapping[str, Any]
    source: object

    def copy_to(self, model: nn.Module) -> None:
        model = unwrap(model)
        keys = {without_wrappers(key): key for key in model.state_dict()}
        own = renamed(self.state_dict, lambda key: keys.get(without_wrappers(key), key))
        try:
            missing, unexpected = model.load_state_dict(own, strict=False) or ((), ())
        except RuntimeError as error:
            raise self._misfit(describe_mismatch(error)) from None
        untrained = LiveTensors(model).untrained_names if missing else set()
        for key in unexpected:
            raise self._misfit(f'the model has no {key}.')
        for key in set(map(without_wrappers, missing)) - untrained:
            raise self._misfit(f'the file has no {key}.')

    def _misfit(self, difference: str) -> InputError:
        return InputError(
            f'{self.source} does not fit the model: {difference} Give the config or model that it '
            'was trained with.'
        )


@dataclass(frozen=True)
class Overlay:
    """`tensors` on top of `base`, or of what the model holds."""

    tensors: Mapping[str, Tensor]
    base: Weights | None = None

    def copy_to(self, model: nn.Module) -> None:
        if self.base is not None:
            self.base.copy_to(model)
        put(model, self.tensors)


@dataclass(frozen=True)
class Mix:
    """Averages times their shares, mixed straight into the model so that it takes no copy."""

    terms: Sequence[tuple[TrackedAverage, float]]

    def copy_to(self, model: nn.Module) -> None:
        (leader, _), *others = sorted(self.terms, key=lambda term: -term[1])
        stored = [(average.tensors_for(model), share) for average, share in others]
        targets, copied = LiveTensors(model).tensors, leader.copied_names()
        for name, tensor in leader.tensors_for(model).items():
            overwrite(targets[name], mixed({name: tensor}, stored, copied)[name])


@contextmanager
def swapped_in(
    model: nn.Module,
    weights: Weights,
    backup_device: torch.device | None = None,
    untouched: AbstractSet[str] = frozenset(),
) -> Iterator[None]:
    """The model with `weights`, in training mode, as a fresh one has them after loading.

    On exit the model and the random streams are as before. Its mode methods are not called for
    that: those of an adapter that merges itself into a weight would round that weight.
    """
    with ExitStack() as stack:
        with failing_together():
            stack.enter_context(private_random_streams(model))
            stack.enter_context(preserved(model))
            stack.enter_context(restored(model, backup_device, untouched))
            model.train()
            weights.copy_to(model)
        if world_size() > 1:
            # Ranks differ in their BatchNorm statistics, and files hold those of rank 0.
            put(model, on_rank_zero(lambda: buffers_of(model)))
        yield


def buffers_of(model: nn.Module) -> dict[str, Tensor]:
    live = LiveTensors(model)
    return {name: live.tensors[name].to('cpu', copy=True) for name in live.buffer_names}
