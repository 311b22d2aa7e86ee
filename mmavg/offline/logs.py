"""A run's validation scores and learning rates, from the scalars.json of each of its starts."""

from __future__ import annotations

import json
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator, NamedTuple

from mmavg.errors import InputError
from mmavg.scoring.metrics import Criterion, choose_criterion, prefixed

_NOT_METRICS = ('step', 'time', 'data_time')


class _Record(NamedTuple):
    values: dict[str, Any]
    # The latest training record of the same start; for a training record, itself.
    training: dict[str, Any]

    @property
    def is_validation(self) -> bool:
        return self.values is not self.training

    @property
    def iteration(self) -> int:
        return self.training.get('iter', 0)


@dataclass
class RunLog:
    unit: str
    validations: dict[int, dict[str, float]]
    learning_rates: list[tuple[float, float]]
    prefixes: list[str]

    def criterion(self, metric: str, rule: str | None) -> Criterion:
        """Chosen among the plain keys, which an average's keys also show."""
        keys = {key: 0.0 for scores in self.validations.values() for key in scores}
        averaged = {prefixed(key, prefix) for key in keys for prefix in self.prefixes}
        plain = {key: 0.0 for key in keys if key not in averaged}
        return choose_criterion(plain, metric, rule, ('--metric', '--rule'))

    def curve(self, criterion: Criterion, prefix: str = '') -> dict[int, float]:
        of_prefix = Criterion(prefixed(criterion.key, prefix), criterion.rule)
        scores = {step: of_prefix.score(each) for step, each in sorted(self.validations.items())}
        return {step: score for step, score in scores.items() if score is not None}


def read_log(folder: Path) -> RunLog:
    records: list[_Record] = []
    for path in sorted(folder.glob('*/vis_data/scalars.json')):
        records = _continued(records, list(_read_records(path)))
    validations = [record for record in records if record.is_validation]
    if not validations:
        raise InputError(
            f'{folder} has no validation scores in */vis_data/scalars.json. Give the work dir of '
            'a run that has validated, with LocalVisBackend among its visualizer backends.'
        )
    by_epoch = _counts_epochs(validations, folder)
    scores = {
        # An iteration-based loop with the default LoggerHook logs every validation at step 0.
        record.values['step'] or record.iteration: {
            key: value for key, value in record.values.items() if key not in _NOT_METRICS
        }
        for record in validations
    }
    training = [record.values for record in records if not record.is_validation]
    positions = _epochs(training, validations[-1]) if by_epoch else [r['iter'] for r in training]
    rates = [(x, rate) for x, each in zip(positions, training) if (rate := _rate(each)) is not None]
    return RunLog('epoch' if by_epoch else 'iteration', scores, rates, _prefixes(folder))


def _read_records(path: Path) -> Iterator[_Record]:
    training: dict[str, Any] = {}
    for line in path.read_text(encoding='utf-8-sig').splitlines():
        try:
            logged = json.loads(line)
        except json.JSONDecodeError:  # A kill leaves half a line.
            continue
        values = {re.sub('^(train|val)/', '', key): value for key, value in logged.items()}
        if 'iter' in values:
            training = values
            yield _Record(values, values)
        elif values.keys() - set(_NOT_METRICS) and (values.get('step') or training):
            yield _Record(values, training)


def _continued(earlier: list[_Record], later: list[_Record]) -> list[_Record]:
    """A start replaces what was logged beyond the point that it began from, once it validates."""
    if not any(record.is_validation for record in later):
        reached = max((record.iteration for record in earlier), default=0)
        return earlier + [record for record in later if record.iteration > reached]
    first = next((record.iteration for record in later if record.training), None)
    return [record for record in earlier if first is None or record.iteration < first] + later


def _counts_epochs(validations: list[_Record], folder: Path) -> bool:
    for record in validations:
        if record.training:
            step = record.values['step']
            return step == record.training.get('epoch') or 0 < step < record.iteration
    return not any(folder.glob('iter_*.pth'))


def _epochs(training: list[dict[str, Any]], last_validation: _Record) -> list[float]:
    """Where the training records lie on an axis of epochs. The log omits the epoch length."""
    if not all('epoch' in record for record in training):
        per_iteration = last_validation.values['step'] / max(1, last_validation.iteration)
        return [record['iter'] * per_iteration for record in training]
    totals = Counter(record['epoch'] for record in training)
    seen: Counter[int] = Counter()
    positions = []
    for epoch in (record['epoch'] for record in training):
        seen[epoch] += 1
        positions.append(epoch - 1 + seen[epoch] / totals[epoch])
    return positions


def _rate(record: dict[str, Any]) -> float | None:
    # `lr` is the first parameter group's, which may have a multiplier.
    return record.get('base_lr', next((v for key, v in record.items() if key.endswith('lr')), None))


def _prefixes(folder: Path) -> list[str]:
    """From the text logs, since the files may be gone, and the files, since logs may be quiet."""
    found = []
    for path in sorted(folder.glob('*/*.log')):
        text = path.read_text(encoding='utf-8', errors='replace')
        found += re.findall(r'Validating the (\S+) average', text)
    for path in sorted(folder.glob('*.pth')):
        found += re.findall(r'^(\w.*)(?:best|model_\d+)\.pth$', path.name)
    return list(dict.fromkeys(found))
