"""An average's state for a checkpoint, whole on rank 0, so that any number of ranks resumes it.

Under MMEngine's FSDP it has the form in which that strategy saves the model's own.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any, Iterable

from torch import Tensor, nn

from mmavg.averaging.live import LiveTensors, put, restored
from mmavg.averaging.model import TrackedAverage
from mmavg.checkpoint.format import StateDict, TrackState, on_host
from mmavg.checkpoint.layouts import under
from mmavg.utils import sharding
from mmavg.utils.ranks import on_rank_zero

_GROUP = re.compile(r'^(module|window\.\d+)\.')


def are_gathered(model: nn.Module) -> bool:
    """Tell whether every rank must take part in making or loading a state."""
    return sharding.saves_whole_weights(model) or sharding.has_shards(model)


def _like(model: nn.Module, keys: Iterable[str]) -> StateDict:
    """Find the model's tensor for each key of a state."""
    own = LiveTensors(model).registered
    return {key: own.get(_GROUP.sub('', key, 1)) for key in keys}


def stored(average: TrackedAverage, model: nn.Module) -> StateDict:
    """Make an average's state dict for a checkpoint: whole, and on the CPU."""
    average.tensors_for(model)  # Picks up what the model has registered since the last sample.
    state = average.own_state()
    if sharding.has_shards(model):
        whole = sharding.gathered(dict(sorted(state.items())), _like(model, state))
        return {**whole, 'n_averaged': state['n_averaged']}
    if not sharding.saves_whole_weights(model):
        return on_host(state)
    whole = {'n_averaged': state['n_averaged']}
    with restored(model):
        for group in _groups(state):
            put(model, under(group, state))
            gathered = sharding.whole_state_dict(model)
            # Copied, since buffers come back as the model's own tensors.
            whole.update({group + name: tensor.clone() for name, tensor in gathered.items()})
    return whole


def local(state: StateDict, model: nn.Module) -> StateDict:
    """Cut this rank's share out of a stored average."""
    if sharding.has_shards(model):
        return {
            key: _share(state, key, like)
            for key, like in _like(model, on_rank_zero(lambda: list(state))).items()
        }
    if not sharding.saves_whole_weights(model):
        return state
    own = {'n_averaged': state['n_averaged']}
    with restored(model):
        for group in _groups(state):
            sharding.load_whole_state_dict(model, under(group, state))
            tensors = LiveTensors(model).tensors
            own.update({group + name: t.detach().clone() for name, t in tensors.items()})
    return own


def _share(state: StateDict, key: str, like: Any) -> Any:
    """Send one tensor from rank 0, so that only it needs them all, and keep this rank's part."""
    # A copy, since a view would take its whole block along.
    whole = on_rank_zero(
        lambda: state[key].clone() if isinstance(state[key], Tensor) else state[key]
    )
    fits = sharding.is_a_shard(like) and whole.shape == sharding.whole_shape(like)
    return sharding.share_of(whole, like).to('cpu', copy=True) if fits else whole


def outline(state: TrackState) -> TrackState:
    """Reduce rank 0's state to what the other ranks need to know of it."""
    stub = {'n_averaged': state.n_averaged}
    others = state.other_widths and dict.fromkeys(state.other_widths, stub)
    return replace(state, average=state.average and stub, other_widths=others)


def _groups(state: StateDict) -> list[str]:
    """List the prefixes in a state: that of the average, and of each snapshot of a window."""
    matches = (_GROUP.match(key) for key in state)
    return list({match[0]: None for match in matches if match})
