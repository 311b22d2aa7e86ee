"""One average, or a set of widths, through a run: its samples, its candidates and its state."""

from __future__ import annotations

import sys
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import islice
from numbers import Real
from typing import Callable, Iterator, Sequence

import torch
from torch import nn

from mmavg.averaging.frozen import Frozen
from mmavg.averaging.live import LiveTensors
from mmavg.averaging.methods import Exponential, Method, Power, Uniform, method_in_words
from mmavg.averaging.model import TrackedAverage
from mmavg.averaging.tensors import matching
from mmavg.averaging.weights import Weights
from mmavg.averaging.window import Window
from mmavg.checkpoint.format import AveragedInfo, StateDict, TrackState, builtin
from mmavg.training import room, shards
from mmavg.training.budget import Width
from mmavg.training.cadence import Cadence
from mmavg.training.host import REFRESH_BATCHES
from mmavg.utils.errors import InputError, describe_mismatch
from mmavg.utils.ranks import from_all_ranks
from mmavg.utils.text import format_size
from mmavg.workdir.metrics import AUTO, Metrics, Preference

# A model that still learns fast does best near the narrow one, and a settled one near the wide.
# Each is 2.5 times the last, which is close enough for mixes to fill the gaps.
DEFAULT_WIDTH, OTHER_WIDTHS = 0.05, (0.02, 0.125)
_MOST_OF_THE_FIRST_SAMPLE = 0.05
_CPU = torch.device('cpu')
_REMEDY = 'Restore the setting, or give the average another prefix to start a new one.'


