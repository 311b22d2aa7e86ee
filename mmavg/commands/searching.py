"""One search or soup: its scores, its winner, and that winner's place among a folder's files."""

from __future__ import annotations

import json
import math
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Iterator, Protocol

from mmavg.commands.candidates import Candidate
from mmavg.commands.combining import Average
from mmavg.commands.result import Result, for_json
from mmavg.commands.scorers import weights_for
from mmavg.commands.sources import read_source
from mmavg.training.averager import Averager
from mmavg.training.budget import BudgetedSearch
from mmavg.training.scoring import ScoringHost
from mmavg.utils.errors import InputError, WriteError, one_line
from mmavg.utils.files import atomic_write, fingerprint, is_remote
from mmavg.utils.ranks import on_rank_zero
from mmavg.utils.text import format_table, notices
from mmavg.utils.version import FORMAT, check_format
from mmavg.workdir.folder import Position, validation_id_for
from mmavg.workdir.keeping import Changes
from mmavg.workdir.metrics import AUTO, Criterion, Metrics, Preference, choose_criterion, infer_rule
from mmavg.workdir.numbers import format_difference, format_score
from mmavg.workdir.ranking import Best, Ranking, newest_run, rank_files
from mmavg.workdir.record import RunRecord
from mmavg.workdir.rows import (
    ASIDE,
    RAW,
    RAW_TAGS,
    SEARCH,
    SEARCH_PREFIX,
    Baseline,
    File,
    Start,
    best_stem,
)
from mmavg.workdir.validation_id import ValidationSetup, digest
from mmavg.workdir.wording import last_line, ranking_notes

JSON_NAME, PLOT_NAME = 'swa_search.json', 'swa_search.png'
_FEWEST_TO_REFRESH = 4  # A smaller budget goes to the baseline and the first average.


class Candidates(Protocol):
    paths: tuple[Path, ...]
    run_folder: Path | None  # None for a soup.
    most: int  # How many candidates it may try.

    def build(self, candidate: Candidate) -> Average: ...

    def explore(self, search: BudgetedSearch[Candidate]) -> None: ...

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
    deploy: Best | None  # The best file of the run, or of a soup's folder, with the winner in it.
    baseline: dict[str, Any]  # The best candidate that the user had anyway.
    difference: dict[str, float | None]  # The winner's score minus its, on `val` and on `test`.


def run_search(host: ScoringHost, sources: Candidates, settings: SearchSettings) -> SearchResult:
    first = sources.paths[0]  # The result has the form of its inputs.
    host.ending = '' if first.is_dir() else '.ckpt' if first.suffix == '.ckpt' else '.pth'
    with closing(Averager(host, work_dir=sources.run_folder or settings.out_dir)) as averager:
        return _SearchCommand(host, averager, sources, settings).run()


