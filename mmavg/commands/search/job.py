"""One search or soup: scoring its candidates, keeping the best, and reporting."""

from __future__ import annotations

import json
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Iterator

from mmavg.commands.combining import Average
from mmavg.commands.result import Result, for_json
from mmavg.commands.scorers import weights_for
from mmavg.commands.search.budget import BudgetedSearch
from mmavg.commands.search.inputs import Inputs, SearchSettings
from mmavg.commands.search.placement import baseline, place_search
from mmavg.commands.search.recipes import Recipe
from mmavg.training.candidate import Candidate, Place, Role
from mmavg.training.keeper import Keeper
from mmavg.training.metric_choice import MetricChoice
from mmavg.training.scoring import Scoring
from mmavg.utils.errors import InputError, WriteError, one_line
from mmavg.utils.files import atomic_write
from mmavg.utils.fingerprints import fingerprint
from mmavg.utils.patching import nothing
from mmavg.utils.ranks import on_rank_zero, talk_through
from mmavg.utils.text import format_table, notices
from mmavg.utils.version import FORMAT, check_format
from mmavg.workdir.folder import Position
from mmavg.workdir.metrics import Criterion, Metrics, Preference
from mmavg.workdir.numbers import format_difference, format_score
from mmavg.workdir.ranking import Best, Ranking
from mmavg.workdir.record import RunRecord
from mmavg.workdir.rows import RAW, RAW_TAGS, SEARCH_PREFIX, best_stem
from mmavg.workdir.validation_id import ValidationSetup, digest
from mmavg.workdir.wording import last_line, ranking_notes

JSON_NAME = 'swa_search.json'
PLOT_NAME = 'swa_search.png'
_FEWEST_TO_REFRESH = 4  # A smaller budget goes to the baseline and the first average.


@dataclass
class SearchResult(Result):
    """What `search` found."""

    key: str
    rule: str
    winner: dict[str, Any]
    candidates: list[dict[str, Any]]
    deploy: Best | None  # The best file of the run, or of a soup's folder, with the winner in it.
    baseline: dict[str, Any]  # The best candidate that the user had anyway.
    difference: dict[str, float | None]  # The winner's score minus its, on `val` and on `test`.


def run_search(scoring: Scoring, inputs: Inputs, settings: SearchSettings) -> SearchResult:
    """Score candidates that are made from `inputs`, and keep the best."""
    first = inputs.paths[0]  # The result has the form of its inputs.
    if first.is_dir():
        scoring.host.ending = ''
    else:
        scoring.host.ending = '.ckpt' if first.suffix == '.ckpt' else '.pth'
    talk_through(next(scoring.host.model.parameters(), None))
    return _Job(scoring, inputs, settings).run()