@dataclass
class Track:
    """One average through a run: when it samples, and what is scored and kept of it."""

    model: nn.Module
    method: Method
    cadence: Cadence
    by_epoch: bool = False  # Whether the cadence counts epochs.
    mode: str = 'state_dict'
    device: torch.device | None = None
    copy: Sequence[str] = ()
    begin: int = 0
    min_samples: int = 1
    update_bn: int = 0
    budget: int = 0  # Of passes at the end, the last of which is the raw weights'.
    is_fitted: bool = False  # Whether its timing or method was chosen to fit the run.
    name: str = ''  # In messages.
    prefix: str = 'swa_'
    asked: Preference = AUTO  # The key that the user gave mmavg.
    is_scored: bool = True
    eval_interval: int = 1  # It is scored at every such validation, and at the last.
    keeps_best: bool = True
    max_keep: int = -1  # Of its numbered files.
    momentum_remedy: str = 'mmavg.Power(0.05) fits a run of any length.'
    # Empty until the first sample. The first is that of `method`.
    averages: list[TrackedAverage] = field(default_factory=list)
    sampled: list[int] = field(default_factory=list)  # The first and the latest sampled step.

    def __post_init__(self) -> None:
        self.frozen = Frozen(self.model)
        self._checks_left = 2
        self._is_placed = self.device is not None

    @property
    def methods(self) -> list[Method]:
        return [self.method]

    @property
    def title(self) -> str:
        """Its short name in the log: its method's, or the prefix that the user gave it."""
        if self.prefix != 'swa_':
            return self.prefix.rstrip('_')
        for title, kind in (('SWA', Uniform), ('LAWA', Window), ('EMA', (Exponential, Power))):
            if isinstance(self.method, kind):
                return title
        return 'average'

    def about(self, message: str) -> str:
        return f'{self.name} ({self.prefix}): {message}'

    @property
    def n_averaged(self) -> int:
        return int(self.averages[0].n_averaged) if self.averages else 0

    @property
    def is_ready(self) -> bool:
        return self.n_averaged >= self.min_samples

    def sample(self, step: int) -> None:
        # A teacher shows in the first samples. Later ones by iteration must not wait for a GPU.
        if self._checks_left or self.by_epoch:
            self._checks_left = max(0, self._checks_left - 1)
            self.follow_changed()
        self.follow_unfrozen()
        if not self._is_placed:
            self._place()
        if self.averages:
            self._update(step)
        else:
            self._begin([step, step])
            for average in self.averages:
                average.update_parameters(self.model)
        self.sampled[1] = step

    def _place(self) -> None:
        """On the model's GPUs if they have room, which shows only once the training has stepped."""
        self._is_placed = True
        copies = len(self.methods) + 1  # With the back-up of the raw weights while scoring.
        sizes = self._bytes_by_device(self.frozen.names).items()
        if not all(room.has_room(d, copies, size) for d, size in sizes if d.type == 'cuda'):
            self.device = _CPU
        for average in self.averages:
            average.move(self.device)

    def _update(self, step: int) -> None:
        self.averages[0].update_parameters(self.model)

    def _begin(self, sampled: list[int]) -> None:
        device = self.device if self._is_placed else _CPU  # A resumed one waits for `_place`.
        settings = dict(device=device, mode=self.mode, copy=self.copy)
        self.averages = [
            TrackedAverage(self.model, self.frozen.names, method=method, **settings)
            for method in self.methods
        ]
        self.sampled = sampled

    def follow_unfrozen(self) -> None:
        """Before an optimizer's step, a unfrozen parameter still has the value of all samples."""
        self._follow(self.frozen.unfrozen())

    def follow_changed(self) -> None:
        self._follow(self.frozen.changed())

    def _follow(self, names: set[str]) -> None:
        if names:
            self.frozen.release(names)
            for average in self.averages:
                average.take_in(names)

    def forget(self) -> None:
        self.averages, self.sampled = [], []

    def first_non_finite(self) -> str | None:
        return next(filter(None, (average.first_non_finite() for average in self.averages)), None)

    @property
    def regular(self) -> Width:
        """What each validation scores."""
        return Width(None, refreshed=self.update_bn > 0)

    @property
    def guess(self) -> Width | None:
        """What to offer as the best where nothing can be scored, if anything."""
        return None

    def explore(self, score_of: Callable[[Width], float], can_refresh: bool) -> None:
        """Try the candidates for the end of the run, `regular` first."""

    def method_of(self, width: Width) -> Method:
        return self.method

    def weights_of(self, width: Width) -> Weights:
        return self.averages[0]

    def info(self, width: Width, batches: int, step: int, metrics: Metrics) -> AveragedInfo:
        """What a file of that width says of itself."""
        return AveragedInfo(
            method=builtin(self.method_of(width).describe()),
            mode=self.mode,
            n_averaged=self.n_averaged,
            sampled=list(self.sampled),
            step=step,
            update_bn=batches,
            metrics=metrics,
            by_epoch=self.by_epoch,
            prefix=self.prefix,
            given_as=self.method.given_as,
        )

    def state(self, with_average: bool) -> TrackState:
        self.follow_changed()
        if with_average and shards.are_gathered(self.model):  # Each rank sees only its own change.
            self._follow(self.frozen.names - set.intersection(*from_all_ranks(self.frozen.names)))
        average = shards.stored(self.averages[0], self.model) if with_average else None
        method = builtin(self.method.describe())
        sampled = list(self.sampled)
        state = TrackState(method, self.mode, self.n_averaged, self.by_epoch, sampled, average)
        return replace(
            state,
            is_fitted=self.is_fitted,
            given_as=self.method.given_as,
            keeps_all_files=self.max_keep < 0,
        )

    def resume(self, state: TrackState, position: int) -> list[str]:
        """Go on from a saved average, and return what to warn of.

        If all of its samples lie before `begin`, a new average starts instead.
        """
        first, latest = state.sampled
        if state.by_epoch != self.by_epoch:
            first, latest = min(self.cadence.first, position), position
        if latest <= self.begin:
            return []
        saved, wanted = state.method, builtin(self.method.describe())
        old = method_in_words(saved, given_as=state.given_as)
        new = method_in_words(wanted, given_as=self.method.given_as)
        if any(saved.get(key) != wanted.get(key) for key in ('name', 'k')):
            raise InputError(
                f'The saved average is the {old}, but the config has another method: the {new}. '
                f'{_REMEDY}'
            )
        warnings = []
        if method_in_words(saved) != method_in_words(wanted) and old != new:
            warnings.append(f'the average was made with the {old} and goes on with the {new}.')
        if state.mode != self.mode:
            warnings.append(f'the average was made with {state.mode} and goes on with {self.mode}.')
        if not self.is_fitted:  # Or else the user gave neither of these two.
            if state.by_epoch != self.by_epoch:
                warnings.append(
                    'by_epoch has changed, so old and new samples are spaced differently.'
                )
            if first <= self.begin:
                warnings.append(
                    f'the average goes on with its samples since {first}, although begin is later.'
                )
        self.load(state, [first, latest])
        return warnings

    def load(self, state: TrackState, sampled: list[int], strict: bool = False) -> None:
        """Unless `strict`, a tensor that only one side has is no error: models grow buffers."""
        saved = [shards.local(each, self.model) for each in self._saved_averages(state)]
        live = LiveTensors(self.model).tensors
        self.frozen.release(
            name
            for name in self.frozen.names
            if any(_differs(each.get(f'module.{name}'), live[name]) for each in saved)
        )
        self._begin(sampled)
        for average, tensors in zip(self.averages, saved):
            try:
                average.load_state_dict(tensors, strict=strict)
            except RuntimeError as error:
                difference = describe_mismatch(error)
                raise InputError(
                    f'The saved average does not fit the model: {difference}. {_REMEDY}'
                ) from None

    def _saved_averages(self, state: TrackState) -> list[StateDict]:
        return [state.average or {}]

    @property
    def copies(self) -> int:
        """Of the weights that train, in memory and in each training checkpoint."""
        return len(self.methods) + self.method.n_snapshots

    @property
    def bytes_per_copy(self) -> int:
        return sum(self._bytes_by_device(left_out=self.frozen.names).values())

    def _bytes_by_device(self, left_out: set[str]) -> Counter[torch.device]:
        tensors = LiveTensors(self.model).tensors
        held = {id(tensor): tensor for name, tensor in tensors.items() if name not in left_out}
        sizes: Counter[torch.device] = Counter()
        for each in held.values():
            sizes[each.device] += each.numel() * max(4, each.element_size())
        return sizes

    def check(self) -> None:
        """Refuse a method that would fail later."""
        self._check_memory()
        goes_by_weight = type(self.method).update is Method.update
        for n_averaged in (1, max(1, self._samples - 1)) if goes_by_weight else ():
            try:
                weight = self.method.weight(n_averaged)
            except NotImplementedError:
                raise InputError(f'{self.method} must define weight(n_averaged).') from None
            if not isinstance(weight, Real) or not 0 <= float(weight) <= 1:
                raise InputError(
                    f'{self.method}.weight({n_averaged}) is {weight!r}, but a share is a number '
                    'from 0 to 1.'
                )

    @property
    def _samples(self) -> int:
        """That the run will take; 0 if its length is not known."""
        return self.cadence.count if self.cadence.last < sys.maxsize else 0

    def _check_memory(self) -> None:
        samples = min(self.method.n_snapshots, self.cadence.count)
        needed, memory = (samples + 1) * self.bytes_per_copy, room.memory_of_a_rank()
        if samples and needed > memory:
            raise InputError(
                f'A window of {samples} samples takes {format_size(needed)} of memory on each '
                f'rank, and this machine has {format_size(memory)} for each. Lower k, or use '
                'an EMA.'
            )

    def describe(self, is_scored: bool) -> str:
        """Say what is averaged and what that costs, for the run's first line."""
        unit = 'epoch' if self.by_epoch else 'iteration'
        every = unit if self.cadence.interval == 1 else f'{self.cadence.interval} {unit}s'
        method = method_in_words(self.method.describe(), given_as=self.method.given_as)
        return (
            f'the {method}, sampled every {every} from the end of {unit} '
            f'{max(self.cadence.first, 1)}. {self._describe_memory()}'
        )

    def _describe_memory(self) -> str:
        sizes = self._bytes_by_device(self.frozen.names)
        per_copy = sum(sizes.values())
        device = self.device or ' and '.join(map(str, sizes))
        held = f'{format_size(len(self.methods) * per_copy)} on {device}'
        if snapshots := self.method.n_snapshots:
            held += f' and {format_size(snapshots * per_copy)} on cpu for the window'
        growth = format_size(self.copies * per_copy)
        return f'Averaging takes {held}, and each training checkpoint grows by {growth}.'

    def warnings(self) -> Iterator[str]:
        """Of settings that will disappoint."""
        if len(list(islice(self.cadence.steps(), 2))) == 1:
            yield (
                'the run takes only one sample, so the average will be the raw model. Lower begin '
                'or interval, or use --average.'
            )
        names = LiveTensors(self.model).tensors.keys()
        for pattern in (each for each in self.copy if not matching(names, each)):
            yield f'copy has {pattern!r}, which matches no tensor of the model.'
        if isinstance(self.method, Exponential) and (flaw := self._flaw_of(self.method)):
            yield f'{flaw} {self.momentum_remedy}'

    def _flaw_of(self, method: Exponential) -> str | None:
        momentum, first_share = method.momentum, 1.0
        setting = method.given_as or f'momentum {momentum:g}'
        if momentum > 0.5 and method.given_as:
            return f'with {setting}, each new sample has the weight {momentum:g}.'
        if momentum > 0.5:
            return (
                f'each new sample has the weight {momentum:g}, so almost nothing is averaged. For '
                f'a decay of {momentum:g}, set momentum={1 - momentum:g}.'
            )
        for n_averaged in range(1, self._samples):
            first_share *= 1 - method.weight(n_averaged)
            if first_share <= _MOST_OF_THE_FIRST_SAMPLE:
                return None
        flaw = (
            f'with {setting}, the first of {self._samples} samples will still make up '
            f'{first_share:.0%} of the average when training ends.'
        )
        return flaw if self._samples else None


