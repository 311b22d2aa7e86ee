"""Finding the average of a run's checkpoints that scores best on the validation set."""

from __future__ import annotations

import hashlib
import json
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable

from mmengine.config import Config

from mmavg.checkpoint.format import write_averaged
from mmavg.checkpoint.layouts import STOCK_EMA_KEY
from mmavg.checkpoint.reading import DamagedFileError, read_checkpoint
from mmavg.errors import InputError, check_int
from mmavg.files import atomic_write
from mmavg.offline.average import Average, NonFiniteError, Weights, read_raw_weights
from mmavg.offline.candidates import Candidate, explore
from mmavg.offline.logs import read_log
from mmavg.offline.plots import plot_search
from mmavg.offline.scorer import Scorer, open_scorer
from mmavg.offline.selection import checkpoints_in
from mmavg.ranks import on_rank_zero
from mmavg.scoring.metrics import Criterion, choose_criterion
from mmavg.scoring.standings import format_table
from mmavg.version import FORMAT, check_format

BEST_NAME, JSON_NAME, PLOT_NAME = 'swa_search_best.pth', 'swa_search.json', 'swa_search.png'


@dataclass
class Search:
    cfg: Config
    folder: Path
    out_dir: Path
    budget: int
    metric: str = 'auto'
    rule: str | None = None
    update_bn: int = 0
    trust: bool = False
    say: Callable[[str], None] = print

    _results: dict[Candidate, dict[str, float]] = field(default_factory=dict, init=False)
    _mapped: dict[Path, Weights] = field(default_factory=dict, init=False)
    _criterion: Criterion | None = field(default=None, init=False)

    def run(self) -> str:
        """Write the winner, the JSON file and the plot, and return the closing text."""
        check_int('--budget', self.budget, 1)
        check_int('--update-bn', self.update_bn, 0)
        if not self.cfg.get('val_dataloader'):
            raise InputError('The config has no val_dataloader, and a search scores on it.')
        paths = self._usable_checkpoints()
        self._known = on_rank_zero(self._earlier_scores)
        has_stock_ema = STOCK_EMA_KEY in read_checkpoint(paths[-1], trust=self.trust, lazy=True)
        with open_scorer(self.cfg) as scorer:
            logged = self._logged_merits()
            explore(paths, logged, has_stock_ema, self.budget, lambda c: self._merit(c, scorer))
            criterion = self._criterion
            if criterion is None:
                raise InputError('The evaluator returned no metrics for any candidate.')
            scores = {each: criterion.score(metrics) for each, metrics in self._results.items()}
            ranked = sorted(scores, key=lambda each: criterion.merit(scores[each]), reverse=True)
            winner = self._build(ranked[0], scorer)
            winner.info['metrics'] = self._results[ranked[0]]
            on_rank_zero(lambda: write_averaged(winner.as_checkpoint(), self.out_dir / BEST_NAME))
            no_test = scorer.why_not_test()
            test = None if no_test else scorer.score(winner, 'test')
        outcome = {'name': ranked[0].name, 'file': BEST_NAME, 'val': winner.info['metrics']}
        self._record({**outcome, 'selected_on': 'val', 'test': test})
        on_rank_zero(lambda: plot_search(scores, ranked[0], criterion, self.out_dir / PLOT_NAME))

        rows = [(each.name, len(each.paths), scores[each]) for each in ranked]
        if test is None:
            independent = f'There is no independent score, since {no_test}.'
        else:
            independent = f'On the test split it has {_format(criterion.score(test))}.'
        return (
            f'{format_table(["Candidate", "Files", f"Validation {criterion.key}"], rows)}\n'
            f'Winner: {ranked[0].name}, with {_format(scores[ranked[0]])}. That score was selected '
            f'on the validation data, so it is optimistic. {independent}\n'
            f'Deploy: {self.out_dir / BEST_NAME}\n'
            f'Beside it: {JSON_NAME} and {PLOT_NAME}'
        )

    def _usable_checkpoints(self) -> list[Path]:
        self.say(f'Checking the checkpoints in {self.folder}')
        paths = []
        for path in on_rank_zero(lambda: checkpoints_in(self.folder)):
            try:
                self._read(path)
                paths.append(path)
            except (DamagedFileError, NonFiniteError) as error:
                self.say(f'Left out: {error}')
        if len(paths) < 2:
            raise InputError(
                f'A search needs 2 or more checkpoints, and {self.folder} has {len(paths)}. '
                'Train with a higher max_keep_ckpts in CheckpointHook.'
            )
        return paths

    def _read(self, path: Path) -> Weights:
        """Unpickling is slow, so mapped files stay open. The system can drop their pages."""
        weights = self._mapped.get(path) or read_raw_weights(path, self.trust)
        if zipfile.is_zipfile(path):
            self._mapped[path] = weights
        return weights

    def _logged_merits(self) -> dict[int, float]:
        try:
            log = read_log(self.folder)
            criterion = log.criterion(self.metric, self.rule)
        except InputError:  # The logs only say which checkpoints to try first.
            return {}
        return {step: criterion.merit(score) for step, score in log.curve(criterion).items()}

    def _build(self, candidate: Candidate, scorer: Scorer) -> Average:
        average = candidate.build(self._read, self.trust)
        if self.update_bn and len(candidate.paths) > 1:
            scorer.refresh(average, self.update_bn)
        return average

    def _merit(self, candidate: Candidate, scorer: Scorer) -> float:
        key = on_rank_zero(lambda: self._fingerprint(candidate))
        remark = ' (scored earlier)' if key in self._known else ''
        if key not in self._known:
            self._known[key] = scorer.score(self._build(candidate, scorer))
        metrics = self._results[candidate] = self._known[key]
        self._record(winner=None)
        if self._criterion is None and metrics:
            options = ('--metric', '--rule')
            self._criterion = choose_criterion(metrics, self.metric, self.rule, options)
        criterion = self._criterion or Criterion('', 'greater')
        score = criterion.score(metrics)
        count = f'[{len(self._results)} of at most {self.budget}]'
        self.say(f'{count} {candidate.name}: {_format(score)}{remark}')
        return criterion.merit(score)

    def _fingerprint(self, candidate: Candidate) -> str:
        """Changes with anything that could change the candidate's score."""
        parts = ['model', 'val_dataloader', 'val_evaluator', 'val_cfg']
        parts += ['train_dataloader', 'randomness'] if self.update_bn else []
        files = [(each.name, each.stat().st_size, each.stat().st_mtime) for each in candidate.paths]
        facts = ([self.cfg.get(part) for part in parts], self.update_bn, candidate.name, files)
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]

    def _earlier_scores(self) -> dict[str, dict[str, float]]:
        path = self.out_dir / JSON_NAME
        try:
            earlier = json.loads(path.read_text(encoding='utf-8-sig'))
        except (FileNotFoundError, ValueError):
            return {}
        check_format(earlier.get('format'), str(path))
        return earlier['cache']

    def _record(self, winner: dict[str, Any] | None) -> None:
        content = {
            'format': FORMAT,
            'metric': self._criterion and vars(self._criterion),
            'winner': winner,
            'candidates': [
                {
                    'name': each.name,
                    'kind': each.kind,
                    'window': each.window,
                    'sources': [path.name for path in each.paths],
                    'val': metrics,
                }
                for each, metrics in self._results.items()
            ],
            'cache': self._known,
        }

        def write() -> None:
            with atomic_write(self.out_dir / JSON_NAME) as stream:
                stream.write(json.dumps(content, indent=1).encode())

        on_rank_zero(write)


def _format(score: float | None) -> str:
    return 'no score' if score is None else f'{score:.4f}'
