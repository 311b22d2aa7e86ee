"""The extra passes of a run, which its trainer must not notice."""

from __future__ import annotations

from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ContextManager, Iterable, Iterator, Mapping, Sequence

from mmavg.averaging.batchnorm import training_batchnorms
from mmavg.averaging.frozen import frozen_names
from mmavg.averaging.isolation import (
    Excerpt,
    RandomState,
    Witness,
    excerpt_of,
    first_difference,
    mode_setter,
)
from mmavg.averaging.live import LiveTensors
from mmavg.averaging.tensors import STATISTICS
from mmavg.averaging.weights import (
    LIVE,
    Overlay,
    Weights,
    buffers_of,
    left_alone_by,
    on_all_ranks,
    swapped_in,
)
from mmavg.training import room
from mmavg.training.candidate import Candidate, Role
from mmavg.training.host import REFRESH_BATCHES, Host, Writer
from mmavg.training.tracks import Track
from mmavg.utils.errors import InputError
from mmavg.utils.ranks import collective, first_of_any_rank
from mmavg.workdir.rows import RAW_TAGS


class Evaluator:
    """Puts a candidate into the host's model, scores, refreshes or saves it, and undoes all that.

    Args:
        host: Does the passes themselves.
        tracks: The run's averages. They know which parameters are frozen, and need no back-up.
        optimizers: Those that step the model, beside the host's own. It may grow later.
    """

    def __init__(
        self, host: Host, tracks: Sequence[Track] = (), optimizers: Iterable[Any] = ()
    ) -> None:
        self.is_raw_last = True  # Whether the latest pass was of the raw weights.
        self._host = host
        self._tracks = tracks
        self._optimizers = optimizers
        self._draws: RandomState | None = None
        self._raw_witness: Witness | None = None

    @collective
    def score(self, candidate: Candidate) -> Mapping[str, object]:
        """Run a validation pass on the candidate, and return all that it gives."""
        prefix = _prefix_of_its_pass(candidate)
        self.is_raw_last = not prefix
        with self._swapped_in(candidate.weights):
            if self._draws is not None:
                self._draws.restore()
            witness = Witness(self._host.model)
            try:
                scores = self._host.evaluate(candidate.weights, prefix)
            finally:
                seen = witness.stop()
        _check_same(witness.given, seen)
        return scores

    @collective
    def refreshed(self, candidate: Candidate, batches: int, step: int) -> Candidate:
        """Return the candidate with BatchNorm statistics from that many training batches."""
        if not batches:
            return candidate
        weights = self.with_new_statistics(candidate.weights, batches, step)
        if candidate.info is None:
            return replace(candidate, weights=weights)
        info = replace(candidate.info, update_bn=batches)
        return replace(candidate, weights=weights, info=info, label=info.label)

    @collective
    def with_new_statistics(self, weights: Weights, batches: int, step: int) -> Overlay:
        """Estimate BatchNorm's statistics for `weights`, on batches that depend on `step`."""
        with self._swapped_in(weights):
            self._host.refresh(batches, step)
            buffers = buffers_of(self._host.model)
        statistics = {
            name: tensor
            for name, tensor in buffers.items()
            if name.endswith(STATISTICS) and tensor.isfinite().all()
        }
        return Overlay(statistics, weights)

    @collective
    def useful_refresh_batches(self) -> int:
        """Count the batches for a refresh: 0 without training data or BatchNorm that trains."""
        with self._swapped_in(LIVE):
            trains_statistics = bool(training_batchnorms(self._host.model))
        return min(REFRESH_BATCHES, self._host.refresh_batches) if trains_statistics else 0

    @collective
    @contextmanager
    def writer(self, candidate: Candidate) -> Iterator[Writer]:
        """Yield a function that saves the candidate. The model may hold it meanwhile."""
        if candidate.writer is not None:
            yield candidate.writer
            return
        with self._swapped_in(candidate.weights):
            if candidate.tag in RAW_TAGS:
                _check_same(excerpt_of(self._host.model), candidate.scored_as)
            yield self._host.writer()

    # The raw weights' own validation.

    def note_random_state(self) -> None:
        """Have later passes draw what the coming raw one does, so that their scores compare."""
        self._draws = RandomState(self._host.model, self._host.generators())

    def watch_raw_pass(self) -> None:
        """Begin to watch which weights the trainer's own validation runs on."""
        self.end_raw_pass()
        self.is_raw_last = True
        self._raw_witness = Witness(self._host.model)

    def end_raw_pass(self) -> Excerpt:
        """Stop watching, and return what the pass ran on if the model had other weights before."""
        witness, self._raw_witness = self._raw_witness, None
        if witness is None:
            return {}
        seen = witness.stop()
        return seen if first_difference(witness.given, seen) else {}

    @collective
    def score_raw(self) -> Mapping[str, object]:
        """Validate the raw weights as a loop itself would, so that only the modes are put back."""
        set_modes = mode_setter(self._host.model)
        try:
            return self._host.evaluate(LIVE, '')
        finally:
            set_modes()

    def _swapped_in(self, weights: Weights) -> ContextManager[None]:
        return on_all_ranks(self._host.model, self.swap(weights))

    def swap(self, weights: Weights) -> ContextManager[None]:
        """Give this rank's model `weights` for a while, with a back-up of what they may change."""
        host = self._host
        for track in self._tracks:
            track.follow_changed()
        frozen = [track.frozen.names for track in self._tracks]
        frozen = frozen or [frozen_names(LiveTensors(host.model))]
        untouched = left_alone_by(weights, set.intersection(*frozen))
        device = next((track.device for track in self._tracks if track.device), None)
        # A file may have frozen weights too, for which no track has made room.
        is_planned = bool(self._tracks) and untouched == frozen[0]
        if device is None and not is_planned:
            device = room.place_for_a_back_up(host.model, untouched)
        optimizers = list(dict.fromkeys((*host.optimizers(), *self._optimizers)))
        return swapped_in(host.model, weights, device, untouched, host.generators(), optimizers)


def _prefix_of_its_pass(candidate: Candidate) -> str:
    """Choose what marks the pass's log lines and dumps. Only the raw weights' have no mark."""
    if candidate.role is Role.BASELINE:
        return 'earlier_'
    return '' if candidate.tag in RAW_TAGS else candidate.tag


@collective
def _check_same(given: Excerpt, seen: Excerpt) -> None:
    """Refuse a score that is of other weights than those that were put into the model."""
    if name := first_of_any_rank(first_difference(given, seen)):
        raise InputError(
            f'The validation ran with another {name} than the model was given, so no file gets its '
            'score. If your code swaps in an average of its own, remove that or mmavg.'
        )