def _differs(saved: torch.Tensor | None, live: torch.Tensor) -> bool:
    return saved is not None and not torch.equal(saved.to(live), live)


class WidthsTrack(Track):
    """Power EMAs of several widths, weighted by time so that samples may be spaced at will."""

    widths = (DEFAULT_WIDTH, *OTHER_WIDTHS)
    _powers = tuple(map(Power, widths))

    @property
    def methods(self) -> list[Method]:
        return list(self._powers)

    def _update(self, step: int) -> None:
        previous = self.sampled[1]
        shares = [power.weight_between(previous, step) for power in self._powers]
        self.averages[0].sample_with(self.averages[1:], shares)

    @property
    def regular(self) -> Width:
        return Width(DEFAULT_WIDTH)

    @property
    def guess(self) -> Width:
        return Width(DEFAULT_WIDTH, refreshed=True)

    def explore(self, score_of: Callable[[Width], float], can_refresh: bool) -> None:
        best = max(self.widths, key=lambda sigma_rel: score_of(Width(sigma_rel)))
        if can_refresh:
            score_of(Width(best, refreshed=True))

    def method_of(self, width: Width) -> Method:
        return Power(width.sigma_rel or DEFAULT_WIDTH)

    def weights_of(self, width: Width) -> Weights:
        return self.averages[self.widths.index(width.sigma_rel or DEFAULT_WIDTH)]

    def state(self, with_average: bool) -> TrackState:
        state = super().state(with_average)
        others = zip(OTHER_WIDTHS, self.averages[1:] if with_average else ())
        stored = {width: shards.stored(average, self.model) for width, average in others}
        return replace(state, other_widths=stored)

    def _saved_averages(self, state: TrackState) -> list[StateDict]:
        return [(state.other_widths or {}).get(each) or state.average or {} for each in self.widths]

    def describe(self, is_scored: bool) -> str:
        widths = ', '.join(map(str, sorted(self.widths)))
        words = f'power EMAs of the widths {widths}. {self._describe_memory()}'
        if not is_scored:
            return words
        interval = self.eval_interval
        each = 'each validation' if interval == 1 else f'every {interval} validations'
        # The other widths, the refresh, and the raw weights once more.
        final_passes = min(self.budget, len(OTHER_WIDTHS) + 2)
        return (
            f'{words} Scoring takes one extra pass for {each} and at most {final_passes} more at '
            f'the end, one of them after a BatchNorm refresh on up to {REFRESH_BATCHES} batches.'
        )
