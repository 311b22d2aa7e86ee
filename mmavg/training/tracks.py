"""An average through a run: its samples, its candidates and its state."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from typing import Sequence

import torch
from torch import nn

from mmavg.averaging.frozen import Frozen
from mmavg.averaging.live import LiveTensors
from mmavg.averaging.methods import Exponential, Method, Power, Uniform, method_in_words
from mmavg.averaging.model import TrackedAverage
from mmavg.averaging.weights import Weights
from mmavg.averaging.window import Window
from mmavg.checkpoint.format import AveragedInfo, StateDict, TrackState, builtin
from mmavg.training import room, shards
from mmavg.training.cadence import Cadence
from mmavg.training.candidate import Candidate, Role
from mmavg.utils.errors import InputError, describe_mismatch
from mmavg.utils.ranks import collective, first_of_any_rank, from_all_ranks, talk_through
from mmavg.workdir.metrics import AUTO, Preference

# A width is the `sigma_rel` of a power EMA. A model that still learns fast does best near the
# narrow one, and a settled one near the wide. Each is 2.5 times the last, which is close enough
# for `mmavg search` to rebuild those in between.
DEFAULT_WIDTH = 0.05
OTHER_WIDTHS = (0.02, 0.125)
_CPU = torch.device('cpu')
_REMEDY = 'Restore the setting, or give the average another prefix to start a new one.'
_TITLES = {Uniform: 'SWA', Window: 'LAWA', Exponential: 'EMA', Power: 'EMA'}


@dataclass(frozen=True)
class Sampling:
    """How and when an average takes its samples in one run."""

    method: Method
    cadence: Cadence
    mode: str = 'state_dict'
    by_epoch: bool = False  # Whether `cadence` and `begin` count epochs.
    begin: int = 0  # The steps that are left out.
    is_fitted: bool = False  # Whether mmavg chose the timing or the method to fit the run.
    # For a power EMA whose timing is mmavg's choice. Its samples are then weighted by time.
    cadence_on_the_host: Cadence | None = None


@dataclass(frozen=True)
class TrackConfig:
    """All that is fixed about one average of a run."""

    sampling: Sampling
    name: str = ''  # Of its hook or callback, for messages.
    prefix: str = 'swa_'
    device: torch.device | None = None
    copy: Sequence[str] = ()
    min_samples: int = 1
    update_bn: int = 0
    budget: int = 0  # Of passes at the end, the last of which is the raw weights'.
    asked: Preference = AUTO  # The key that the user gave mmavg.
    is_scored: bool = True
    eval_interval: int = 1  # It is scored at every such validation, and at the last.
    keeps_best: bool = True
    max_keep: int = -1  # Of its numbered files; -1 keeps all.


class Track:
    """One average of a model through a run and its resumes."""

    def __init__(self, model: nn.Module, config: TrackConfig) -> None:
        self.model = model
        self.config = config
        self.frozen = Frozen(model)
        self.device = config.device  # None is the model's. `place` may change it to the CPU.
        self.why_on_the_host: str | None = None  # If that was not the user's choice.
        # One for each of `methods`, from the first sample on.
        self.averages: list[TrackedAverage] = []
        self.sampled: list[int] = []  # The first and the latest sampled step.
        # The average with new BatchNorm statistics, until its next sample.
        self.refreshed: Weights | None = None
        self._frozen_checks_left = 2

    @property
    def prefix(self) -> str:
        """What its keys and its files begin with."""
        return self.config.prefix

    @property
    def sampling(self) -> Sampling:
        """How and when it samples."""
        return self.config.sampling

    @property
    def methods(self) -> list[Method]:
        """The methods that it averages by. Each validation scores the first."""
        return [self.sampling.method]

    @property
    def title(self) -> str:
        """Its short name in the log: its method's, or the prefix that the user gave it."""
        if self.prefix != 'swa_':
            return self.prefix.rstrip('_')
        for kind, title in _TITLES.items():
            if isinstance(self.sampling.method, kind):
                return title
        return 'average'

    @property
    def n_averaged(self) -> int:
        """The number of samples so far."""
        return int(self.averages[0].n_averaged) if self.averages else 0

    @property
    def is_ready(self) -> bool:
        """Whether it has enough samples to be used."""
        return self.n_averaged >= self.config.min_samples

    @property
    def weights(self) -> Weights:
        """The average that each validation scores."""
        return self.refreshed or self.averages[0]

    def about(self, message: str) -> str:
        """Put its name before a message."""
        return f'{self.config.name} ({self.prefix}): {message}'

    @collective
    def place(self, beside: Sequence[Track] = ()) -> None:
        """Send the averages to the host if some rank's GPU has no room for them beside these."""
        if self.config.device is not None:
            return
        talk_through(next(self.model.parameters(), None))
        on_the_gpu = [self, *(track for track in beside if track.device != _CPU)]
        copies = 1 + sum(
            len(track.methods) for track in on_the_gpu
        )  # One backs up the raw weights.
        needed = {device: copies * size for device, size in self.bytes_by_device().items()}
        self.why_on_the_host = first_of_any_rank(room.why_not_on_the_gpus(needed))
        if self.why_on_the_host is None:
            return
        self.device, sampling = _CPU, self.sampling
        if sampling.cadence_on_the_host is not None:
            seldom = replace(sampling, cadence=sampling.cadence_on_the_host)
            self.config = replace(self.config, sampling=seldom)

    # Sampling.

    def sample(self, step: int) -> None:
        """Take the model's present weights into the average."""
        # A frozen parameter that another hook writes to, as of a mean teacher, shows in the first
        # samples. Looking for one waits for the GPU, which later samples by iteration must not.
        if self._frozen_checks_left > 0:
            self._frozen_checks_left -= 1
            self.follow_changed()
        elif self.sampling.by_epoch:
            self.follow_changed()
        self.follow_unfrozen()
        self.refreshed = None
        if self.averages:
            self._update(step)
        else:
            self._make_averages([step, step])
            for average in self.averages:
                average.update_parameters(self.model)
        self.sampled[1] = step

    def _update(self, step: int) -> None:
        """Move the average towards the model's weights."""
        sampling, share = self.sampling, None
        if sampling.cadence_on_the_host is not None and isinstance(sampling.method, Power):
            # Also on the GPU, since the samples before a resume may have been taken on the host.
            origin = self.sampled[0] - sampling.cadence.spacing
            share = sampling.method.weight_between(self.sampled[1] - origin, step - origin)
        self.averages[0].update_parameters(self.model, share)

    def _make_averages(self, sampled: list[int]) -> None:
        """Make an empty average for each method."""
        settings = dict(device=self.device, mode=self.sampling.mode, copy=self.config.copy)
        self.averages = [
            TrackedAverage(self.model, self.frozen.names, method=method, **settings)
            for method in self.methods
        ]
        self.sampled = sampled

    def bytes_by_device(self) -> Counter[torch.device]:
        """Measure one copy of the tensors that are not frozen, by the device that they are on."""
        return room.bytes_by_device(self.model, self.frozen.names)

    def follow_unfrozen(self) -> None:
        """Begin to average the parameters that were unfrozen.

        Before the optimizer's next step, each still has the value that it had at all samples.
        """
        self._take_in(self.frozen.unfrozen())

    def follow_changed(self) -> None:
        """Begin to average the frozen parameters that something has written to."""
        self._take_in(self.frozen.changed())

    def _take_in(self, names: set[str]) -> None:
        if names:
            self.frozen.release(names)
            for average in self.averages:
                average.take_in(names)

    def forget(self) -> None:
        """Drop the average, so that the next sample starts a new one."""
        self.averages, self.sampled = [], []

    def first_non_finite(self) -> str | None:
        """Name a tensor of the average that holds NaN or infinity, if there is one."""
        for average in self.averages:
            if name := average.first_non_finite():
                return name
        return None

    # Scoring.

    def candidate(self, step: int, index: int = 0, role: Role = Role.VALIDATION) -> Candidate:
        """Offer one of the averages, by its `index` in `methods`, to be scored and kept."""
        config, method = self.config, self.methods[index]
        info = AveragedInfo(
            method=builtin(method.describe()),
            mode=self.sampling.mode,
            n_averaged=self.n_averaged,
            sampled=list(self.sampled),
            step=step,
            by_epoch=self.sampling.by_epoch,
            prefix=self.prefix,
            given_as=method.given_as,
        )
        return Candidate(
            self.prefix,
            self.averages[index],
            role,
            label=info.label,
            title=self.title,
            info=info,
            asked=config.asked,
            may_be_best=config.keeps_best,
            numbered_files=0 if role is Role.FINAL else config.max_keep,
        )

    # Saving and resuming.

    @collective
    def state(self, with_average: bool) -> TrackState:
        """Make its entry for a checkpoint. Other ranks take part only if the model is sharded."""
        self.follow_changed()
        stored: list[StateDict] = []
        if with_average:
            if shards.are_gathered(self.model):  # Each rank sees only the changes of its shard.
                frozen_everywhere = set.intersection(*from_all_ranks(self.frozen.names))
                self._take_in(self.frozen.names - frozen_everywhere)
            stored = [shards.stored(average, self.model) for average in self.averages]
        sampling = self.sampling
        return TrackState(
            method=builtin(sampling.method.describe()),
            mode=sampling.mode,
            n_averaged=self.n_averaged,
            by_epoch=sampling.by_epoch,
            sampled=list(self.sampled),
            average=stored[0] if stored else None,
            other_widths=self._other_widths(stored[1:]),
            is_fitted=sampling.is_fitted,
            given_as=sampling.method.given_as,
            keeps_all_files=self.config.max_keep < 0,
        )

    def _other_widths(self, stored: list[StateDict]) -> dict[float, StateDict] | None:
        return None

    @collective
    def resume(self, state: TrackState, position: int) -> list[str]:
        """Go on from a saved average, and return what to warn of.

        If all of its samples lie before `begin`, a new average starts instead.
        """
        sampling = self.sampling
        first, latest = state.sampled
        if state.by_epoch != sampling.by_epoch:
            first, latest = min(sampling.cadence.first, position), position
        if latest <= sampling.begin:
            return []
        warnings = _changes_of_method(state, sampling)
        if not sampling.is_fitted:  # Or else the user gave neither by_epoch nor begin.
            if state.by_epoch != sampling.by_epoch:
                warnings.append(
                    'by_epoch has changed, so old and new samples are spaced differently.'
                )
            if first <= sampling.begin:
                warnings.append(
                    f'the average goes on with its samples since {first}, although begin is later.'
                )
        self.load(state, [first, latest])
        return warnings

    @collective
    def load(self, state: TrackState, sampled: list[int], strict: bool = False) -> None:
        """Take over the saved averages.

        Unless `strict`, a tensor that only one side has is no error, since models grow buffers.
        """
        saved = [shards.local(each, self.model) for each in self._saved_averages(state)]
        live = LiveTensors(self.model).tensors
        for name in self.frozen.names:  # It may have trained before it was frozen.
            if any(_differs(each.get(f'module.{name}'), live[name]) for each in saved):
                self.frozen.release([name])
        self._make_averages(sampled)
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