class _SearchCommand:
    def __init__(
        self, host: ScoringHost, averager: Averager, sources: Candidates, settings: SearchSettings
    ) -> None:
        self._host = host
        self._averager = averager
        self._sources = sources
        self._settings = settings
        self._cache = on_rank_zero(lambda: _earlier_scores(settings.out_dir))
        self._built: dict[Candidate, Average] = {}
        self._written: Candidate | None = None
        self._mismatch = ''
        self._aliases: dict[str, str] = {}  # The host's name for the run's key.
        self._run_s_best: tuple[File, Path, Metrics] | None = None  # If it must compete anew.
        self._search: BudgetedSearch[Candidate] = BudgetedSearch(
            settings.budget, self._try, self._choose
        )
        for folder in (settings.out_dir, averager.work_dir):
            on_rank_zero(partial(folder.mkdir, parents=True, exist_ok=True))
        record, _ = on_rank_zero(lambda: host.read_record(averager.work_dir))
        own = record.latest.preference if record.latest and sources.run_folder else AUTO
        self._configured = host.preference.over(own)
        self._start = self._start_in(record)
        if self._run_s_best is not None:  # The run's key is none of this host's.
            self._configured = host.preference
            self._start = replace(self._start, **vars(settings.asked.over(host.preference)))
        averager.open(Position(), [], self._start)
        averager.folder.out_dir = settings.out_dir

    def _start_in(self, record: RunRecord) -> Start:
        """A soup's validation rules its folder. A run's search on other data stands aside."""
        at = Position(unit=record.latest.unit if record.latest else 'epoch')
        preference = self._settings.asked.over(self._configured)
        start = on_rank_zero(lambda: self._host.new_start(record, at))
        start = replace(start, kind=SEARCH, **vars(preference))
        start = replace(start, validation_id=validation_id_for(start, record))
        if self._sources.run_folder is None:
            runs = sorted(str(path.resolve().parent) for path in self._sources.paths)
            return replace(start, run=digest(runs))
        on_disk = on_rank_zero(record.on_disk)
        start = replace(start, run=newest_run(on_disk) or start.run)
        try:
            ruling = rank_files(on_disk, self._settings.asked)
        except InputError:  # The run has no score of that key.
            ruling = Ranking(record) if start.setup and start.setup.data else rank_files(on_disk)
        if not ruling.files or ruling.start is None or ruling.validation_id == start.validation_id:
            return start
        ours, theirs = (each.setup or ValidationSetup() for each in (start, ruling.start))
        if ours.files == theirs.files and ours.differences(theirs) == ['other annotations']:
            return start  # They were corrected in place, so the old scores are outdated.
        if differences := ours.differences(theirs):
            cause = f'This config has {" and ".join(differences)}'
        elif isinstance(placed := self._on_the_run_s_validation(start, ruling), Start):
            return placed
        else:
            cause = placed
        self._mismatch = (
            f'{cause}, so this search scores differently. The winner does not compete with the '
            "run's files."
        )
        return replace(start, kind=ASIDE)

    def _on_the_run_s_validation(self, start: Start, ruling: Ranking) -> Start | str:
        """Where nothing tells what the run measured, its files must score here as they did.

        Returns the start with the validation that it competes on, or why it cannot compete.
        """
        files = [f for f in ruling.files if f.tag != SEARCH_PREFIX and not is_remote(f.path)]
        criterion, cause = ruling.criterion, ''
        assert criterion is not None
        # An average gets a say too: on several ranks, a raw score is not quite that of its file.
        averages = [file for file in files[1:] if file.tag not in RAW_TAGS]
        for file in (*files[:1], *averages[:1]):
            path, there = Path(ruling.record.locate(file)), criterion.score(file.metrics) or 0
            source = read_source(path, self._settings.trust, raw=False)
            scores = self._host.score(weights_for(self._host, source, path))
            # A function may have its own name for the run's key. If it has no such score, it was
            # written to rank by another, and the run's best file competes on that.
            if criterion.key not in scores and not (start.setup and start.setup.data):
                same = (k for k, v in scores.items() if math.isclose(v, there, rel_tol=1e-3))
                alias = next((k for k in same if infer_rule(k) in (criterion.rule, None)), None)
                if alias is None or self._settings.asked.key not in ('auto', alias):
                    self._run_s_best = file, path, scores
                    return start
                self._aliases = {criterion.key: alias}
            here = scores.get(self._aliases.get(criterion.key, criterion.key))
            # Another device moves a score a little. More room would pass other data as a gain.
            if math.isclose(here or 0, there, rel_tol=0.002, abs_tol=0.002):
                return replace(start, validation_id=ruling.validation_id)
            scored, logged = (format_score(each, criterion.key) for each in (here, there))
            cause = f'{path.name} has {scored} here and {logged} in the run'
        return cause or replace(start, validation_id=ruling.validation_id)

    def _score(self, candidate: Candidate, split: str = 'val') -> Metrics:
        average = self._build(candidate)
        scores = self._host.score(weights_for(self._host, average.source, average.name), split)
        return {
            **scores,
            **{key: scores[own] for key, own in self._aliases.items() if own in scores},
        }

    def _explore(self) -> None:
        """The last of the budget goes to the best average with new BatchNorm statistics."""
        search, settings = self._search, self._settings
        if self._run_s_best is not None:
            file, path, scores = self._run_s_best
            row = self._row(file.tag, file.step, scores, file.label)
            on_rank_zero(lambda: self._averager.folder.note_baseline(row, path))
        batches = 0
        if not settings.update_bn and settings.budget >= _FEWEST_TO_REFRESH:
            with _as_an_extra():
                batches = self._host.batches_to_refresh()
        search.budget -= bool(batches)
        self._sources.explore(search)
        if batches and (leader := next((c for c in search.ranking() if not c.is_one_file), None)):
            with _as_an_extra():
                search.insist_on(replace(leader, refresh=batches))

    def run(self) -> SearchResult:
        search = self._search
        self._explore()
        if (criterion := search.criterion) is None:
            raise InputError('The evaluator returned no metrics for any candidate.')
        # What the user had anyway wins a tie.
        ranked = sorted(search.scores, key=lambda c: (search(c), c.is_one_file), reverse=True)
        best, baseline = ranked[0], next(each for each in ranked if each.is_one_file)
        files = self._write_results(ranked)
        if best.kind == 'runs' and not best.is_one_file:  # Or else the folder has the best run's.
            self._note_baseline(baseline, search.scores[baseline])
        no_test = self._host.why_not_test()
        tests = (
            {} if no_test else {c: self._score(c, 'test') for c in dict.fromkeys((best, baseline))}
        )
        winner, rival = (
            {
                'name': c.name,
                'val': for_json(search.scores[c]),
                'test': for_json(tests[c]) if tests else None,
            }
            for c in (best, baseline)
        )
        winner.update(file=files.get(best, best.paths[0].name), selected_on='val')
        self._save_scores(winner)
        scores = {each: criterion.score(search.scores[each]) for each in ranked}
        gains = {
            split: _difference(criterion, found.get(best), found.get(baseline))
            for split, found in (('val', search.scores), ('test', tests))
        }
        written = [*files.values(), JSON_NAME, *on_rank_zero(lambda: self._plot(scores, criterion))]
        result, key = self._ranking(criterion), criterion.key
        independent = f'There is no independent score, since {no_test}.'
        if tests:
            independent = (
                f'On the test split it has {format_score(criterion.score(tests[best]), key)}'
            )
            if best != baseline and gains['test'] is not None:
                independent += f', {format_difference(gains["test"], key)} against {baseline.name}'
            independent += '.'
        rows = [(c.name, len(c.paths), format_score(score, key)) for c, score in scores.items()]
        lines = [
            format_table(['Candidate', 'Files', f'Validation {key}'], rows),
            f'Winner: {best.name}. Its score was selected on the validation data, so it is '
            f'optimistic. {independent}',
            f'Wrote {", ".join(written)} in {self._settings.out_dir}.',
            self._mismatch,
            *ranking_notes(result),
            last_line(result),
        ]
        text, tried = '\n'.join(filter(None, lines)), self._candidates()
        return SearchResult(text, key, criterion.rule, winner, tried, result.best, rival, gains)

    def _write_results(self, ranked: list[Candidate]) -> dict[Candidate, str]:
        """Give the best average its file, and the winner too if it lacks one. Return the names."""
        names = {}
        average = next((each for each in ranked if not each.is_one_file), None)
        if average is not None:
            if self._written != average:  # An earlier search's is as good, and is set aside.
                self._write(average, self._search.scores[average])
            names[average] = self._path_of(SEARCH_PREFIX).name
        best = ranked[0]
        tag = self._sources.tag_of_its_file(best)
        # A soup's folder must stand by itself, and a checkpoint with an EMA tests as that EMA.
        if best.is_one_file and (best.kind == 'runs' or tag is None):
            self._write(best, self._search.scores[best])
            names[best] = self._path_of(tag or RAW).name
        return names

    def _ranking(self, criterion: Criterion) -> Ranking:
        """As `export` will find it, which needs a key only where none can be inferred."""
        folder = self._averager.folder
        try:
            return on_rank_zero(lambda: folder.ranking(self._settings.asked))
        except InputError:
            return on_rank_zero(lambda: folder.ranking(Preference(criterion.key, criterion.rule)))

    def _plot(self, scores: dict[Candidate, float | None], criterion: Criterion) -> list[str]:
        if self._sources.run_folder is None or find_spec('matplotlib') is None:
            return []
        from mmavg.commands.plots import plot_search

        named = {each.name: score for each, score in scores.items() if score is not None}
        plot_search(named, criterion, self._settings.out_dir / PLOT_NAME)
        return [PLOT_NAME]

    def _build(self, candidate: Candidate) -> Average:
        if candidate not in self._built:
            self._built.clear()
            average = self._sources.build(candidate).computed()
            batches = candidate.refresh or self._settings.update_bn
            is_mixed = not candidate.is_one_file
            self._built[candidate] = (
                average.refreshed(self._host, batches) if batches and is_mixed else average
            )
        return self._built[candidate]

    def _choose(self, metrics: Metrics) -> Criterion | None:
        return choose_criterion([metrics], self._settings.asked, self._configured)

    def _try(self, candidate: Candidate) -> Metrics:
        """Score it, and write it if it beats the search's best file."""
        key = on_rank_zero(lambda: self._cache_key(candidate))
        remark = ' (scored earlier)' if key in self._cache else ''
        count = f'{len(self._search.scores) + 1} of at most {self._sources.most}'
        notices.info(f'[{count}] {candidate.name}{remark}')
        if key not in self._cache:
            self._cache[key] = self._score(candidate)
            self._save_scores(winner=None)
        metrics = self._cache[key]
        criterion = self._search.criterion or self._choose(metrics)
        if not candidate.is_one_file:
            if criterion and criterion.signed_score(metrics) > self._to_beat(criterion):
                self._write(candidate, metrics)
        elif candidate.kind != 'runs':
            self._note_baseline(candidate, metrics)
        return metrics

    def _to_beat(self, criterion: Criterion) -> float:
        """The score of the winner on disk, which may be an earlier search's."""
        files, own = on_rank_zero(self._averager.folder.files), self._start
        winners = [
            criterion.signed_score(file.metrics)
            for file in files
            if (file.run, file.validation_id) == (own.run, own.validation_id)
            if (self._averager.work_dir / file.path).resolve()
            == self._path_of(SEARCH_PREFIX).resolve()
        ]
        return max(winners, default=-math.inf)

    def _path_of(self, tag: str) -> Path:
        return self._settings.out_dir / f'{best_stem(tag)}{self._host.ending}'

    def _row(self, tag: str, step: int | None, metrics: Metrics, label: str) -> File:
        return replace(self._averager.folder.file_row(tag, metrics, label), step=step or None)

    def _note_baseline(self, candidate: Candidate, metrics: Metrics) -> None:
        if tag := self._sources.tag_of_its_file(candidate):
            label = candidate.label if candidate.kind == 'runs' else ''
            row = self._row(tag, candidate.step, metrics, label)
            on_rank_zero(lambda: self._averager.folder.note_baseline(row, candidate.paths[0]))

    def _cache_key(self, candidate: Candidate) -> str:
        """Changes with anything that could change the candidate's score."""
        batches = candidate.refresh or self._settings.update_bn
        measure = self._start.setup or ValidationSetup()
        files = list(map(fingerprint, candidate.paths))
        conditions = self._host.conditions(batches > 0)
        return digest([measure.validation_id, conditions, batches, candidate.name, files])

    def _write(self, candidate: Candidate, metrics: Metrics) -> None:
        average = self._build(candidate)
        info = replace(average.info, metrics=metrics)
        if candidate.kind == 'runs':
            info = replace(info, step=None, sampled=None)
        if candidate.is_one_file:
            tag = self._sources.tag_of_its_file(candidate) or RAW
            row = self._row(tag, info.step, metrics, candidate.label)
            if tag not in RAW_TAGS:  # Another run's average, which the user had anyway.
                row = Baseline(**vars(row))
        else:
            row = self._row(SEARCH_PREFIX, info.step, metrics, info.label)
            self._written = candidate
        self._averager.write(
            Changes([best_stem(row.tag)]),
            row,
            info,
            lambda path, meta: average.source.save(path, self._path_of(row.tag), meta),
        )

    def _candidates(self) -> list[dict[str, Any]]:
        return [
            {
                'name': each.name,
                'kind': 'soup' if each.kind == 'runs' else each.kind,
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


@contextmanager
def _as_an_extra() -> Iterator[None]:
    """Nobody asked for the refresh, so the search goes on where the training data is missing."""
    try:
        yield
    except (WriteError, MemoryError):
        raise
    except Exception as error:
        notices.warning(f'No BatchNorm refresh was tried. {one_line(error)}')


def _difference(criterion: Criterion, one: Metrics | None, other: Metrics | None) -> float | None:
    first, second = criterion.score(one), criterion.score(other)
    return None if first is None or second is None else first - second


def _earlier_scores(out_dir: Path) -> dict[str, Metrics]:
    path = out_dir / JSON_NAME
    try:
        earlier = json.loads(path.read_text(encoding='utf-8-sig'))
    except (FileNotFoundError, ValueError):
        return {}
    check_format(earlier.get('format'), str(path))
    return earlier['cache']
