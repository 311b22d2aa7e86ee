"""What a command scores with: an MMEngine config, a `Scorer` or a Hugging Face Trainer."""

from __future__ import annotations

import os
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Callable, ContextManager, Mapping, Sequence

import torch
from torch import Tensor, nn

from mmavg.averaging.weights import FileWeights, Weights
from mmavg.checkpoint.model_folders import split_parts
from mmavg.commands.sources import Source
from mmavg.integrations.huggingface.host import FolderWeights, TrainerHost
from mmavg.training.scoring import ScoringHost
from mmavg.training.settings import Settings
from mmavg.utils.errors import InputError, require
from mmavg.utils.modules import unwrap, without_wrappers
from mmavg.utils.patching import replaced
from mmavg.utils.sharding import is_a
from mmavg.utils.text import notices
from mmavg.workdir.importer import complete
from mmavg.workdir.importer.other_trainers import complete_from_trainer
from mmavg.workdir.metrics import Metrics
from mmavg.workdir.record import RunRecord, read_record, upgraded
from mmavg.workdir.rows import Row

Evaluate = Callable[[Any], Mapping[str, Any]]


@dataclass(frozen=True)
class Scorer:
    """A model and a way to score it, for `search` and `compare` on any trainer's checkpoints.

    For example::

        scorer = Scorer(model, lambda model: {'accuracy': model(x).argmax(1) == y})
        print(search(scorer, 'run'))

    The model must have the checkpoints' keys, so in Lightning it is the `LightningModule`.

    Args:
        model: Each candidate is put into it, and it gets its own weights back.
        evaluate: Takes the model, in eval mode, and returns scores such as `{'accuracy': 0.91}`. A
            score may be one value for each example. Their mean then counts, and `compare` gives an
            interval.
        test: Likewise for a test split, which takes no part in the choice.
        refresh: Takes the model and runs some training batches forward, for BatchNorm.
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


class _FunctionHost(ScoringHost):
    """It scores with one function for each split, which may give a value for each example."""

    def _set_up(self, splits: Mapping[str, Callable[[], Any] | None]) -> None:
        self.logger = notices
        self._splits, self._split = splits, 'val'
        self._examples: dict[str, Tensor] = {}

    def _means(self, *model: object) -> object:
        evaluate = self._splits[self._split]
        found = evaluate() if evaluate else None
        if not isinstance(found, Mapping):
            return found
        rows = {key: _of_each_example(value) for key, value in found.items()}
        self._examples = {key: values for key, values in rows.items() if values is not None}
        return {**found, **{key: each.mean().item() for key, each in self._examples.items()}}

    def score(self, weights: Weights, split: str = 'val') -> Metrics:
        with replaced(self, '_split', split):
            return super().score(weights)

    def examples(self, key: str) -> Tensor | None:
        return self._examples.get(key)

    def why_not_test(self) -> str | None:
        return None if self._splits['test'] else 'no test split was given'

    def read_record(self, work_dir: Path) -> tuple[RunRecord, list[Row]]:
        record = read_record(work_dir)
        found = [] if complete_from_trainer(record) else complete(record)
        return upgraded(record), found


def _of_each_example(value: Any) -> Tensor | None:
    try:
        values = torch.as_tensor(value, dtype=torch.float64).detach().cpu().squeeze()
    except (TypeError, ValueError, RuntimeError):
        return None
    return values if values.dim() == 1 and len(values) else None


class _ScorerHost(_FunctionHost):
    def __init__(self, scorer: Scorer) -> None:
        super().__init__(scorer.model, self._means, scorer.refresh)  # type: ignore[arg-type]
        model, evaluate, test = scorer.model, scorer.evaluate, scorer.test
        self._set_up({'val': lambda: evaluate(model), 'test': test and (lambda: test(model))})

    def score(self, weights: Weights, split: str = 'val') -> Metrics:
        with torch.no_grad():
            return super().score(weights, split)

    def load(self, path: Path) -> Weights:
        return FolderWeights(None, path)


class _TrainerScorer(TrainerHost, _FunctionHost):
    def __init__(self, trainer: Any, test_dataset: object) -> None:
        super().__init__(trainer, self._means, Settings())
        if not self.can_validate:
            raise InputError('The trainer has no eval_dataset to score on. Give it one.')
        test = None if test_dataset is None else lambda: trainer.evaluate(test_dataset)
        self._set_up({'val': trainer.evaluate, 'test': test})


def host_for(
    subject: Any,
    cfg_options: Mapping[str, object] | None,
    trust: bool,
    splits: Sequence[str],
    test_dataset: object = None,
) -> ContextManager[ScoringHost]:
    """It checks at once that there is the first of `splits`, and builds a model only on entry."""
    is_trainer = is_a(subject, 'Trainer') and hasattr(subject, 'callback_handler')
    if test_dataset is not None and not is_trainer:
        raise InputError('test_dataset is for a Trainer. A Scorer has test, and a config its own.')
    if isinstance(subject, (str, os.PathLike)) or is_a(subject, 'Config'):
        require('mmengine', 'Scoring with a config')
        from mmavg.integrations.mmengine.scoring import config_for, open_host, require_split

        require_split(cfg := config_for(subject, cfg_options), splits[0])
        return open_host(cfg, trust, splits)
    if not (is_trainer or isinstance(subject, Scorer)):
        raise InputError(
            f'Cannot score with a {type(subject).__name__}. Give an MMEngine config, a Hugging '
            'Face Trainer, or mmavg.Scorer(model, evaluate).'
        )
    if cfg_options:
        raise InputError('cfg_options are for an MMEngine config. Leave them out.')
    host = _TrainerScorer(subject, test_dataset) if is_trainer else _ScorerHost(subject)
    host.check()
    if splits[0] == 'test' and host.why_not_test():
        raise InputError("split='test' needs a Scorer's test, or a Trainer's test_dataset.")
    return nullcontext(host)


@dataclass(frozen=True)
class _ThroughAFolder:
    """Weights under a folder's keys, which only the host's way to load a folder can place."""

    source: Source
    host: ScoringHost

    def copy_to(self, model: nn.Module) -> None:
        with TemporaryDirectory() as name:
            self.source.save(folder := Path(name, 'candidate'), folder, {})
            self.host.load(folder).copy_to(model)


def weights_for(host: ScoringHost, source: Source, name: object) -> Weights:
    """Of a folder with several models, the one that fits the host's."""
    if source.folder is None:
        return FileWeights(source.weights, name)
    keys = set(map(without_wrappers, unwrap(host.model).state_dict()))
    parts = split_parts(source.weights)
    fitting = [parts[part] for part in sorted(parts, key=len) if parts[part].keys() <= keys]
    return FileWeights(fitting[0], name) if fitting else _ThroughAFolder(source, host)
