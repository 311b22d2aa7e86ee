"""A power EMA of any width, from those that a run's training checkpoints hold."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

from torch import Tensor

from mmavg.averaging.methods import Power
from mmavg.averaging.mixing import Profile, mixed, mixing_shares
from mmavg.averaging.tensors import STATISTICS, without_a_mean
from mmavg.checkpoint import layouts
from mmavg.checkpoint.format import AveragedInfo, Checkpoint, StateDict, TrackState
from mmavg.checkpoint.headers import read_header
from mmavg.checkpoint.reading import read_trained
from mmavg.commands.combining import Average, with_sources
from mmavg.commands.sources import check_finite, source_of, tensors_of, untrained_names

_NEGLIGIBLE = 1e-6
_MAX_FILES = 64  # Bounds the linear system. More snapshots do not make the fit better.


class Stored(NamedTuple):
    """One power EMA inside a checkpoint."""

    path: Path
    prefix: str
    profile: Profile


def stored_averages(paths: Sequence[Path], trust: bool = False) -> list[Stored]:
    """Return the power EMAs that share one axis of time, and reach the last of `paths`."""
    axes: dict[tuple[bool, int, str], list[Stored]] = defaultdict(list)
    for path in paths[:: -((len(paths) - 1) // _MAX_FILES + 1)]:
        if not (trust or path.is_dir() or read_header(path).prefixes):
            continue
        checkpoint = read_trained(path, trust)
        for prefix, state in layouts.running_averages(checkpoint).items():
            for width in _widths(state):
                stored = Stored(path, prefix, Profile(_time(state), width))
                axes[state.by_epoch, state.sampled[0], state.mode].append(stored)
    return max((each for each in axes.values() if each[0].path == paths[-1]), key=len, default=[])


def _widths(state: TrackState) -> dict[float, StateDict]:
    if state.method['name'] != 'Power':
        return {}
    return {state.method['sigma_rel']: state.average or {}, **(state.other_widths or {})}


def _time(state: TrackState) -> float:
    first, latest = state.sampled
    if state.other_widths is not None:  # Its samples are weighted by the iteration.
        return latest
    return (latest - first) * state.n_averaged / max(1, state.n_averaged - 1) or 1


def rebuild(
    stored: Sequence[Stored], sigma_rel: float, trust: bool = False, copied: Sequence[str] = ()
) -> Average:
    """Mix stored power EMAs into one of the width `sigma_rel`."""
    method, newest = Power(sigma_rel), [each for each in stored if each.path == stored[0].path]
    wanted = Profile(max(each.profile.time for each in newest), sigma_rel)
    shares = dict(zip(stored, mixing_shares([each.profile for each in stored], wanted)))
    nearest = min(newest, key=lambda each: abs(each.profile.sigma_rel - sigma_rel))
    checkpoint = read_trained(nearest.path, trust)
    state, base = (
        layouts.running_averages(checkpoint)[nearest.prefix],
        _tensors(checkpoint, nearest),
    )
    unaveraged = without_a_mean(base, untrained_names(base), copied)
    if state.mode == 'parameters':
        unaveraged |= {name for name in base if name.endswith(STATISTICS)}
    tensors = mixed(base, _terms(shares, trust), unaveraged)
    source = source_of(checkpoint, layouts.weights_of_average(checkpoint, tensors), nearest.path)
    check_finite(source.weights, nearest.path)
    info = AveragedInfo(method.describe(), state.mode, state.n_averaged, by_epoch=state.by_epoch)
    return Average(source, with_sources(info, list(dict.fromkeys(s.path for s in stored))[::-1]))


def _tensors(checkpoint: Checkpoint, stored: Stored) -> dict[str, Tensor]:
    average = _widths(layouts.running_averages(checkpoint)[stored.prefix])[stored.profile.sigma_rel]
    return tensors_of(layouts.tensors_of_average(average))


def _terms(shares: dict[Stored, float], trust: bool) -> Iterator[tuple[dict[str, Tensor], float]]:
    """Yield each stored average with its share, reading one file at a time."""
    by_file = defaultdict(list)
    for stored, share in shares.items():
        if abs(share) > _NEGLIGIBLE:
            by_file[stored.path].append(stored)
    for path, of_file in by_file.items():
        checkpoint = read_trained(path, trust)
        yield from ((_tensors(checkpoint, stored), shares[stored]) for stored in of_file)
