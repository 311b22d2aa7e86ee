"""The passes that a run makes beside its trainer's own, which that trainer must not notice."""

from __future__ import annotations

from typing import Any, ContextManager, Iterable, Mapping, Sequence

from mmavg.averaging.batchnorm import training_batchnorms
from mmavg.averaging.isolation import Excerpt, RandomState, Witness, excerpt_of, first_difference
from mmavg.averaging.tensors import STATISTICS
from mmavg.averaging.weights import Overlay, Weights, buffers_of, swapped_in
from mmavg.training.budget import Width
from mmavg.training.host import REFRESH_BATCHES, Host
from mmavg.training.tracks import Track
from mmavg.utils.errors import InputError
from mmavg.utils.ranks import first_of_any_rank

LIVE = Overlay({})  # The weights that the model has.


class Passes:
    """Puts weights into a host's model, refreshes and scores them, and undoes all of that."""

    def __init__(self, host: Host, tracks: Sequence[Track], optimizers: Iterable[Any]) -> None:
        self.is_raw_last = True  # Whether what the user's code wrote last is the raw model's.
        self._host = host
        self._tracks = tracks
        self._optimizers = optimizers
        self._draws: RandomState | None = None
        self._raw: Witness | None = None

    def swapped_in(self, weights: Weights, is_whole: bool = False) -> ContextManager[None]:
        """Frozen parameters need no back-up, unless the weights are a whole file's."""
        host, tracks = self._host, self._tracks
        for track in tracks:
            track.follow_changed()
        frozen = [track.frozen.names for track in tracks]
        untouched = set.intersection(*frozen) if frozen and not is_whole else set()
        if isinstance(weights, Overlay):
            untouched -= weights.tensors.keys()
        device = next((track.device for track in tracks if track.device), None)
        optimizers = list(dict.fromkeys((*host.optimizers(), *self._optimizers)))
        return swapped_in(host.model, weights, device, untouched, host.generators(), optimizers)

    def note_draws(self) -> None:
        """Later passes draw what the coming raw one does, so that their scores compare with it."""
        self._draws = RandomState(self._host.model, self._host.generators())

    def score(self, weights: Weights, prefix: str, is_whole: bool = False) -> Mapping[str, object]:
        """The prefix of the raw weights is empty."""
        self.is_raw_last = not prefix
        with self.swapped_in(weights, is_whole):
            if self._draws is not None:
                self._draws.restore()
            witness = Witness(self._host.model)
            try:
                metrics = self._host.evaluate(weights, prefix)
            finally:
                seen = witness.stop()
        _check_same(witness.given, seen)
        return metrics

    def watch_raw(self) -> None:
        """The trainer's own pass begins."""
        self.end_raw()
        self.is_raw_last, self._raw = True, Witness(self._host.model)

    def end_raw(self) -> Excerpt:
        """What that pass ran on, if it is not what the model had before."""
        witness, self._raw = self._raw, None
        return witness.stop() if witness and first_difference(witness.given, witness.stop()) else {}

    def check_holding(self, scored: Excerpt) -> None:
        """Before a write: the model must have the weights that were scored."""
        _check_same(excerpt_of(self._host.model), scored)

    def evaluate_raw(self) -> Mapping[str, object]:
        """As the loop itself would, so that only the modes are put back."""
        model = self._host.model
        modes = {module: module.training for module in model.modules()}
        try:
            return self._host.evaluate(LIVE, '')
        finally:
            if modes[model]:
                model.train()
            for module, mode in modes.items():
                module.training = mode

    def refresh_batches(self, track: Track, width: Width) -> int:
        """For the BatchNorm refresh: as configured, or else as many as are of use."""
        if not width.refreshed or track.update_bn:
            return track.update_bn
        return self.useful_refresh_batches()

    def useful_refresh_batches(self) -> int:
        """0 unless the model has BatchNorm layers that train, and data to refresh them on."""
        with self.swapped_in(LIVE):
            trains_statistics = bool(training_batchnorms(self._host.model))
        return min(REFRESH_BATCHES, self._host.refresh_batches) if trains_statistics else 0

    def refreshed(self, weights: Weights, batches: int, step: int) -> Weights:
        if not batches:
            return weights
        with self.swapped_in(weights):
            return refreshed(self._host, weights, batches, step)


def refreshed(host: Host, weights: Weights, batches: int, step: int) -> Overlay:
    """While `weights` are swapped in: those weights with new BatchNorm statistics."""
    host.refresh(batches, step)
    statistics = {n: t for n, t in buffers_of(host.model).items() if n.endswith(STATISTICS)}
    return Overlay({n: t for n, t in statistics.items() if t.isfinite().all()}, weights)


def _check_same(given: Excerpt, seen: Excerpt) -> None:
    if name := first_of_any_rank(first_difference(given, seen)):
        raise InputError(
            f'The validation ran with another {name} than the model was given, so no file gets its '
            'score. If your code swaps in an average of its own, remove that or mmavg.'
        )
