"""What a command scores with: an MMEngine config, a `Scorer` or a Hugging Face Trainer."""

from __future__ import annotations

import os
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import AbstractSet, Any, Callable, ContextManager, Mapping, Sequence

import torch
from torch import Tensor, nn

from mmavg.averaging.weights import FileWeights, Weights
from mmavg.checkpoint.model_folders import part_for
from mmavg.commands.sources import Source
from mmavg.integrations.huggingface.host import TrainerHost
from mmavg.training.folder_weights import FolderWeights, base_of_adapter
from mmavg.training.host import Host, values_of_examples, with_means
from mmavg.training.scoring import Scoring
from mmavg.training.settings import Settings
from mmavg.utils.errors import InputError, require
from mmavg.utils.modules import unwrap, without_wrappers
from mmavg.utils.sharding import is_a
from mmavg.utils.text import notices
from mmavg.workdir.metrics import Metrics

Evaluate = Callable[[Any], Mapping[str, Any]]


@dataclass(frozen=True)
class Scorer:
    """A model and a way to score it, for `search` and `compare` on any trainer's checkpoints.

    The model must have the checkpoints' keys, so in Lightning it is the `LightningModule`.

    Args:
        model: Each candidate is put into it, and it gets its own weights back.
        evaluate: Takes the model, in eval mode, and returns scores such as `{'accuracy': 0.91}`. A
            score may be one value for each example. Their mean then counts, and `compare` gives an
            interval.
        test: Likewise for a test split, which takes no part in the choice.
        refresh: Takes the model and runs some training batches forward, for BatchNorm.

    Examples:
        >>> scorer = mmavg.Scorer(model, evaluate)
        >>> torch.save(model.state_dict(), 'before.pth')
        >>> train_step(model, next(iter(loader)))
        >>> torch.save(model.state_dict(), 'after.pth')
        >>> mmavg.compare(scorer, 'before.pth', 'after.pth').key
        'loss'
    """

    model: nn.Module
    evaluate: Evaluate
    test: Evaluate | None = None
    refresh: Callable[[Any], object] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise InputError(f'model must be a torch.nn.Module, not {type(self.model).__name__}.')
        for name in ('evaluate', 'test', 'refresh'):
            function = getattr(self, name)
            if not callable(function) and (function is not None or name == 'evaluate'):
                raise InputError(f'{name} must be a function of the model, not {function!r}.')


class _FunctionScoring(Scoring):
    """Scores with one function for each split, which may give a value for each example.

    `make_host` gets the function that its host is to evaluate with.
    """

    def __init__(
        self,
        make_host: Callable[[Callable[..., Any]], Host],
        val: Callable[[], Any],
        test: Callable[[], Any] | None,
    ) -> None:
        super().__init__(make_host(self._evaluate))
        self.host.logger = notices
        self._functions = {'val': val, 'test': test}
        self._split = 'val'
        self._examples: dict[str, Tensor] = {}

    def _evaluate(self, *model: object) -> object:
        """Call the split's function, and put their mean in place of the examples' values."""
        function = self._functions[self._split]
        found = function() if function else None
        if not isinstance(found, Mapping):
            return found
        self._examples = values_of_examples(found)
        return with_means(found)

    def select(self, split: str) -> None:
        """Have the next passes call that split's function."""
        self._split = split

    def examples(self, key: str) -> Tensor | None:
        """Return each example's value in the latest score of `key`, if the function gave them."""
        return self._examples.get(key)

    def why_not_test(self) -> str | None:
        """Say that no test split was given, unless one was."""
        return None if self._functions['test'] else 'no test split was given'


class _ScorerScoring(_FunctionScoring):
    """Scores with the functions of a `Scorer`."""

    def __init__(self, scorer: Scorer) -> None:
        model, test = scorer.model, scorer.test
        super().__init__(
            lambda evaluate: Host(model, evaluate, scorer.refresh),
            val=partial(scorer.evaluate, model),
            test=None if test is None else partial(test, model),
        )

    def score(self, weights: Weights, split: str = 'val') -> Metrics:
        """Score the weights without gradients."""
        with torch.no_grad():
            return super().score(weights, split)

    def load_folder(self, folder: Path) -> Weights:
        """Open a model's folder without a Trainer."""
        return FolderWeights(folder)


def _trainer_scoring(trainer: Any, test_dataset: object) -> Scoring:
    """Score with a Hugging Face Trainer's own `evaluate`."""
    scoring = _FunctionScoring(
        lambda evaluate: TrainerHost(trainer, evaluate, Settings()),
        val=trainer.evaluate,
        test=None if test_dataset is None else partial(trainer.evaluate, test_dataset),
    )
    if not scoring.host.can_validate():
        raise InputError('The trainer has no eval_dataset to score on. Give it one.')
    return scoring


def scoring_with(
    subject: Any,
    cfg_options: Mapping[str, object] | None,
    trust: bool,
    splits: Sequence[str],
    test_dataset: object = None,
) -> ContextManager[Scoring]:
    """Prepare to score with a config, a `Scorer` or a Trainer.

    It checks at once that there is the first of `splits`, and builds a model only on entry.
    """
    is_trainer = is_a(subject, 'Trainer') and hasattr(subject, 'callback_handler')
    if test_dataset is not None and not is_trainer:
        raise InputError('test_dataset is for a Trainer. A Scorer has test, and a config its own.')
    if isinstance(subject, (str, os.PathLike)) or is_a(subject, 'Config'):
        require('mmengine', 'Scoring with a config')
        from mmavg.integrations.mmengine.scoring import config_for, open_scoring, require_split

        require_split(cfg := config_for(subject, cfg_options), splits[0])
        return open_scoring(cfg, trust, splits)
    if not (is_trainer or isinstance(subject, Scorer)):
        raise InputError(
            f'Cannot score with a {type(subject).__name__}. Give an MMEngine config, a Hugging '
            'Face Trainer, or mmavg.Scorer(model, evaluate).'
        )
    if cfg_options:
        raise InputError('cfg_options are for an MMEngine config. Leave them out.')
    scoring = _trainer_scoring(subject, test_dataset) if is_trainer else _ScorerScoring(subject)
    scoring.host.check()
    if splits[0] == 'test' and scoring.why_not_test():
        raise InputError("split='test' needs a Scorer's test, or a Trainer's test_dataset.")
    return nullcontext(scoring)


@dataclass(frozen=True)
class _ThroughAFolder:
    """Weights under a folder's keys, which only the host's way to load a folder can place."""

    source: Source
    scoring: Scoring

    def copy_to(self, model: nn.Module) -> None:
        """Save the weights as a folder, and load that into the model."""
        with TemporaryDirectory() as name:
            self.source.save(folder := Path(name, 'candidate'), folder, {})
            self.scoring.load_folder(folder).copy_to(model)

    def leaves_alone(self, names: AbstractSet[str]) -> set[str]:
        """Select those of a model's names that an adapter does not write to."""
        return base_of_adapter(self.source.folder, names) if self.source.folder else set()


def weights_for(scoring: Scoring, source: Source, name: object) -> Weights:
    """Prepare a source for the scoring model. Of several models, the one that fits is taken."""
    if source.folder is None:
        return FileWeights(source.weights, name)
    keys = set(map(without_wrappers, unwrap(scoring.host.model).state_dict()))
    part = part_for(source.weights, keys)
    return FileWeights(part, name) if part else _ThroughAFolder(source, scoring)
