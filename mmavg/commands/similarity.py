"""Whether checkpoints are alike enough to be averaged, or to be scored under one config."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Mapping

import torch
from torch import Tensor

from mmavg.checkpoint.config_text import parse_settings
from mmavg.checkpoint.distributed import in_memory
from mmavg.checkpoint.headers import read_header
from mmavg.commands.sources import Source, tensors_of
from mmavg.utils.errors import InputError
from mmavg.utils.text import notices
from mmavg.workdir.trainers import trainer_run
from mmavg.workdir.validation_id import input_settings, test_settings

_SAMPLE = 4096  # Elements of each weight matrix.
# Independent initialisations correlate at about 0, and fine-tunes of one model at nearly 1.
_RELATED = 0.5
# What gives a model folder's tensors their meaning, though it leaves their shapes alone.
_MEANING = {
    'config.json': ('id2label',),
    'adapter_config.json': ('peft_type', 'lora_alpha', 'alpha', 'alpha_pattern', 'use_rslora'),
}


@dataclass(frozen=True)
class _Sketch:
    """The little of a file that is needed to compare it with the next."""

    path: Path
    meaning: dict[str, object]
    config_text: str
    matrices: dict[str, Tensor]

    @cached_property
    def scoring(self) -> dict[str, object]:
        """What its own config does to an input, up to the thresholds of `test_cfg`."""
        settings = parse_settings(self.config_text)
        model = {k: v for k, v in (settings.get('model') or {}).items() if k != 'test_cfg'}
        inputs = input_settings(settings.get('val_dataloader'))
        return {'validation pipelines': inputs, 'model settings': test_settings(model) or None}


class Similarity:
    """Compares each file with the one before it, and refuses a mismatch unless that is allowed.

    With `are_scored`, the files are about to be scored under one config. Their scores then show
    whether their weights are related.
    """

    def __init__(self, allow_mismatch: bool, are_scored: bool = False) -> None:
        self._allow_mismatch = allow_mismatch
        self._are_scored = are_scored
        self._previous: _Sketch | None = None
        self._causes: set[str] = set()

    def check(self, path: Path, source: Source, is_averaged: bool = True) -> None:
        """Compare a file with the one before it."""
        matrices = {
            name: in_memory(tensor).flatten()[:_SAMPLE].to(torch.float32, copy=True)
            for name, tensor in tensors_of(source.weights).items()
            if is_averaged and tensor.dim() > 1 and tensor.is_floating_point()
        }
        now = _Sketch(path, _meaning(source), str(source.meta.get('cfg') or ''), matrices)
        before, self._previous = self._previous, now
        if before is None:
            return
        pair = f'{before.path} and {path}'
        for name in _differing(before.meaning, now.meaning):
            values = ' and '.join(str(each.meaning[name])[:80] for each in (before, now))
            self._refuse(name, f'{pair} differ in their {name}: {values}.')
        unlike = _differing(before.scoring, now.scoring) if self._are_scored else []
        for name in unlike:
            self._refuse(
                name,
                f'{pair} were trained with different {name}, so one config cannot score both '
                'fairly. Give each its own, with `mmavg compare --config-b` or `mmavg test`.',
            )
        correlation = _correlation(before.matrices, matrices)
        if correlation < _RELATED and not _are_of_one_run(before.path, path):
            text = (
                f'{pair} look unrelated: their weights correlate at {correlation:.2f}. Runs that '
                'share no starting point (initialisation) do not average.'
            )
            if self._are_scored:
                self._warn('start', text)
            else:
                self._refuse('start', text)

    def _refuse(self, cause: str, text: str) -> None:
        if not self._allow_mismatch:
            raise InputError(f'{text} To go on all the same, pass --allow-mismatch.')
        self._warn(cause, text)

    def _warn(self, cause: str, text: str) -> None:
        if cause not in self._causes:
            self._causes.add(cause)
            notices.warning(text)


def _meaning(source: Source) -> dict[str, object]:
    """Collect what gives a file's tensors their meaning, such as its classes."""
    found: dict[str, object] = {'classes': source.classes or None}
    for name, keys in _MEANING.items():
        if source.folder and (path := source.folder / name).is_file():
            try:
                settings = json.loads(path.read_bytes())
            except ValueError as error:
                raise InputError(f'{path} is damaged ({error}). Restore it.') from None
            found.update({key: settings.get(key) for key in keys})
    return found


def _differing(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Return the entries that both have."""
    known = (name for name in first if None not in (first[name], second.get(name)))
    return [name for name in known if first[name] != second[name]]


def _are_of_one_run(first: Path, second: Path) -> bool:
    """Tell whether two files are of one run, whose weights a high rate may have moved far."""
    one, other = read_header(first), read_header(second)
    if first.parent == second.parent and (run := trainer_run(first.parent)):
        return {first, second} <= {each.path for each in run.saved}
    return bool({one.log, *one.run_ids} & {other.log, *other.run_ids} - {''})


def _correlation(first: dict[str, Tensor], second: dict[str, Tensor]) -> float:
    """Correlate two files' matrices, in the mean by size. Equal ones tell nothing."""
    total = count = 0.0
    for name, one in first.items():
        other = second.get(name, one)
        if one.shape == other.shape and len(one) > 1 and not torch.equal(one, other):
            correlation = torch.corrcoef(torch.stack([one, other]))[0, 1]
            if correlation.isfinite():
                total, count = total + float(correlation) * len(one), count + len(one)
    return total / count if count else 1
