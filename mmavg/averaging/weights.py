"""Weights that can be put into a model, and a model that holds them for a while."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import AbstractSet, Any, ContextManager, Iterator, Mapping, Protocol, Sequence

import torch
from torch import Tensor, nn

from mmavg.averaging.frozen import weights_in_buffers
from mmavg.averaging.isolation import (
    mode_setter,
    optimizers_held_still,
    preserved,
    private_random_streams,
)
from mmavg.averaging.live import LiveTensors, overwrite, put, restored
from mmavg.utils.errors import InputError, describe_mismatch
from mmavg.utils.modules import renamed, unwrap, without_wrappers
from mmavg.utils.ranks import failing_together, on_rank_zero, world_size
from mmavg.utils.sharding import has_shards, is_a_shard, local, reshard, share_of, whole_shape


class Weights(Protocol):
    """Anything that can be put into a model. An `AveragedModel` is one too."""

    def copy_to(self, model: nn.Module) -> None:
        """Overwrite the model's weights."""


def left_alone_by(weights: Weights | None, names: AbstractSet[str]) -> set[str]:
    """Select those of a model's names that the weights are known not to write to.

    Weights tell that with a method `leaves_alone`. Those without one may write to all.
    """
    if weights is None:
        return set(names)
    select = getattr(weights, 'leaves_alone', None)
    return set() if select is None else select(names)


@dataclass(frozen=True)
class FileWeights:
    """A file's weights. Those that it lacks must be frozen, as after an adapter's training."""

    state_dict: Mapping[str, Any]
    source: object

    def copy_to(self, model: nn.Module) -> None:
        """Load the weights into the model, and refuse them if they do not fit it."""
        model = unwrap(model)
        keys = {without_wrappers(key): key for key in model.state_dict()}
        own = renamed(self.state_dict, lambda key: keys.get(without_wrappers(key), key))
        opaque = LiveTensors(model).opaque_names  # Nothing could give these their values back.
        for key in [key for key in own if without_wrappers(key) in opaque]:
            del own[key]
        loaded = set(map(without_wrappers, own))
        try:
            self._put_shares(model, own)
            missing, unexpected = model.load_state_dict(own, strict=False) or ((), ())
        except RuntimeError as error:
            raise self._misfit(describe_mismatch(error)) from None
        if unexpected:
            raise self._misfit(f'the model has no {unexpected[0]}.')
        if missing:
            lacking = set(map(without_wrappers, missing)) - _may_be_missing(model, loaded)
            if lacking:
                raise self._misfit(f'the file has no {min(lacking)}.')

    def leaves_alone(self, names: AbstractSet[str]) -> set[str]:
        """Select those of a model's names that the file lacks."""
        return set(names) - set(map(without_wrappers, self.state_dict))

    def _put_shares(self, model: nn.Module, weights: dict[str, Any]) -> None:
        """Take those of sharded parameters out of `weights`, and give this rank its part."""
        if not has_shards(model):
            return
        reshard(model)
        for key, like in model.state_dict(keep_vars=True).items():
            if key in weights and is_a_shard(like):
                if (whole := weights.pop(key)).shape != whole_shape(like):
                    raise self._misfit(f'its {key} has the shape {tuple(whole.shape)}.')
                overwrite(local(like), share_of(whole, like))

    def _misfit(self, difference: str) -> InputError:
        return InputError(
            f'{self.source} does not fit the model: {difference} Give the config or model that it '
            'was trained with.'
        )


def _may_be_missing(model: nn.Module, loaded: set[str]) -> set[str]:
    """Return what a file may lack: frozen tensors, and the other names of a tied one."""
    live = LiveTensors(model)
    filled = {id(tensor) for name, tensor in live.registered.items() if name in loaded}
    tied = {name for name, tensor in live.registered.items() if id(tensor) in filled}
    return live.untrained_names | live.opaque_names | tied


@dataclass(frozen=True)
class Overlay:
    """`tensors` on top of `base`, or of what the model holds."""

    tensors: Mapping[str, Tensor]
    base: Weights | None = None

    def copy_to(self, model: nn.Module) -> None:
        """Put the base into the model, and then the tensors."""
        if self.base is not None:
            self.base.copy_to(model)
        put(model, self.tensors)

    def leaves_alone(self, names: AbstractSet[str]) -> set[str]:
        """Select those of a model's names that neither the tensors nor the base have."""
        return left_alone_by(self.base, names) - self.tensors.keys()


LIVE = Overlay({})  # The weights that the model has.


@contextmanager
def swapped_in(
    model: nn.Module,
    weights: Weights,
    backup_device: torch.device | None = None,
    untouched: AbstractSet[str] = frozenset(),
    generators: Sequence[object] = (),
    optimizers: Sequence[object] = (),
) -> Iterator[None]:
    """Give the model `weights` within the block, on this rank and in training mode.

    On exit the model, the optimizers and the random streams are as before. Its mode methods are not
    called for that: those of an adapter that merges itself into a weight would round that weight.
    """
    with ExitStack() as stack:
        # Autocast keeps its casts of the weights, whatever is written to them.
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        stack.enter_context(private_random_streams(model, sources=generators))
        stack.enter_context(preserved(model))
        stack.enter_context(restored(model, backup_device, untouched))
        stack.enter_context(optimizers_held_still(optimizers))
        model.train()
        weights.copy_to(model)
        yield


@contextmanager
def on_all_ranks(model: nn.Module, swap: ContextManager[None]) -> Iterator[None]:
    """Enter such a swap on every rank or on none, and give all of them rank 0's buffers."""
    with ExitStack() as stack:
        with failing_together():
            stack.enter_context(swap)
        if world_size() > 1:
            # Ranks differ in their BatchNorm statistics, and files hold those of rank 0.
            put(model, on_rank_zero(lambda: buffers_of(model)))
        yield


@contextmanager
def in_its_present_mode(model: nn.Module, swap: ContextManager[None]) -> Iterator[None]:
    """Enter such a swap, and put each module back into the mode that it had before."""
    set_modes = mode_setter(model)
    with swap:
        set_modes()
        yield


def buffers_of(model: nn.Module) -> dict[str, Tensor]:
    """Copy the model's persistent buffers to the CPU, except those that are frozen weights."""
    live = LiveTensors(model)
    names = live.buffer_names - weights_in_buffers(live)
    return {name: live.tensors[name].to('cpu', copy=True) for name in names}
