"""The best file that a run has, and that in words."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Iterable

from mmavg.averaging.methods import format_method
from mmavg.checkpoint.format import AveragedInfo
from mmavg.checkpoint.work_dir import SEARCH_PREFIX, best_name
from mmavg.errors import InputError
from mmavg.record.metrics import Criterion, Metrics, Wanted
from mmavg.record.rows import PLAIN, RAW, STOCK_EMA, File, RunRecord, Validation
from mmavg.tables import format_table

NO_WISH = Wanted()
PLAIN_NAMES = {RAW: 'raw weights', STOCK_EMA: "stock EMAHook's average"}


@dataclass(frozen=True)
class Verdict:
    criterion: Criterion | None  # None if nothing was scored.
    ranking: list[File]  # The files with a score, the best first.
    unscored: File | None  # The best guess without scores: the latest average, or checkpoint.

    @property
    def deploy(self) -> File | None:
        return self.ranking[0] if self.ranking else None


def verdict(record: RunRecord, wanted: Wanted = NO_WISH) -> Verdict:
    """Rank the files of a record that is `on_disk`. Every command names the first of them.

    An earlier run in the folder competes only if it scored the same model on the same data.
    """
    latest = record.latest
    if latest is None:
        return Verdict(None, [], None)
    alike = {s.id for s in record.starts.values() if s.setup and s.setup == latest.setup}
    files = [file for file in record.files if file.run == latest.run or file.start in alike]
    own = [file for file in files if file.run == latest.run]
    unscored = max(own, key=lambda f: (f.step or 0, f.weights not in PLAIN), default=None)
    scores = [row.metrics or {} for row in record.history()] + [f.metrics or {} for f in files]
    criterion = choose_criterion(scores, wanted, latest.wanted)
    if criterion is None:
        return Verdict(None, [], unscored)

    def standing(file: File) -> tuple[float, bool, bool, bool, int]:
        # A tie goes to this run, then to a file of the training, then to a name that stays.
        is_best = os.path.basename(file.path) == best_name(file.weights)
        trained = file.weights != SEARCH_PREFIX
        return (
            criterion.merit(file.metrics),
            file.run == latest.run,
            trained,
            is_best,
            file.step or 0,
        )

    scored = [file for file in files if criterion.score(file.metrics) is not None]
    return Verdict(criterion, sorted(scored, key=standing, reverse=True), unscored)


def choose_criterion(
    scores: Iterable[Metrics], asked: Wanted, configured: Wanted
) -> Criterion | None:
    keys = list({key: None for metrics in scores for key in metrics})
    if not keys:
        return None
    try:
        return asked.over(configured).resolve(keys)
    except InputError:
        if asked.key != 'auto' or configured.key == 'auto':
            raise
        return asked.resolve(keys)  # The config's key is not one that the evaluator returns.


def in_words(info: AveragedInfo) -> str:
    name = info.method['name']
    if name == 'Power':
        words = f'power EMA of width {info.method["sigma_rel"]:g}'
    elif name == 'Uniform':
        words = f'mean of {info.n_averaged} sample{"s" * (info.n_averaged != 1)}'
    elif name == 'StockEMA':
        words = PLAIN_NAMES[STOCK_EMA]
    elif name == 'Window':
        words = f'mean of the latest {min(info.method["k"], info.n_averaged)} samples'
    else:
        words = format_method(info.method)
    return words + ', BatchNorm refreshed' * bool(info.update_bn)


def name_of(row: Validation | File) -> str:
    if row.weights in PLAIN:
        return f'plain ({PLAIN_NAMES[row.weights]})'
    return f'{row.weights} {row.label}'.strip()


def best_plain(record: RunRecord, criterion: Criterion) -> Validation | None:
    rows = (row for row in record.history() if row.weights in PLAIN)
    scored = [row for row in rows if criterion.score(row.metrics) is not None]
    return max(scored, key=lambda row: criterion.merit(row.metrics), default=None)


def format_verdict(record: RunRecord, result: Verdict) -> str:
    """Each kind of weights at its best, and the file to deploy."""
    criterion, deploy, latest = result.criterion, result.deploy, record.latest
    if criterion is None or latest is None:
        guess = result.unscored and record.locate(result.unscored)
        return 'No scores, so nothing was compared.' + f' Test before deploying: {guess}' * bool(
            guess
        )
    logged = [row for row in record.history() if criterion.score(row.metrics) is not None]
    logged.sort(key=lambda row: criterion.merit(row.metrics), reverse=True)
    best: dict[str, Validation | File] = {}
    kept_first: list[Validation | File] = [*result.ranking, *logged]
    for row in kept_first:
        best.setdefault(row.weights, row)
    rows = [
        (name_of(row), criterion.score(row.metrics), row.step, getattr(row, 'path', 'not kept'))
        for row in sorted(best.values(), key=lambda row: (row.weights not in PLAIN, row.weights))
    ]
    lines = [format_table(['Weights', f'Best {criterion.key}', latest.unit.title(), 'File'], rows)]
    if logged and criterion.merit(logged[0].metrics) > criterion.merit(
        deploy.metrics if deploy else None
    ):
        lines.append(
            f'The best score, {criterion.score(logged[0].metrics):.4f}, is that of '
            f'{name_of(logged[0])} at {latest.unit} {logged[0].step}, whose file was not kept; '
            'save_best keeps it.'
        )
    if deploy is None:
        return '\n'.join([*lines, 'No scored file was kept.'])
    return '\n'.join(
        [*lines, _winner(record, deploy, criterion), f'Deploy: {record.locate(deploy)}']
    )


def _winner(record: RunRecord, deploy: File, criterion: Criterion) -> str:
    start, plain = record.starts[deploy.start], best_plain(record, criterion)
    words = PLAIN_NAMES.get(deploy.weights) or deploy.label or f'{deploy.weights} average'
    text = f'Best: the {words}'
    if deploy.step is not None:
        text += f', at {start.unit} {deploy.step}'
    if record.latest is not None and deploy.run != record.latest.run:
        text += ' of an earlier run in this folder'
    if plain is not None and deploy.weights not in PLAIN:
        gain = (deploy.metrics or {})[criterion.key] - plain.metrics[criterion.key]
        rival = 'raw model' if plain.weights == RAW else 'stock EMA'
        text += f', {gain:+.4f} against the best {rival} ({start.unit} {plain.step})'
    return f'{text}.'