class _Job:
    """The state of one call of `search`. Every rank has the same."""

    def __init__(self, scoring: Scoring, inputs: Inputs, settings: SearchSettings) -> None:
        self._scoring = scoring
        self._inputs = inputs
        self._settings = settings
        self._cache = on_rank_zero(lambda: _earlier_scores(settings.out_dir))
        self._built: dict[Recipe, Average] = {}  # Only the latest, since each is a whole model.
        work_dir = inputs.run_folder or settings.out_dir

        def read_record() -> RunRecord:
            for folder in (settings.out_dir, work_dir):
                folder.mkdir(parents=True, exist_ok=True)
            return scoring.read_record(work_dir)

        self._placement = place_search(scoring, inputs, settings, Keeper.read_record(read_record))
        start = self._placement.start
        opened = Keeper.open_folder(
            scoring.host, read_record, lambda _: start, Position(), out_dir=settings.out_dir
        )
        # The closing notes tell of a key that had to give way.
        metric = MetricChoice(start.preference, [settings.asked], ('--metric', '--rule'), nothing)
        self._keeper = Keeper(scoring.host, scoring.evaluator, opened, metric)
        self._search: BudgetedSearch[Recipe] = BudgetedSearch(
            settings.budget, self._score_and_keep, lambda _: metric.criterion(settings.asked)
        )

    def run(self) -> SearchResult:
        """Try the candidates, write the results, and score the winner on the test split."""
        search = self._search
        self._explore()
        if (criterion := search.criterion) is None:
            raise InputError('The evaluator returned no metrics for any candidate.')
        # What the user had anyway wins a tie.
        ranked = sorted(search.scores, key=lambda r: (search(r), r.is_one_file), reverse=True)
        best, rival = ranked[0], next(each for each in ranked if each.is_one_file)
        files = self._write_results(ranked)
        if best.kind == 'runs' and not best.is_one_file:  # Or else the folder has the best run's.
            self._submit_baseline(rival)

        tests: dict[Recipe, Metrics] = {}
        if self._scoring.why_not_test() is None:
            tests = {each: self._score(each, 'test') for each in dict.fromkeys((best, rival))}
        winner = self._summary(best, tests)
        winner.update(file=files.get(best, best.paths[0].name), selected_on='val')
        self._save_scores(winner)
        on_test = {each: criterion.on_another_split(scores) for each, scores in tests.items()}
        on_val = {each: criterion.score(search.scores[each]) for each in (best, rival)}
        gains = {
            'val': _difference(on_val[best], on_val[rival]),
            'test': _difference(on_test.get(best), on_test.get(rival)),
        }
        written = [*files.values(), JSON_NAME, *on_rank_zero(lambda: self._plot(ranked, criterion))]
        ranking = self._ranking(criterion)
        lines = [
            self._table(ranked, criterion),
            f'Winner: {best.name}. Its score was selected on the validation data, so it is '
            f'optimistic. {self._test_sentence(best, rival, on_test, criterion.key)}',
            f'Wrote {", ".join(written)} in {self._settings.out_dir}.',
            self._placement.mismatch,
            *ranking_notes(ranking),
            last_line(ranking),
        ]
        return SearchResult(
            '\n'.join(filter(None, lines)),
            criterion.key,
            criterion.rule,
            winner,
            self._tried(),
            ranking.best,
            self._summary(rival, tests),
            gains,
        )

    # Scoring.

    def _explore(self) -> None:
        """Spend the budget. Its last goes to the best average with new BatchNorm statistics."""
        search, settings = self._search, self._settings
        if self._placement.rival is not None:
            self._keeper.submit(*self._placement.rival)
        batches = 0
        if not settings.update_bn and settings.budget >= _FEWEST_TO_REFRESH:
            with _refresh_may_fail():
                batches = self._scoring.batches_to_refresh()
        if batches:
            search.budget -= 1
        self._inputs.explore(search)
        leader = next((each for each in search.ranking() if not each.is_one_file), None)
        if batches and leader is not None:
            with _refresh_may_fail():
                search.insist_on(replace(leader, refresh=batches))

    def _score_and_keep(self, recipe: Recipe) -> Metrics:
        """Score a candidate unless an earlier call has, and hand it to the keeper."""
        key = on_rank_zero(lambda: self._cache_key(recipe))
        is_known = key in self._cache
        count = f'{len(self._search.scores) + 1} of at most {self._inputs.most}'
        notices.info(f'[{count}] {recipe.name}{" (scored earlier)" if is_known else ""}')
        if not is_known:
            self._cache[key] = self._score(recipe)
            self._save_scores(winner=None)
        scores = self._cache[key]
        self._keeper.metric.observe(scores)
        if self._keeper.metric.error is not None:
            raise self._keeper.metric.error
        if recipe.kind != 'runs' and recipe.is_one_file:
            self._submit_baseline(recipe, scores)
        elif not recipe.is_one_file and not is_known:  # A known one is built only if it wins.
            self._keeper.submit(self._candidate(recipe, Role.FINAL), scores)
        return scores

    def _score(self, recipe: Recipe, split: str = 'val') -> Metrics:
        """Score a candidate, also under the run's own name for its key."""
        average = self._build(recipe)
        weights = weights_for(self._scoring, average.source, average.name)
        scores = self._scoring.score(weights, split)
        for key, alias in self._placement.aliases.items():
            if alias in scores:
                scores[key] = scores[alias]
        return scores

    def _build(self, recipe: Recipe) -> Average:
        """Make a candidate's weights, with new BatchNorm statistics if it is to have them."""
        if recipe not in self._built:
            self._built.clear()
            average = self._inputs.build(recipe).computed()
            batches = recipe.refresh or self._settings.update_bn
            if batches and not recipe.is_one_file:
                average = average.refreshed(self._scoring, batches)
            self._built[recipe] = average
        return self._built[recipe]

    def _cache_key(self, recipe: Recipe) -> str:
        """Hash all that could change the candidate's score."""
        batches = recipe.refresh or self._settings.update_bn
        setup = self._placement.start.setup or ValidationSetup()
        files = list(map(fingerprint, recipe.paths))
        conditions = self._scoring.conditions(batches > 0)
        return digest([setup.validation_id, conditions, batches, recipe.name, files])

    # Keeping.

    def _candidate(self, recipe: Recipe, role: Role) -> Candidate:
        """Build a recipe's weights, with the name and the meta of the file that they would get."""
        average = self._build(recipe)
        info, tag, label, path = average.info, SEARCH_PREFIX, average.info.label, None
        if recipe.kind == 'runs':
            info = replace(info, step=None, sampled=None)
        if recipe.is_one_file:
            tag, label = self._inputs.tag_of_its_file(recipe) or RAW, recipe.label
            if tag not in RAW_TAGS:  # Another run's average, which is no result of this search.
                path = recipe.paths[0]
        name = self._path_of(tag)
        return Candidate(
            tag,
            role=role,
            label=label,
            info=info,
            place=Place(info.step),
            path=path,
            asked=self._settings.asked,
            writer=lambda partial, meta: average.source.save(partial, name, meta),
        )

    def _path_of(self, tag: str) -> Path:
        return self._settings.out_dir / f'{best_stem(tag)}{self._scoring.host.ending}'

    def _submit_baseline(self, recipe: Recipe, scores: Metrics | None = None) -> None:
        """Let a saved file compete with the score that it has here."""
        if tag := self._inputs.tag_of_its_file(recipe):
            label = self._inputs.label_of_its_file(recipe)
            candidate = baseline(tag, recipe.paths[0], recipe.step, label)
            self._keeper.submit(
                candidate, self._search.scores[recipe] if scores is None else scores
            )

    def _write_results(self, ranked: list[Recipe]) -> dict[Recipe, str]:
        """Give the best average its file, and the winner too if it lacks one. Return the names."""
        results = [each for each in ranked if not each.is_one_file][:1]
        best = ranked[0]
        # A soup's folder must stand by itself, and a checkpoint with an EMA tests as that EMA.
        if best.is_one_file and (best.kind == 'runs' or not self._inputs.tag_of_its_file(best)):
            results.append(best)
        names = {}
        for recipe in results:  # An earlier search's file that is better is set aside.
            candidate = self._candidate(recipe, Role.COPY)
            self._keeper.submit(candidate, self._search.scores[recipe])
            names[recipe] = self._path_of(candidate.tag).name
        return names

    def _save_scores(self, winner: dict[str, Any] | None) -> None:
        """Write the scores so far, from which an interrupted search goes on."""
        criterion = self._search.criterion
        content = {
            'format': FORMAT,
            'metric': {'key': criterion.key, 'rule': criterion.rule} if criterion else None,
            'winner': winner,
            'candidates': self._tried(),
            'cache': self._cache,
        }

        def write() -> None:
            with atomic_write(self._settings.out_dir / JSON_NAME) as stream:
                stream.write(json.dumps(content, indent=1).encode())

        on_rank_zero(write)

    # Reporting.

    def _ranking(self, criterion: Criterion) -> Ranking:
        """Rank the folder as `export` will, which needs a key only where none can be inferred."""
        try:
            return self._keeper.ranking(self._settings.asked)
        except InputError:
            return self._keeper.ranking(Preference(criterion.key, criterion.rule))

    def _summary(self, recipe: Recipe, tests: dict[Recipe, Metrics]) -> dict[str, Any]:
        test = for_json(tests[recipe]) if tests else None
        return {'name': recipe.name, 'val': for_json(self._search.scores[recipe]), 'test': test}

    def _tried(self) -> list[dict[str, Any]]:
        """List the scored candidates as plain data."""
        return [
            {
                'name': recipe.name,
                'kind': 'soup' if recipe.kind == 'runs' else recipe.kind,
                'sources': [path.name for path in recipe.paths],
                'val': for_json(metrics),
            }
            for recipe, metrics in self._search.scores.items()
        ]

    def _table(self, ranked: list[Recipe], criterion: Criterion) -> str:
        """Tabulate the candidates with their scores."""
        rows = []
        for recipe in ranked:
            score = format_score(criterion.score(self._search.scores[recipe]), criterion.key)
            rows.append((recipe.name, len(recipe.paths), score))
        return format_table(['Candidate', 'Files', f'Validation {criterion.key}'], rows)

    def _test_sentence(
        self, best: Recipe, rival: Recipe, tests: dict[Recipe, float | None], key: str
    ) -> str:
        """Say what the winner scores on the test split, or why there is no such score."""
        if not tests:
            return f'There is no independent score, since {self._scoring.why_not_test()}.'
        sentence = f'On the test split it has {format_score(tests[best], key)}'
        gain = _difference(tests[best], tests[rival])
        if best != rival and gain is not None:
            sentence += f', {format_difference(gain, key)} against {rival.name}'
        return f'{sentence}.'

    def _plot(self, ranked: list[Recipe], criterion: Criterion) -> list[str]:
        """Plot the candidates of a run's search, and return the names of the files written."""
        if self._inputs.run_folder is None or find_spec('matplotlib') is None:
            return []
        from mmavg.commands.plots import plot_search

        scores = {each.name: criterion.score(self._search.scores[each]) for each in ranked}
        scored = {name: score for name, score in scores.items() if score is not None}
        plot_search(scored, criterion, self._settings.out_dir / PLOT_NAME)
        return [PLOT_NAME]


@contextmanager
def _refresh_may_fail() -> Iterator[None]:
    """Go on without the refresh, which nobody asked for, if the training data is missing."""
    try:
        yield
    except (WriteError, MemoryError):
        raise
    except Exception as error:
        notices.warning(f'No BatchNorm refresh was tried. {one_line(error)}')


def _difference(first: float | None, second: float | None) -> float | None:
    return None if first is None or second is None else first - second


def _earlier_scores(out_dir: Path) -> dict[str, Metrics]:
    """Read the scores that an earlier search has kept, by their `_cache_key`."""
    path = out_dir / JSON_NAME
    try:
        earlier = json.loads(path.read_text(encoding='utf-8-sig'))
    except (FileNotFoundError, ValueError):
        return {}
    check_format(earlier.get('format'), str(path))
    return earlier['cache']
