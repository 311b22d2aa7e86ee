"""What a host adds so that commands can score saved weights with it."""

from __future__ import annotations

import uuid
from functools import cached_property
from typing import Mapping

from torch import Tensor

from mmavg.averaging.weights import Weights, swapped_in
from mmavg.training.host import Host
from mmavg.training.passes import Passes, refreshed
from mmavg.utils.ranks import on_rank_zero
from mmavg.workdir.metrics import Metrics, scalars
from mmavg.workdir.rows import SEARCH_PREFIX
from mmavg.workdir.validation_id import ValidationSetup


class ScoringHost(Host):
    """Its model has its own weights back after each call, and each pass has the same draws."""

    def score(self, weights: Weights, split: str = 'val') -> Metrics:
        metrics = Passes(self, (), ()).score(weights, SEARCH_PREFIX, is_whole=True)
        return on_rank_zero(lambda: scalars(metrics))

    def examples(self, key: str) -> Tensor | None:
        """The value of each example in the latest score, if that is their mean."""
        return None

    def split_setup(self, split: str) -> ValidationSetup:
        """What that split measures, as far as is known."""
        return ValidationSetup()

    def only_formats(self, split: str) -> bool:
        """Whether that split's predictions are written out, and not scored."""
        return False

    def why_not_test(self) -> str | None:
        return 'there is no test split'

    def conditions(self, is_refreshed: bool) -> str:
        """Stored scores are reused while this is equal. Nothing tells that of a function."""
        return self._conditions

    @cached_property
    def _conditions(self) -> str:
        return uuid.uuid4().hex

    def batches_to_refresh(self) -> int:
        """0 unless it has BatchNorm layers that train, and data to refresh them on."""
        return Passes(self, (), ()).useful_refresh_batches()

    def statistics(
        self, weights: Weights, batches: int, step: int, epoch: int | None
    ) -> Mapping[str, Tensor]:
        """BatchNorm's, for these weights on the training data as it was in that epoch."""
        with swapped_in(self.model, weights, generators=self.generators()):
            return refreshed(self, weights, batches, step).tensors
