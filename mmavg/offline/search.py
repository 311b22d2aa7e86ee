"""Finding the average of a run's checkpoints that scores best on the validation set."""

from __future__ import annotations

import hashlib
import math
import os
import zipfile
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from mmengine.config import Config

from mmavg.checkpoint import layouts
from mmavg.checkpoint.reading import DamagedFileError, read_checkpoint
from mmavg.checkpoint.work_dir import SEARCH_PREFIX
from mmavg.errors import InputError, check_int
from mmavg.files import fingerprint, is_remote
from mmavg.offline import search_results
from mmavg.offline.average import Average, NonFiniteError, Source, read_source
from mmavg.offline.candidates import Candidate, explore
from mmavg.offline.offline_scorer import (
    open_scorer,
    refreshed,
    require_split,
    score_quietly,
    why_not_test,
)
from mmavg.offline.plots import plot_search
from mmavg.offline.progress import Progress, say
from mmavg.offline.rebuilding import stored_averages
from mmavg.offline.search_results import BEST_NAME, JSON_NAME, PLOT_NAME
from mmavg.offline.selection import by_score, checkpoints_in
from mmavg.ranks import on_rank_zero
from mmavg.record.importing import load_record, wanted_by
from mmavg.record.metrics import Criterion, Metrics, Wanted
from mmavg.record.rows import PLAIN, File, RunRecord, append_rows
from mmavg.record.verdict import NO_WISH, choose_criterion, format_verdict, in_words, verdict
from mmavg.scoring.picking import Trials
from mmavg.scoring.scorer import Scorer
from mmavg.scoring.weights import Saved
from mmavg.tables import format_table


@dataclass(frozen=True)
class SearchSettings:
    cfg: Config
    out_dir: Path
    budget: int = 40
    wanted: Wanted = NO_WISH
    update_bn: int = 0
    trust: bool = False

    def __post_init__(self) -> None:
        check_int('--budget', self.budget, 1)
        check_int('--update-bn', self.update_bn, 0)
        require_split(self.cfg, 'val')


def search(settings: SearchSettings, folder: Path) -> str:
    """Write the winner, the JSON file and the plot, and return the closing text."""
    record = on_rank_zero(lambda: load_record(folder))
    sources = _Sources(folder, settings.trust)
    with open_scorer(settings.cfg) as scorer:
        return _Search(settings, record, sources, scorer).run()


class _Sources:
    """A run's usable checkpoints, and the averages inside them."""

    def __init__(self, folder: Path, trust: bool) -> None:
        say(f'Checking the checkpoints in {folder}')
        self._trust = trust
        self._mapped: dict[Path, Source] = {}
        self.paths = tuple(filter(self._opens, on_rank_zero(lambda: checkpoints_in(folder))))
        self.stored = stored_averages(self.paths, trust) if self.paths else []
        if len(self.paths) < 2 and len(self.stored) < 2:
            raise InputError(
                f'A search needs 2 or more checkpoints, and {folder} has {len(self.paths)}. '
                'Train with a higher max_keep_ckpts in CheckpointHook, or with --average.'
            )
        newest = read_checkpoint(self.paths[-1], trust=trust, lazy=True)
        self.has_stock_ema = layouts.has_stock_ema(newest)

    def _opens(self, path: Path) -> bool:
        try:
            self.read(path)
        except (DamagedFileError, NonFiniteError, layouts.UnclearLayoutError) as error:
            say(f'Left out: {error}')
            return False
        return True

    def read(self, path: Path) -> Source:
        """Unpickling is slow, so mapped files stay open. The system can drop their pages."""
        source = self._mapped.get(path) or read_source(path, self._trust)
        if zipfile.is_zipfile(path):
            self._mapped[path] = source
        return source


