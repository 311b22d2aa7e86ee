"""What `Averager.state_dict` returns, and how the averages come back out of it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Mapping, NamedTuple

from torch import Tensor, nn

from mmavg.checkpoint.format import KEY, TrackState, track_states
from mmavg.training import shards
from mmavg.utils.errors import InputError
from mmavg.utils.ranks import collective, is_rank_zero, on_rank_zero
from mmavg.utils.sharding import has_shards
from mmavg.utils.version import FORMAT, check_format

_FIELDS = {'format', 'start', 'run', 'step', KEY}


class Lineage(NamedTuple):
    """The ids of a start and of its run. Both are empty before a training has begun."""

    start: str = ''
    run: str = ''


def saved_state(
    model: nn.Module, lineage: Lineage, step: int, states: Mapping[str, TrackState]
) -> dict[str, Any]:
    """Put the tracks' `states`, which are by prefix, into the form for a checkpoint."""
    stored: Any = {
        prefix: replace(state, run_id=lineage.run).stored() for prefix, state in states.items()
    }
    # A distributed checkpoint fills only the keys that a new Averager offers, and takes a tuple as
    # one value. Of a sharded model, only rank 0 has whole averages to save.
    stored = (stored,) if is_rank_zero() or not has_shards(model) else {}
    return {'format': FORMAT, 'start': lineage.start, 'run': lineage.run, 'step': step, KEY: stored}


def check_saved_state(state: object) -> None:
    """Refuse anything but what `saved_state` returned, in a format that can be read."""
    if not isinstance(state, Mapping) or not set(state) >= _FIELDS:
        raise InputError(
            'That is no saved state of an averaging. Give what `state_dict()` returned.'
        )
    check_format(state['format'], 'The saved average')


@collective
def states_in(saved: Mapping[str, Any], model: nn.Module) -> dict[str, TrackState]:
    """Take the tracks' states out. Of a sharded model, only rank 0's have the tensors."""
    states = track_states(dict(saved))
    if not has_shards(model):
        return states
    outlines = on_rank_zero(lambda: {key: shards.outline(each) for key, each in states.items()})
    return states if is_rank_zero() else outlines


@collective
def from_rank_zero(state: Any) -> Any:
    """Give every rank the state of rank 0, one tensor at a time, since each passes the GPU."""

    def outline() -> tuple[type, Any]:
        if isinstance(state, dict):
            return dict, list(state)
        if isinstance(state, tuple):
            return tuple, range(len(state))
        # A copy, since a view would take its whole block along.
        return object, state.clone() if isinstance(state, Tensor) else state

    kind, content = on_rank_zero(outline)
    if kind is object:
        return state if is_rank_zero() else content
    parts = {key: from_rank_zero(state[key] if is_rank_zero() else None) for key in content}
    return parts if kind is dict else tuple(parts.values())
