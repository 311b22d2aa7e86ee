"""The table that ends a training run."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, Sequence

from mmengine.runner import Runner

from mmavg.averaging.methods import format_method
from mmavg.hooks import run_facts
from mmavg.scoring.metrics import Criterion
from mmavg.scoring.standings import Standing, format_standings

if TYPE_CHECKING:
    from mmavg.hooks.base import AveragingHook


def closing_table(runner: Runner, hooks: Sequence[AveragingHook]) -> str:
    """All rows are by the first scoring hook's metric, so that they can be compared."""
    evaluators = [hook.eval_hook for hook in hooks if hook.eval_hook is not None]
    plain = next((each.plain_best for each in evaluators if each.plain_best), None)
    criterion = next((each.criterion for each in evaluators if each.criterion), None)
    standings = []
    if plain is not None:
        criterion = Criterion(plain['key'], plain['rule'])
        name = f'plain ({run_facts.plain_weights_name(runner)})'
        standings.append(Standing(name, plain['score'], plain['step'], _plain_file(runner, plain)))
    for hook in hooks:
        files = hook._files
        info = files.best or files.latest
        if info is None:
            standings.append(Standing(hook.prefix, None, None, None))
            continue
        path = files.best_path if files.best else files.model_path(info['step'])
        score = criterion.score(info['metrics']) if criterion else None
        name = f'{hook.prefix} {format_method(info["method"])}'
        standings.append(Standing(name, score, info['step'], str(path)))
    unit = run_facts.unit_name(run_facts.counts_epochs(runner))
    return 'Weight averaging results\n' + format_standings(standings, criterion, unit)


def _plain_file(runner: Runner, best: dict[str, Any]) -> str | None:
    for saver in run_facts.checkpoint_hooks(runner):
        if saver.by_epoch == run_facts.counts_epochs(runner):
            name = saver.filename_tmpl.format(best['step'])
            for candidate in (f'best_{best["key"]}_{name}'.replace('/', '_'), name):
                path = os.path.join(saver.out_dir or runner.work_dir, candidate)
                if os.path.isfile(path):
                    return path
    return None