class _Search:
    def __init__(
        self, settings: SearchSettings, record: RunRecord, sources: _Sources, scorer: Scorer
    ) -> None:
        self._settings = settings
        self._record = record
        self._sources = sources
        self._scorer = scorer
        self._configured = wanted_by(settings.cfg).over(
            record.latest.wanted if record.latest else NO_WISH
        )
        self._known = on_rank_zero(lambda: search_results.earlier_scores(settings.out_dir))
        self._results: dict[Candidate, Metrics] = {}
        self._criterion: Criterion | None = None
        self._progress = Progress(settings.budget)

    def run(self) -> str:
        settings, sources = self._settings, self._sources
        logged: list[Path] = []
        with suppress(InputError):  # The logged scores only say which checkpoints to try first.
            logged = on_rank_zero(
                lambda: by_score(sources.paths, self._record.folder, settings.wanted)
            )
        widths = list(dict.fromkeys(each.profile.sigma_rel for each in sources.stored))
        trials = Trials(settings.budget, self._merit)
        explore(sources.paths, logged, widths, sources.has_stock_ema, trials)
        criterion = self._criterion
        if criterion is None:
            raise InputError('The evaluator returned no metrics for any candidate.')
        ranked = sorted(trials.merits, key=trials.merits.__getitem__, reverse=True)
        scores = {each: criterion.score(self._results[each]) for each in ranked}
        mismatch = self._mismatch(criterion)
        winner = self._build(ranked[0])
        # Only a file with the run's id enters its verdict.
        run_id = self._record.latest.run if self._record.latest and not mismatch else 'other data'
        winner = replace(
            winner, info=replace(winner.info, metrics=self._results[ranked[0]], run_id=run_id)
        )
        closing = on_rank_zero(lambda: self._write(winner, criterion))
        no_test = why_not_test(self._scorer)
        test = None if no_test else score_quietly(self._scorer, winner.weights, 'test')
        outcome = {'name': ranked[0].name, 'file': BEST_NAME, 'val': winner.info.metrics}
        self._save_scores({**outcome, 'selected_on': 'val', 'test': test})
        on_rank_zero(
            lambda: plot_search(scores, ranked[0], criterion, settings.out_dir / PLOT_NAME)
        )

        rows = [(each.name, len(each.paths), scores[each]) for each in ranked]
        independent = f'There is no independent score, since {no_test}.'
        if test is not None:
            independent = f'On the test split it has {format_score(criterion.score(test))}.'
        return (
            f'{format_table(["Candidate", "Files", f"Validation {criterion.key}"], rows)}\n'
            f'Winner: {ranked[0].name}, with {format_score(scores[ranked[0]])}. That score was '
            f'selected on the validation data, so it is optimistic. {independent}\n'
            f'Wrote {settings.out_dir / BEST_NAME}, with {JSON_NAME} and {PLOT_NAME}.\n'
            f'{mismatch}\n{closing}'
        )

    def _mismatch(self, criterion: Criterion) -> str:
        """A warning if the run's files score differently here than they did in the run."""
        record, warning = self._record, ''
        files = [
            file
            for file in record.files
            if record.latest and file.run == record.latest.run and file.weights != SEARCH_PREFIX
            if criterion.score(file.metrics) is not None and not is_remote(file.path)
        ]
        files.sort(key=lambda file: (self._is_last_checkpoint(file), file.step or 0), reverse=True)
        # An average gets a say too: on several ranks, a raw score is not quite that of its file.
        for file in (*files[:1], *[each for each in files if each.weights not in PLAIN][:1]):
            here, there = criterion.score(self._score_again(file)), criterion.score(file.metrics)
            # Another device moves a score a little. More room would pass other data as a gain.
            if math.isclose(here or 0, there or 0, rel_tol=0.002, abs_tol=0.002):
                return ''
            warning = (
                f'{file.path} has {format_score(here)} here and {format_score(there)} in the run, '
                "so this config scores differently. The winner is left out of the run's verdict:"
            )
        return warning

    def _is_last_checkpoint(self, file: File) -> bool:
        return os.path.basename(file.path) == self._sources.paths[-1].name

    def _score_again(self, file: File) -> Metrics:
        kind = 'stock' if self._sources.has_stock_ema else 'single'
        known = self._results.get(Candidate(kind, self._sources.paths[-1:]))
        if known is not None and self._is_last_checkpoint(file):
            return known
        source = read_source(self._record.folder / file.path, self._settings.trust, raw=False)
        return score_quietly(self._scorer, Saved(source.weights, file.path))

    def _write(self, winner: Average, criterion: Criterion) -> str:
        """Write the winner, and return the run's verdict with it."""
        record, info = self._record, winner.info
        path = search_results.write_winner(self._settings.out_dir, winner, criterion)
        rows = []
        if record.latest is not None and info.run_id == record.latest.run:
            place = record.stored_path(path), fingerprint(path) or ''
            owners = record.latest.id, record.latest.run
            rows.append(
                File(*owners, SEARCH_PREFIX, info.step, *place, None, in_words(info), info.metrics)
            )
            with suppress(OSError):  # The work dir may be read-only.
                append_rows(record.folder, rows)
        record = load_record(record.folder)
        record.add(*rows)
        record = record.on_disk()
        return format_verdict(record, verdict(record, Wanted(criterion.key, criterion.rule)))

    def _build(self, candidate: Candidate) -> Average:
        settings = self._settings
        average = candidate.build(self._sources.read, self._sources.stored, settings.trust)
        if settings.update_bn and candidate.kind not in ('single', 'stock'):
            return refreshed(self._scorer, average, settings.update_bn)
        return average

    def _merit(self, candidate: Candidate) -> float:
        key = on_rank_zero(lambda: self._cache_key(candidate))
        remark = ' (scored earlier)' if key in self._known else ''
        if key not in self._known:
            self._known[key] = score_quietly(self._scorer, self._build(candidate).weights)
        metrics = self._results[candidate] = self._known[key]
        self._save_scores(winner=None)
        if self._criterion is None:
            self._criterion = choose_criterion([metrics], self._settings.wanted, self._configured)
        criterion = self._criterion or Criterion('', 'greater')
        self._progress.advance(
            f'{candidate.name}: {format_score(criterion.score(metrics))}{remark}'
        )
        return criterion.merit(metrics)

    def _cache_key(self, candidate: Candidate) -> str:
        """Changes with anything that could change the candidate's score."""
        cfg, update_bn = self._settings.cfg, self._settings.update_bn
        parts = ['model', 'val_dataloader', 'val_evaluator', 'val_cfg']
        parts += ['train_dataloader', 'randomness'] if update_bn else []
        files = [(each.name, each.stat().st_size, each.stat().st_mtime) for each in candidate.paths]
        facts = ([cfg.get(part) for part in parts], update_bn, candidate.name, files)
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]

    def _save_scores(self, winner: dict[str, object] | None) -> None:
        candidates = [
            {
                'name': each.name,
                'kind': each.kind,
                'window': each.window,
                'sources': [path.name for path in each.paths],
                'val': metrics,
            }
            for each, metrics in self._results.items()
        ]
        metric = self._criterion and vars(self._criterion)
        content = dict(metric=metric, winner=winner, candidates=candidates, cache=self._known)
        on_rank_zero(lambda: search_results.write_scores(self._settings.out_dir, content))


def format_score(score: float | None) -> str:
    return 'no score' if score is None else f'{score:.4f}'
