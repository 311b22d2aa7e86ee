"""An average's state for a checkpoint, in the form in which FSDP saves the model's own."""

from __future__ import annotations

import re

from torch import nn

from mmavg.averaging.live import LiveTensors, put, restored
from mmavg.averaging.model import TrackedAverage
from mmavg.checkpoint.format import StateDict, on_host
from mmavg.checkpoint.layouts import under
from mmavg.utils import sharding


def stored(average: TrackedAverage, model: nn.Module) -> StateDict:
    average.tensors_for(model)  # Picks up what the model has registered since the last sample.
    state = average.own_state()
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
    """A stored average as this rank holds it."""
    if not sharding.saves_whole_weights(model):
        return state
    own = {'n_averaged': state['n_averaged']}
    with restored(model):
        for group in _groups(state):
            sharding.load_whole_state_dict(model, under(group, state))
            tensors = LiveTensors(model).tensors
            own.update({group + name: t.detach().clone() for name, t in tensors.items()})
    return own


def _groups(state: StateDict) -> list[str]:
    """The average itself, and each snapshot of a window."""
    matches = (re.match(r'module\.|window\.\d+\.', key) for key in state)
    return list({match[0]: None for match in matches if match})