class WidthsTrack(Track):
    """Power EMAs of three widths, weighted by time so that samples may be spaced at will."""

    _powers = tuple(Power(width) for width in (DEFAULT_WIDTH, *OTHER_WIDTHS))

    @property
    def methods(self) -> list[Method]:
        """The power EMAs, the default width first."""
        return list(self._powers)

    def _update(self, step: int) -> None:
        previous = self.sampled[1]
        shares = [power.weight_between(previous, step) for power in self._powers]
        self.averages[0].sample_with(self.averages[1:], shares)

    def _other_widths(self, stored: list[StateDict]) -> dict[float, StateDict]:
        return dict(zip(OTHER_WIDTHS, stored))

    def _saved_averages(self, state: TrackState) -> list[StateDict]:
        """List the saved average of each width. One that is missing begins as the default's."""
        others, default = state.other_widths or {}, state.average or {}
        return [others.get(power.sigma_rel) or default for power in self._powers]


def _changes_of_method(state: TrackState, sampling: Sampling) -> list[str]:
    """List how a resume changes the method's settings, and refuse another method or window."""
    saved, wanted = state.method, builtin(sampling.method.describe())
    old = method_in_words(saved, given_as=state.given_as)
    new = method_in_words(wanted, given_as=sampling.method.given_as)
    if any(saved.get(key) != wanted.get(key) for key in ('name', 'k')):
        raise InputError(
            f'The saved average is the {old}, but the config has another method: the {new}. '
            f'{_REMEDY}'
        )
    changes = []
    if old != new and method_in_words(saved) != method_in_words(wanted):  # Not only in spelling.
        changes.append(f'the average was made with the {old} and goes on with the {new}.')
    if state.mode != sampling.mode:
        changes.append(f'the average was made with {state.mode} and goes on with {sampling.mode}.')
    return changes


def _differs(saved: torch.Tensor | None, live: torch.Tensor) -> bool:
    return saved is not None and not torch.equal(saved.to(live), live)
