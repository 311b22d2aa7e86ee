"""A run's scores and its verdict, as tables, a plot or plain data."""

from __future__ import annotations

import math
import os
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from mmavg.errors import InputError
from mmavg.files import is_remote
from mmavg.offline.plots import Mark, plot_run
from mmavg.offline.progress import say
from mmavg.record.importing import load_record
from mmavg.record.logs import read_log
from mmavg.record.metrics import Criterion, Wanted
from mmavg.record.rows import PLAIN, RECORD_NAME, RunRecord, Start
from mmavg.record.verdict import NO_WISH, Verdict, format_verdict, name_of, verdict
from mmavg.tables import format_table

PLOT_NAME = 'swa_report.png'
NO_SCORES = (
    f'has no validation scores: no {RECORD_NAME}, which `mmavg train` and the hooks keep, and none '
    'in */vis_data/scalars.json, which LocalVisBackend writes. `mmavg search` can score its files.'
)
_HISTORY_ROWS = 24


@dataclass(frozen=True)
class Report:
    record: RunRecord
    verdict: Verdict

    @classmethod
    def of(cls, folder: Path, wanted: Wanted = NO_WISH) -> Report:
        record = load_record(folder)
        result = verdict(record, wanted)
        if result.criterion is None and not (folder / RECORD_NAME).is_file():
            raise InputError(f'{folder} {NO_SCORES}')
        return cls(record, result)

    def as_json(self) -> dict[str, object]:
        criterion, file = self.verdict.criterion, self.verdict.deploy
        deploy = None
        if criterion and file:
            deploy = dict(path=self.record.locate(file), score=criterion.score(file.metrics))
            deploy.update(weights=file.weights, step=file.step)
        validations = [
            {
                **{name: getattr(row, name) for name in ('step', 'epoch', 'iteration', 'weights')},
                'method': row.label or None,
                'score': criterion and criterion.score(row.metrics),
                'metrics': {k: v if math.isfinite(v) else None for k, v in row.metrics.items()},
            }
            for row in self.record.history()
        ]
        key, rule = (criterion.key, criterion.rule) if criterion else (None, None)
        return {'key': key, 'rule': rule, 'deploy': deploy, 'validations': validations}

    def _curves(self, criterion: Criterion) -> dict[str, dict[int, float]]:
        """By weights, the plain ones first."""
        curves: dict[str, dict[int, float]] = defaultdict(dict)
        for row in self.record.history():
            if not row.closing and (score := criterion.score(row.metrics)) is not None:
                curves[row.weights][row.step] = score
        return dict(sorted(curves.items(), key=lambda item: item[0] not in PLAIN))

    def as_text(self) -> str:
        criterion, start = self.verdict.criterion, self.record.latest
        closing = format_verdict(self.record, self.verdict)
        if criterion is None or start is None or not (curves := self._curves(criterion)):
            return closing
        steps = sorted({step for curve in curves.values() for step in curve})
        shown = steps[:: -((len(steps) - 1) // _HISTORY_ROWS + 1)][::-1]
        history = format_table(
            [start.unit.title(), *curves],
            [[step, *(curve.get(step) for curve in curves.values())] for step in shown],
        )
        return (
            f'{criterion.key} at {len(shown)} of {len(steps)} validations\n{history}\n\n{closing}'
        )

    def plot(self, path: Path) -> bool:
        """False if there is nothing to draw."""
        criterion, start, file = self.verdict.criterion, self.record.latest, self.verdict.deploy
        if criterion is None or start is None or not (curves := self._curves(criterion)):
            return False
        names = {row.weights: name_of(row) for row in self.record.history() if not row.closing}
        mark = None
        if file is not None and file.metrics:
            step = file.step or max(max(curve) for curve in curves.values())
            mark = Mark(f'Deploy: {os.path.basename(file.path)}', step, file.metrics[criterion.key])
        named = {names[weights]: curve for weights, curve in curves.items()}
        plot_run(named, learning_rates(self.record, start), mark, criterion, start.unit, path)
        return True


def learning_rates(record: RunRecord, start: Start) -> list[tuple[float, float]]:
    """By step, from the logs of a start and of those that it goes on from."""
    parent = record.starts.get(start.parent or '')
    earlier = (
        [each for each in learning_rates(record, parent) if each[0] <= start.step] if parent else []
    )
    rows = [row for row in read_log(record.folder / start.log).progress if row.rate is not None]
    if start.unit == 'iteration':
        positions = [float(row.iteration) for row in rows]
    elif all(row.epoch for row in rows):  # The log omits the epoch length.
        totals = Counter(row.epoch for row in rows)
        seen: Counter[int] = Counter()
        positions = []
        for epoch in (row.epoch or 0 for row in rows):
            seen[epoch] += 1
            positions.append(epoch - 1 + seen[epoch] / totals[epoch])
    else:
        last = max((row.step for row in record.history(start)), default=1)
        positions = [row.iteration * last / rows[-1].iteration for row in rows]
    return [*earlier, *((x, row.rate or 0) for x, row in zip(positions, rows))]


def file_to_use(target: str | Path) -> str:
    """A checkpoint as it is, and for a work dir the file that its verdict names."""
    folder = Path(target).expanduser()
    if is_remote(target) or not folder.is_dir() or any(folder.glob('rank0.pth')):
        return str(target)
    record = load_record(folder)
    result = verdict(record)
    if result.criterion and (file := result.deploy):
        score = f'{result.criterion.key} {result.criterion.score(file.metrics):.4f}'
        say(f'The best file in {target} is {record.locate(file)}: {name_of(file)}, with {score}.')
    elif file := result.unscored:
        say(
            f'{target} has no scored file, so nothing was compared. Its latest is '
            f'{record.locate(file)}.'
        )
    else:
        raise InputError(f'{target} has no checkpoint. Give the work dir of a run, or a file.')
    return record.locate(file)
