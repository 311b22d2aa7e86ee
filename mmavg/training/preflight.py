"""Before the first step: what an average will cost, and settings that would fail or disappoint."""

from __future__ import annotations

import sys
from itertools import islice
from numbers import Real
from typing import Iterator

from mmavg.averaging.live import LiveTensors
from mmavg.averaging.methods import Exponential, Method, method_in_words
from mmavg.averaging.tensors import matching
from mmavg.training import room
from mmavg.training.cadence import ThinningCadence
from mmavg.training.host import REFRESH_BATCHES
from mmavg.training.tracks import DEFAULT_WIDTH, OTHER_WIDTHS, Track, WidthsTrack
from mmavg.utils.errors import InputError
from mmavg.utils.text import format_size

POWER_EMA_REMEDY = f'Give it warmup=True, or use mmavg.Power({DEFAULT_WIDTH}), which fits any run.'
_MOST_OF_THE_FIRST_SAMPLE = 0.05


def check_method(track: Track) -> None:
    """Refuse a window beyond the machine's memory, and a method whose weights are no shares."""
    method = track.sampling.method
    _check_window_fits(track)
    if type(method).update is not Method.update:  # Then it does not go by `weight`.
        return
    for n_averaged in (1, max(1, _samples_in_the_run(track) - 1)):
        try:
            weight = method.weight(n_averaged)
        except NotImplementedError:
            raise InputError(f'{method} must define weight(n_averaged).') from None
        if not isinstance(weight, Real) or not 0 <= float(weight) <= 1:
            raise InputError(
                f'{method}.weight({n_averaged}) is {weight!r}, but a share is a number from 0 to 1.'
            )


def _check_window_fits(track: Track) -> None:
    """Refuse a window of snapshots that the machine has no memory for."""
    samples = min(track.sampling.method.n_snapshots, track.sampling.cadence.count)
    needed = (samples + 1) * sum(track.bytes_by_device().values())
    memory = room.memory_of_a_rank()
    if samples > 0 and needed > memory:
        raise InputError(
            f'A window of {samples} samples takes {format_size(needed)} of memory on each rank, '
            f'and this machine has {format_size(memory)} for each. Lower k, or use an EMA.'
        )


def _samples_in_the_run(track: Track) -> int:
    """Count the samples that the run will take, or return 0 if its length is not known."""
    cadence = track.sampling.cadence
    return cadence.count if cadence.last < sys.maxsize else 0


def describe(track: Track, is_scored: bool) -> str:
    """Say what is averaged and what that costs, for the run's first line."""
    if not isinstance(track, WidthsTrack):
        return f'{_describe_sampling(track)} {_describe_memory(track)}'
    widths = ', '.join(map(str, sorted([DEFAULT_WIDTH, *OTHER_WIDTHS])))
    words = f'power EMAs of the widths {widths}. {_describe_memory(track)}'
    return f'{words} {_describe_passes(track)}' if is_scored else words


def _describe_sampling(track: Track) -> str:
    """Say what is averaged, and when."""
    sampling, cadence = track.sampling, track.sampling.cadence
    unit = 'epoch' if sampling.by_epoch else 'iteration'
    every = unit if cadence.interval == 1 else f'{cadence.interval} {unit}s'
    method = method_in_words(sampling.method.describe(), given_as=sampling.method.given_as)
    if isinstance(cadence, ThinningCadence):
        return f'the {method}, sampled ever more rarely as its window grows.'
    return f'the {method}, sampled every {every} from the end of {unit} {max(cadence.first, 1)}.'


def _describe_memory(track: Track) -> str:
    """Say how much memory the averages take where, and how much they add to a checkpoint."""
    sizes = track.bytes_by_device()
    per_copy = sum(sizes.values())
    averages, snapshots = len(track.methods), track.sampling.method.n_snapshots
    device = track.device or ' and '.join(map(str, sizes))
    held = f'{format_size(averages * per_copy)} on {device}'
    if snapshots:
        held += f' and {format_size(snapshots * per_copy)} on cpu for the window'
    growth = format_size((averages + snapshots) * per_copy)
    words = f'Averaging takes {held}, and each training checkpoint grows by {growth}.'
    if track.why_on_the_host is not None:
        return f'{words} It is in CPU memory because {track.why_on_the_host}.'
    if track.device is None and any(each.type == 'cuda' for each in sizes):
        return f'{words} It stays on the GPU, of whose memory it needs at most a tenth.'
    return words


def _describe_passes(track: Track) -> str:
    """Say how many validation passes the widths cost."""
    interval = track.config.eval_interval
    each = 'each validation' if interval == 1 else f'every {interval} validations'
    # The other widths, the refresh, and the raw weights once more.
    final_passes = min(track.config.budget, len(OTHER_WIDTHS) + 2)
    return (
        f'Scoring takes one extra pass for {each} and at most {final_passes} more at the end, '
        f'one of them after a BatchNorm refresh on up to {REFRESH_BATCHES} batches.'
    )


def warnings_of(track: Track, ema_remedy: str = POWER_EMA_REMEDY) -> Iterator[str]:
    """Yield a warning for each setting with which the average cannot do its job."""
    if len(list(islice(track.sampling.cadence.steps(), 2))) == 1:
        yield (
            'the run takes only one sample, so the average will be the raw model. Lower begin '
            'or interval, or use --average.'
        )
    names = LiveTensors(track.model).tensors.keys()
    for pattern in track.config.copy:
        if not matching(names, pattern):
            yield f'copy has {pattern!r}, which matches no tensor of the model.'
    method = track.sampling.method
    if isinstance(method, Exponential) and (flaw := _flaw_of(method, _samples_in_the_run(track))):
        yield f'{flaw} {ema_remedy}'


def _flaw_of(method: Exponential, samples: int) -> str | None:
    """Say why an EMA is too fast, or too slow for a run of that many samples."""
    momentum = method.momentum
    setting = method.given_as or f'momentum {momentum:g}'
    if momentum > 0.5 and method.given_as:
        return f'with {setting}, each new sample has the weight {momentum:g}.'
    if momentum > 0.5:
        return (
            f'each new sample has the weight {momentum:g}, so almost nothing is averaged. For '
            f'a decay of {momentum:g}, set momentum={1 - momentum:g}.'
        )
    if samples == 0:
        return None
    first_share = 1.0
    for n_averaged in range(1, samples):
        first_share *= 1 - method.weight(n_averaged)
        if first_share <= _MOST_OF_THE_FIRST_SAMPLE:
            return None
    return (
        f'with {setting}, the first of {samples} samples will still make up {first_share:.0%} of '
        'the average when training ends.'
    )
