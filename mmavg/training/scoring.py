"""What the commands score saved weights with."""

from __future__ import annotations

import uuid
from pathlib import Path
from typing import Mapping

from torch import Tensor

from mmavg.averaging.weights import Weights
from mmavg.training.candidate import Candidate, Role
from mmavg.training.evaluator import Evaluator
from mmavg.training.host import Host
from mmavg.utils.ranks import collective, on_rank_zero
from mmavg.workdir.importer import read_whole_record
from mmavg.workdir.metrics import Metrics, scalars
from mmavg.workdir.record import RunRecord
from mmavg.workdir.rows import SEARCH_PREFIX
from mmavg.workdir.validation_id import ValidationSetup


class Scoring:
    """Scores saved weights on a split, in the model of a host that it holds.

    The model has its own weights back after each call, and each pass has the same draws. A
    subclass adds what its kind of host knows about the splits.
    """

    def __init__(self, host: Host) -> None:
        self.host = host
        self.evaluator = Evaluator(host)
        self.preference = host.traits.preference  # The key that its settings rank by.
        self._conditions = uuid.uuid4().hex

    @collective
    def score(self, weights: Weights, split: str = 'val') -> Metrics:
        """Score the weights, and give every rank the numbers of rank 0."""
        self.select(split)
        scores = self.evaluator.score(Candidate(SEARCH_PREFIX, weights, Role.FINAL))
        return on_rank_zero(lambda: scalars(scores))

    def select(self, split: str) -> None:
        """Have the host's next passes run on that split."""

    def examples(self, key: str) -> Tensor | None:
        """Return each example's value in the latest score of `key`, if that is their mean."""
        return None

    def split_setup(self, split: str) -> ValidationSetup:
        """Describe what that split measures, as far as is known."""
        return ValidationSetup()

    def only_formats(self, split: str) -> bool:
        """Tell whether that split's predictions are written out, and not scored."""
        return False

    def why_not_test(self) -> str | None:
        """Say why no test split can give an independent score. It is None if one can."""
        return 'there is no test split'

    def conditions(self, is_refreshed: bool) -> str:
        """Hash all that a score depends on, so that a stored one is reused while this is equal.

        Nothing tells that of a function, so by default no stored score is reused.
        """
        return self._conditions

    @collective
    def batches_to_refresh(self) -> int:
        """Count the batches for a BatchNorm refresh; 0 if there can be none."""
        return self.evaluator.useful_refresh_batches()

    @collective
    def statistics(
        self, weights: Weights, batches: int, step: int, epoch: int | None
    ) -> Mapping[str, Tensor]:
        """Estimate BatchNorm's statistics on the training data as it was in that epoch."""
        return self.evaluator.with_new_statistics(weights, batches, step).tensors

    def load_folder(self, folder: Path) -> Weights:
        """Open a model's folder whose keys are not those of the model."""
        return self.host.load(folder)

    def read_record(self, work_dir: Path) -> RunRecord:
        """Read what is known of a work dir, whichever trainer wrote it."""
        return read_whole_record(work_dir)
