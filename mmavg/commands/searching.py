"""One search or soup: its scores, its winner, and that winner's place in a folder's verdict."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from mmavg.averaging.weights import Saved, Weights
from mmavg.checkpoint.format import ROWS_KEY
from mmavg.commands.candidates import Candidate
from mmavg.commands.combining import Average, read_source
from mmavg.commands.result import Result, for_json
from mmavg.training.search import Search
from mmavg.utils.errors import InputError
from mmavg.utils.files import atomic_write, fingerprint, is_remote
from mmavg.utils.ranks import RankZero, on_rank_zero
from mmavg.utils.text import format_difference, format_score, format_table, notices
from mmavg.utils.version import FORMAT, check_format
from mmavg.workdir.folder import (
    Position,
    RunFolder,
    known_setup,
    new_start,
    open_record,
    yardstick_for,
)
from mmavg.workdir.metrics import AUTO, Criterion, Metrics, Preference, choose_criterion
from mmavg.workdir.ranking import Best, Ranking, newest_run, rank_files
from mmavg.workdir.record import (
    ASIDE,
    RAW,
    SEARCH,
    SEARCH_PREFIX,
    UNPREFIXED,
    RunRecord,
    Start,
    best_stem,
)
from mmavg.workdir.validation_id import ValidationSetup, digest
from mmavg.workdir.wording import format_ranking

BEST_NAME, JSON_NAME, PLOT_NAME = 'swa_search_best.pth', 'swa_search.json', 'swa_search.png'


class Judge(Protocol):
    """A model and its data, on which saved weights are scored."""

    preference: Preference

    def measure(self) -> ValidationSetup: ...

    def conditions(self, is_refreshed: bool) -> str:
        """Changes with any setting that could change a score."""

    def score(self, weights: Weights, split: str = 'val') -> Metrics: ...

    def refreshed(self, average: Average, batches: int) -> Average:
        """With BatchNorm statistics from the training data."""

    def why_not_test(self) -> str | None:
        """Why the test split gives no independent score, if so."""


class Candidates(Protocol):
    paths: tuple[Path, ...]
    run_folder: Path | None  # None for a soup.
    most: int  # How many candidates it may try.

    def build(self, candidate: Candidate) -> Average: ...

    def explore(self, search: Search[Candidate]) -> None: ...

    def tag_of_its_file(self, candidate: Candidate) -> str | None:
        """Which weights the candidate is, if testing its one file gives its score."""


@dataclass(frozen=True)
class SearchSettings:
    out_dir: Path
    budget: int = 40
    asked: Preference = AUTO
    update_bn: int = 0
    trust: bool = False
    allow_mismatch: bool = False


@dataclass
class SearchResult(Result):
    key: str
    rule: str
    winner: dict[str, Any]
    candidates: list[dict[str, Any]]
    deploy: Best | None  # The verdict of the run, or of a soup's folder, with the winner in it.


def run_search(judge: Judge, sources: Candidates, settings: SearchSettings) -> SearchResult:
    return _Search(judge, sources, settings).run()


class _Search:
    def __init__(self, judge: Judge, sources: Candidates, settings: SearchSettings) -> None:
        self._judge = judge
        self._sources = sources
        self._settings = settings
        self._cache = on_rank_zero(lambda: _earlier_scores(settings.out_dir))
        self._built: dict[Candidate, Average] = {}
        self._written: Candidate | None = None
        self._mismatch = ''
        home = sources.run_folder or settings.out_dir
        on_rank_zero(lambda: settings.out_dir.mkdir(parents=True, exist_ok=True))
        record, _ = on_rank_zero(lambda: open_record(home, notices))
        own = record.latest.preference if record.latest and sources.run_folder else AUTO
        self._configured = judge.preference.over(own)
        self._start = start = self._start_in(record)
        self._folder = RankZero(lambda: RunFolder(record, start, notices, out_dir=settings.out_dir))
        self._search: Search[Candidate] = Search(
            self._folder.shared,
            SEARCH_PREFIX,
            settings.budget,
            self._score,
            self._choose,
            self._write,
        )

    def _start_in(self, record: RunRecord) -> Start:
        """A soup's yardstick rules its folder. A run's search on other data stands aside."""
        preference = self._settings.asked.over(self._configured)
        unit = record.latest.unit if record.latest else 'epoch'
        start = new_start(unit, preference, self._judge.measure(), SEARCH)
        start = replace(start, yardstick=on_rank_zero(lambda: yardstick_for(start, record)))
        if self._sources.run_folder is None:
            runs = sorted(str(path.resolve().parent) for path in self._sources.paths)
            return replace(start, run=digest(runs))
        start = replace(start, run=on_rank_zero(lambda: newest_run(record.on_disk())) or start.run)
        try:
            ruling = on_rank_zero(lambda: rank_files(record.on_disk(), self._settings.asked))
        except InputError:  # The run has no score of that key.
            ruling = Ranking(record)
        if not ruling.ranking or ruling.start is None or ruling.yardstick == start.yardstick:
            return start
        ours, training = start.measure or ValidationSetup(), ruling.start
        theirs = on_rank_zero(lambda: known_setup(record, training))
        if ours.files == theirs.files and ours.differences(theirs) == ['other annotations']:
            return start  # They were corrected in place, so the old scores are outdated.
        if differences := ours.differences(theirs):
            cause = f'This config has {" and ".join(differences)}'
        elif not (cause := self._changed_score(ruling)):
            return replace(start, yardstick=ruling.yardstick)
        self._mismatch = (
            f"{cause}, so this config scores differently. The winner is left out of the run's "
            'verdict:\n'
        )
        return replace(start, kind=ASIDE)

    def _changed_score(self, ruling: Ranking) -> str:
        """Where the run did not note what it measured, its files must score here as they did."""
        files = [f for f in ruling.ranking if f.tag != SEARCH_PREFIX and not is_remote(f.path)]
        criterion, cause = ruling.criterion, ''
        assert criterion is not None
        # An average gets a say too: on several ranks, a raw score is not quite that of its file.
        averages = [file for file in files[1:] if file.tag not in UNPREFIXED]
        for file in (*files[:1], *averages[:1]):
            path = Path(ruling.record.locate(file))
            weights = Saved(read_source(path, self._settings.trust, raw=False).weights, path)
            here, there = criterion.score(self._judge.score(weights)), criterion.score(file.metrics)
            # Another device moves a score a little. More room would pass other data as a gain.
            if math.isclose(here or 0, there or 0, rel_tol=0.002, abs_tol=0.002):
                return ''
            cause = (
                f'{path.name} has {format_score(here)} here and {format_score(there)} in the run'
            )
        return cause

    def run(self) -> SearchResult:
        search, out_dir = self._search, self._settings.out_dir
        self._sources.explore(search)
        if (criterion := search.criterion) is None:
            raise InputError('The evaluator returned no metrics for any candidate.')
        ranked = search.ranking()
        best, metrics = ranked[0], search.scores[ranked[0]]
        if self._written != best:  # An earlier search's winner is as good, and is set aside.
            self._write(best, metrics)
        if best.kind == 'runs' and not best.is_one_file:  # Or else the folder has the best run's.
            alone = next(each for each in ranked if each.is_one_file)
            self._note_baseline(alone, search.scores[alone])
        no_test = self._judge.why_not_test()
        test = None if no_test else self._judge.score(self._build(best).weights, 'test')
        winner = {'name': best.name, 'file': BEST_NAME, 'val': for_json(metrics)}
        outcome = {**winner, 'selected_on': 'val', 'test': test and for_json(test)}
        self._save_scores(outcome)
        scores = {each: criterion.score(search.scores[each]) for each in ranked}
        others = [JSON_NAME, *on_rank_zero(lambda: self._plot(scores, criterion))]
        result = self._verdict(criterion)
        independent = f'There is no independent score, since {no_test}.'
        if test is not None:
            independent = f'On the test split it has {format_score(criterion.score(test))}.'
        rows = [(each.name, len(each.paths), score) for each, score in scores.items()]
        text = (
            f'{format_table(["Candidate", "Files", f"Validation {criterion.key}"], rows)}\n'
            f'Winner: {self._in_words(scores)}. That score was selected on the validation data, '
            f'so it is optimistic. {independent}\n'
            f'Wrote {out_dir / BEST_NAME}, with {" and ".join(others)}.\n\n'
            f'{self._mismatch}{format_ranking(result)}'
        )
        tried = self._candidates()
        return SearchResult(text, criterion.key, criterion.rule, outcome, tried, result.best)

    def _verdict(self, criterion: Criterion) -> Ranking:
        """As `export` will find it, which needs a key only where none can be inferred."""
        try:
            return self._folder.shared.ranking(self._settings.asked)
        except InputError:
            return self._folder.shared.ranking(Preference(criterion.key, criterion.rule))

    def _in_words(self, scores: dict[Candidate, float | None]) -> str:
        best = next(iter(scores))
        won = f'{best.name}, with {format_score(scores[best])}'
        rival, alone = next((each, score) for each, score in scores.items() if each.is_one_file)
        if best.is_one_file:
            return f'{won}, which no average beat'
        if alone is None:
            return won
        return f'{won}, {format_difference((scores[best] or 0) - alone)} against {rival.name}'

    def _plot(self, scores: dict[Candidate, float | None], criterion: Criterion) -> list[str]:
        if self._sources.run_folder is None or find_spec('matplotlib') is None:
            return []
        from mmavg.commands.plots import plot_search

        plot_search(scores, next(iter(scores)), criterion, self._settings.out_dir / PLOT_NAME)
        return [PLOT_NAME]

    def _build(self, candidate: Candidate) -> Average:
        if candidate not in self._built:
            self._built.clear()
            average, batches = self._sources.build(candidate), self._settings.update_bn
            is_mixed = not candidate.is_one_file
            self._built[candidate] = (
                self._judge.refreshed(average, batches) if batches and is_mixed else average
            )
        return self._built[candidate]

    def _choose(self, metrics: Metrics) -> Criterion | None:
        return choose_criterion([metrics], self._settings.asked, self._configured)

    def _score(self, candidate: Candidate) -> Metrics:
        key = on_rank_zero(lambda: self._cache_key(candidate))
        remark = ' (scored earlier)' if key in self._cache else ''
        if key not in self._cache:
            self._cache[key] = self._judge.score(self._build(candidate).weights)
            self._save_scores(winner=None)
        criterion = self._search.criterion or self._choose(self._cache[key])
        score = criterion.score(self._cache[key]) if criterion else None
        count = f'{len(self._search.scores) + 1} of at most {self._sources.most}'
        notices.info(f'[{count}] {candidate.name}: {format_score(score)}{remark}')
        if not candidate.is_one_file:  # The verdict tells the noise from these.
            at, metrics = Position(candidate.step), self._cache[key]
            self._folder.shared.note_validation(at, SEARCH_PREFIX, metrics, candidate.name, True)
        elif candidate.kind != 'runs':
            self._note_baseline(candidate, self._cache[key])
        return self._cache[key]

    def _note_baseline(self, candidate: Candidate, metrics: Metrics) -> None:
        if tag := self._sources.tag_of_its_file(candidate):
            folder, label = self._folder.shared, candidate.label if candidate.kind == 'runs' else ''
            row = folder.row_for(tag, Position(candidate.step), metrics, label)
            folder.note_baseline(row, candidate.paths[0])

    def _cache_key(self, candidate: Candidate) -> str:
        """Changes with anything that could change the candidate's score."""
        batches, measure = self._settings.update_bn, self._start.measure or ValidationSetup()
        files = list(map(fingerprint, candidate.paths))
        conditions = self._judge.conditions(batches > 0)
        return digest([measure.yardstick, conditions, batches, candidate.name, files])

    def _write(self, candidate: Candidate, metrics: Metrics) -> None:
        average = self._build(candidate)
        info = replace(average.info, metrics=metrics, run_id=self._start.run)
        if candidate.kind == 'runs':
            info = replace(info, step=None, sampled=None)

        def save(path: Path, rows: str) -> None:
            replace(average, info=info).save(path, Path(BEST_NAME), {ROWS_KEY: rows})

        folder = self._folder.shared
        tag, label = SEARCH_PREFIX, info.label
        if candidate.is_one_file:
            own = self._sources.tag_of_its_file(candidate) or RAW
            tag, label = own if own in UNPREFIXED else tag, candidate.label
        row = folder.row_for(tag, Position(info.step or 0), metrics, label)
        if failure := folder.write(save, row, [best_stem(SEARCH_PREFIX)], True).failure:
            raise failure
        self._written = candidate

    def _candidates(self) -> list[dict[str, Any]]:
        return [
            {
                'name': each.name,
                'kind': 'soup' if each.kind == 'runs' else each.kind,
                'window': each.window,
                'sources': [path.name for path in each.paths],
                'val': for_json(metrics),
            }
            for each, metrics in self._search.scores.items()
        ]

    def _save_scores(self, winner: dict[str, Any] | None) -> None:
        """A search goes on from these after an interruption."""
        criterion = self._search.criterion
        content = {
            'format': FORMAT,
            'metric': criterion and {'key': criterion.key, 'rule': criterion.rule},
            'winner': winner,
            'candidates': self._candidates(),
            'cache': self._cache,
        }

        def write() -> None:
            with atomic_write(self._settings.out_dir / JSON_NAME) as stream:
                stream.write(json.dumps(content, indent=1).encode())

        on_rank_zero(write)


def _earlier_scores(out_dir: Path) -> dict[str, Metrics]:
    path = out_dir / JSON_NAME
    try:
        earlier = json.loads(path.read_text(encoding='utf-8-sig'))
    except (FileNotFoundError, ValueError):
        return {}
    check_format(earlier.get('format'), str(path))
    return earlier['cache']
