"""A greedy soup of several runs' best files."""

from __future__ import annotations

import hashlib
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Sequence

from mmavg.averaging.methods import Uniform
from mmavg.errors import InputError
from mmavg.offline import search_results
from mmavg.offline.average import Average, average_files, read_source
from mmavg.offline.kinship import Kinship
from mmavg.offline.offline_scorer import open_scorer, refreshed, score_quietly
from mmavg.offline.progress import Progress
from mmavg.offline.report import file_to_use
from mmavg.offline.search import SearchSettings, format_score
from mmavg.ranks import on_rank_zero
from mmavg.record.importing import wanted_by
from mmavg.record.metrics import Metrics
from mmavg.record.verdict import choose_criterion
from mmavg.scoring.picking import Trials, greedy_soup
from mmavg.tables import format_table


def soup(settings: SearchSettings, runs: Sequence[Path]) -> str:
    """Write the soup and its scores, and return the closing text."""
    paths = on_rank_zero(lambda: _ingredients(settings, runs))
    read = partial(read_source, trust=settings.trust, raw=False)
    kinship = Kinship()
    for path in paths:
        kinship.meet(path, read(path))
    progress = Progress(min(settings.budget, 2 * len(paths) - 1))
    with open_scorer(settings.cfg) as scorer:

        def build(chosen: tuple[Path, ...]) -> Average:
            average = average_files(chosen, Uniform(), read)
            is_refreshed = settings.update_bn and len(chosen) > 1
            return refreshed(scorer, average, settings.update_bn) if is_refreshed else average

        @lru_cache(maxsize=None)
        def scores_of(chosen: tuple[Path, ...]) -> Metrics:
            metrics = score_quietly(scorer, build(chosen).weights)
            progress.advance(_name(chosen))
            return metrics

        singles = [scores_of((path,)) for path in paths]
        criterion = choose_criterion(singles, settings.wanted, wanted_by(settings.cfg))
        if criterion is None:
            raise InputError('The evaluator returned no metrics for any run.')
        trials: Trials[tuple[Path, ...]] = Trials(
            settings.budget, lambda chosen: criterion.merit(scores_of(chosen))
        )
        ranked = sorted(paths, key=lambda path: trials((path,)), reverse=True)
        chosen = greedy_soup(ranked, trials)
        winner = build(chosen)
    run_id = hashlib.sha256(repr(sorted(map(Path.resolve, runs))).encode()).hexdigest()[:32]
    info = replace(winner.info, metrics=scores_of(chosen), run_id=run_id, step=None, sampled=None)
    tried = [
        {'name': _name(each), 'kind': 'soup', 'val': scores_of(each)} for each in trials.merits
    ]
    outcome = {'name': _name(chosen), 'file': search_results.BEST_NAME, 'val': info.metrics}
    content = dict(metric=vars(criterion), winner=outcome, candidates=tried, cache={})
    path = on_rank_zero(
        lambda: search_results.write_winner(settings.out_dir, replace(winner, info=info), criterion)
    )
    on_rank_zero(lambda: search_results.write_scores(settings.out_dir, content))
    rows = [(_name(each), criterion.score(scores_of(each))) for each in trials.merits]
    return (
        f'{format_table(["Candidate", f"Validation {criterion.key}"], rows)}\n'
        f'Winner: {len(chosen)} of {len(paths)} runs, with '
        f'{format_score(criterion.score(info.metrics))} '
        f'against {format_score(criterion.score(scores_of(chosen[:1])))} for the best alone. That '
        f'score was selected on the validation data, so it is optimistic.\nDeploy: {path}'
    )


def _ingredients(settings: SearchSettings, runs: Sequence[Path]) -> list[Path]:
    places = [run.resolve() for run in runs]
    if len(set(places)) < len(places):
        raise InputError('A run is given twice. Name each once.')
    if settings.out_dir.resolve() in places:
        raise InputError(f'--out-dir {settings.out_dir} is one of the runs. Choose another folder.')
    if settings.budget < len(runs):
        raise InputError(f'--budget {settings.budget} cannot score {len(runs)} runs. Raise it.')
    return [Path(file_to_use(run)) for run in runs]


def _name(chosen: Sequence[Path]) -> str:
    return ' + '.join(map(str, chosen))
