"""What only a trainer knows. As it stands, `Host` scores with a function."""

from __future__ import annotations

import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from mmavg.averaging.batchnorm import refresh_batchnorm
from mmavg.averaging.isolation import private_random_streams
from mmavg.averaging.weights import FileWeights, Weights
from mmavg.checkpoint.format import save_torch, weights_file
from mmavg.checkpoint.reading import read_weights
from mmavg.utils.errors import InputError
from mmavg.utils.ranks import failing_together, on_rank_zero, rank
from mmavg.utils.sharding import check_reachable, whole_state_dict
from mmavg.utils.text import training_logger
from mmavg.workdir.folder import Position
from mmavg.workdir.metrics import AUTO, Metrics, Preference, prefixed, scalars
from mmavg.workdir.reading import read_record, recover_from_files
from mmavg.workdir.record import RunRecord
from mmavg.workdir.rows import RAW, Start
from mmavg.workdir.validation_id import ValidationSetup

# Writes a file or a folder at a path, with these entries in its meta. Rank 0 alone calls it.
Writer = Callable[[Path, Mapping[str, Any]], None]
# Enough for BatchNorm's statistics to settle, and less work than most validation passes.
REFRESH_BATCHES = 100


@dataclass(frozen=True)
class Traits:
    """The fixed facts about a trainer that the engine goes by."""

    name: str = 'Averager'  # In messages.
    option_names: tuple[str, str] = ('metric', 'rule')  # Its users' words for key and direction.
    key_remedy: str = ''  # For a key that only the trainer's own validation gives.
    preference: Preference = AUTO  # The key and the direction that the trainer was given.
    raw_tag: str = RAW  # Which weights the trainer's own validation scores.
    can_save_raw: bool = True
    keeps_checkpoints: bool = False  # Whether it never deletes or rewrites one of its own.


class Host:
    """Evaluates, refreshes, saves, loads and logs for an `Averager`.

    A trainer subclasses it, and overrides what it does in its own way. All ranks call each method
    together, unless it says otherwise. The `Averager` undoes what `evaluate` and `refresh` do to
    the model and to the random streams.

    Args:
        model: The model that is trained, in its DDP wrapper if it has one.
        evaluate: Takes the model, in eval mode, and returns scores such as `{'accuracy': 0.91}`.
        refresh: Takes the model and runs some training batches forward, for BatchNorm.
        generators: Those that `evaluate` or `refresh` draw from, or loaders that hold them.

    Examples:
        >>> class MyHost(mmavg.Host):
        ...     ending = '.pt'
        ...
        ...     def evaluate(self, weights, prefix):
        ...         return evaluate(self.model)
        >>> averager = mmavg.Averager(MyHost(model), work_dir='mine')
        >>> averager.step()
        >>> averager.finish().path
        '.../mine/..._best.pt'
    """

    ending = '.pth'  # Of its files; '' for folders.
    traits = Traits()

    def __init__(
        self,
        model: nn.Module,
        evaluate: Callable[[Any], Mapping[str, Any]] | None = None,
        refresh: Callable[[Any], object] | None = None,
        generators: Sequence[object] = (),
    ) -> None:
        self.model = model
        self.logger = training_logger()
        self._evaluate = evaluate
        self._refresh = refresh
        self._generators = generators

    def evaluate(self, weights: Weights, prefix: str) -> Mapping[str, object]:
        """Run a validation pass that the trainer does not notice. The model holds `weights`."""
        with failing_together():
            self.model.eval()
            metrics = self._evaluate(self.model) if self._evaluate else None
            if isinstance(metrics, Mapping):
                metrics = with_means(metrics)
        numbers = on_rank_zero(lambda: _checked_scores(metrics))  # Other values may not pickle.
        own = metrics if isinstance(metrics, Mapping) else {}
        return {**{str(key): value for key, value in own.items()}, **numbers}

    def can_validate(self) -> bool:
        """Tell whether `evaluate` has anything to score on."""
        return True

    def named_metric(self) -> Preference | None:
        """Return the metric that an evaluator names only once it has run, if any. On rank 0."""
        return None

    def generators(self) -> Sequence[object]:
        """List what a pass draws from beside the global streams: generators or their holders."""
        return self._generators

    def optimizers(self) -> Sequence[object]:
        """List those that a pass may change. The `Averager` adds any that step the model."""
        return ()

    @property
    def refresh_batches(self) -> int:
        """How many batches `refresh` can be asked for; 0 if it cannot refresh."""
        return 0 if self._refresh is None else 1  # The function is one call, however long.

    def refresh(self, batches: int, step: int) -> None:
        """Estimate BatchNorm's statistics anew, on training batches that depend on `step` alone."""
        with private_random_streams(self.model, (step + 7919 * rank()) % 2**31):
            refresh_batchnorm(self.model, [None], lambda _: self.run_training_batches())

    def run_training_batches(self) -> None:
        """Run some training batches forward, while `refresh` collects the statistics."""
        if self._refresh is not None:
            self._refresh(self.model)

    def writer(self) -> Writer:
        """Return a function that saves the model's present weights in the trainer's own form."""
        state_dict = whole_state_dict(self.model)
        return lambda path, meta: save_torch(weights_file(state_dict, meta), path)

    def load(self, path: Path) -> Weights:
        """Open the weights of such a file."""
        return FileWeights(read_weights(path), path)

    def mirror(self, written: Sequence[Path], removed: Sequence[Path]) -> None:
        """Repeat these changes in a remote folder, if the trainer keeps one."""

    def averaged_key(self, key: str, prefix: str) -> str:
        """Return the name under which an average's score is logged."""
        return prefixed(key, prefix)

    def log_best(self, numbers: Metrics, texts: Mapping[str, str]) -> None:
        """Tell the trainer's trackers of the best file, when the training has ended."""

    def check(self) -> None:
        """Refuse a set-up that would fail later."""
        check_reachable(self.model)

    def read_record(self, work_dir: Path) -> RunRecord:
        """Read what has happened in the work dir so far. On rank 0."""
        return read_record(work_dir, recover_from_files)

    def new_start(self, record: RunRecord, at: Position) -> Start:
        """Make the record's row for this launch. On rank 0."""
        identity = uuid.uuid4().hex
        return Start(
            id=identity,
            run=identity,
            unit=at.unit,
            setup=self.validation_setup(),
            **vars(self.traits.preference),
        )

    def validation_setup(self) -> ValidationSetup:
        """Describe what `evaluate` measures, since only equal ones compete. On rank 0."""
        return ValidationSetup()


def values_of_examples(scores: Mapping[str, Any]) -> dict[str, Tensor]:
    """Pick out the scores that have one value for each example, as vectors."""
    vectors = {}
    for key, value in scores.items():
        try:
            values = torch.as_tensor(value, dtype=torch.float64).detach().cpu().squeeze()
        except (TypeError, ValueError, RuntimeError):
            continue
        if values.dim() == 1 and len(values) > 0:
            vectors[key] = values
    return vectors


def with_means(scores: Mapping[str, Any]) -> dict[str, Any]:
    """Put their mean in place of the values of each example."""
    means = {key: values.mean().item() for key, values in values_of_examples(scores).items()}
    return {**scores, **means}


def _checked_scores(metrics: object) -> Metrics:
    """Select the numbers in what `evaluate` returned, and refuse a result without any."""
    if not isinstance(metrics, Mapping):
        raise InputError(
            f"evaluate returned {type(metrics).__name__}, not a dict such as {{'accuracy': 0.91}}."
        )
    if not (numbers := scalars(metrics)):
        found = ', '.join(f'{key} is a {type(value).__name__}' for key, value in metrics.items())
        raise InputError(
            f'evaluate returned no number ({found or "the dict is empty"}). Return at least one, '
            "as in {'accuracy': 0.91}. Without a validation set, leave evaluate out."
        )
    return numbers
