"""The way of one hook's average from its track to its files: score, write, record."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Callable, TypeVar

from mmengine.runner import Runner

from mmavg.averaging.methods import Method, Power
from mmavg.averaging.window import Window
from mmavg.checkpoint.format import AveragedInfo, PlainBest, StateDict, plain, weights_file
from mmavg.checkpoint.work_dir import best_name, model_name
from mmavg.compat.sharding import whole_state_dict
from mmavg.errors import InputError, one_line
from mmavg.hooks.output import Position, RunFiles
from mmavg.hooks.plan import Plan
from mmavg.hooks.track import WidthsTrack
from mmavg.ranks import first_of_any_rank, on_all_ranks, on_rank_zero
from mmavg.record.metrics import Criterion, Metrics, Wanted, scalars
from mmavg.record.verdict import best_plain, in_words
from mmavg.scoring.picking import Width, pick_width
from mmavg.scoring.scorer import Scorer
from mmavg.scoring.weights import Weights

T = TypeVar('T')
# Enough for BatchNorm's statistics to settle, and less work than most validation passes.
REFRESH_BATCHES = 100
_OPTIONS = ('save_best', 'rule')


class Reviewer:
    """All ranks call every method. `files` and `config_text` are rank 0's."""

    def __init__(
        self,
        runner: Runner,
        plan: Plan,
        wanted: Wanted,
        files: RunFiles | None,
        config_text: Callable[[], str],
    ) -> None:
        self.plan = plan
        self._runner = runner
        self._wanted = wanted
        self._files = files
        self._config_text = config_text
        self._scorer = Scorer(runner, plan.track.device)
        self._criterion: Criterion | None = None

    def _ask(self, question: Callable[[RunFiles], T]) -> T:
        return on_rank_zero(lambda: question(self._files))  # type: ignore[arg-type]

    def review(self, at: Position, published: dict[str, object]) -> None:
        """At a validation: score the average into `published`, and write its files."""
        self._review(at, self.plan.scores, self.plan.update_bn, published)

    def conclude(self, at: Position, validates: bool) -> None:
        """When training ends: do what the last validation left undone, and pick a width."""
        plan, scoring = self.plan, validates and self.plan.scores
        if isinstance(plan.track, WidthsTrack) and not scoring:
            # With nothing to compare, the default width with a refresh is the safest guess.
            self._review(at, False, self._refresh_batches(), {}, is_guess=True)
            return
        has_file = self._ask(lambda files: files.has_file(at, plan.prefix))
        if not has_file or (scoring and '' not in self._known_scores(at)):
            self._review(at, scoring, plan.update_bn, {})
        if isinstance(plan.track, WidthsTrack) and plan.keeps_best:
            self._pick(plan.track, at)

    def plain_best(self) -> PlainBest | None:
        """Stored with the average, so that its file tells what it had to beat."""
        criterion = self._criterion
        row = criterion and self._files and best_plain(self._files.keeper.record, criterion)
        if criterion is None or not row:
            return None
        return PlainBest(criterion.key, criterion.rule, row.metrics[criterion.key], row.step)

    def _known_scores(self, at: Position) -> dict[str, Metrics]:
        return self._ask(lambda files: files.scores_at(at, self.plan.prefix))

    def _review(
        self,
        at: Position,
        scoring: bool,
        batches: int,
        published: dict[str, object],
        is_guess: bool = False,
    ) -> None:
        track, prefix = self.plan.track, self.plan.prefix
        if not on_all_ranks(track.is_ready) or self._is_broken():
            return
        weights = self._refreshed(track.averages[0], batches, at)
        known = None if is_guess else self._known_scores(at).get('')
        fresh = (
            self._score(weights, f'{prefix} average', published)
            if scoring and known is None
            else None
        )
        info = self._info(track.method, batches, known or fresh or {}, at)
        # The best file first, and the row last: after a kill, it shows that the files are done.
        names = [best_name(prefix)] * self._improves(info.metrics, is_guess)
        try:
            self._write(weights, info, at, [*names, model_name(prefix, at.step)])
        finally:
            if fresh is not None:
                self._ask(
                    lambda files: files.note_validation(at, prefix, info.metrics, in_words(info))
                )

    def _pick(self, track: WidthsTrack, at: Position) -> None:
        """Spend the budget on other widths, and write the winner if it is the best average seen."""
        prefix, known = self.plan.prefix, self._known_scores(at)
        if '' not in known or not on_all_ranks(track.is_ready):
            return
        default, batches = Width(track.widths[0]), self._refresh_batches()
        infos: dict[Width, AveragedInfo] = {}
        built: dict[Width, Weights] = {}

        def weights_of(width: Width) -> Weights:
            if width not in built:
                plain_weights = track.of_width(width.sigma_rel)
                built[width] = self._refreshed(plain_weights, batches * width.refreshed, at)
            return built[width]

        def merit_of(width: Width) -> float:
            method, update_bn = Power(width.sigma_rel), batches * width.refreshed
            label = in_words(self._info(method, update_bn, {}, at))
            metrics = known.get('' if width == default else label)
            if metrics is None:
                metrics = self._score_closing(lambda: weights_of(width), label, at)
            infos[width] = self._info(method, update_bn, metrics, at)
            criterion = self._criterion_for(metrics)
            return criterion.merit(metrics) if criterion else -math.inf

        winner = pick_width(merit_of, track.widths, batches > 0, self.plan.budget + 1)
        if self._improves(infos[winner].metrics):
            self._write(weights_of(winner), infos[winner], at, [best_name(prefix)])

    def _score_closing(self, build: Callable[[], Weights], label: str, at: Position) -> Metrics:
        try:
            metrics = self._score(build(), label, {})
        except Exception as error:
            self.plan.log(self._runner, f'left out the {label}: {one_line(error)}', 'error')
            return {}
        if metrics is not None:
            scores, prefix = metrics, self.plan.prefix
            self._ask(lambda files: files.note_validation(at, prefix, scores, label, closing=True))
            if criterion := self._criterion_for(scores):
                self.plan.log(self._runner, f'{label}: {criterion.key} {criterion.score(scores)}')
        return metrics or {}

    def _is_broken(self) -> bool:
        track, log = self.plan.track, self.plan.log
        broken = first_of_any_rank(track.first_non_finite())
        if broken:
            log(self._runner, f'{broken} is not finite, so the average is not written.', 'warning')
        # A window recovers by itself; other averages would stay NaN for good.
        if broken and not isinstance(track.method, Window):
            log(self._runner, 'a new average starts with the next sample.', 'warning')
            track.forget()
        return broken is not None

    def _refresh_batches(self) -> int:
        batches = min(REFRESH_BATCHES, len(self._runner.train_dataloader))
        return batches if self._scorer.can_refresh() else 0

    def _refreshed(self, weights: Weights, batches: int, at: Position) -> Weights:
        return self._scorer.refreshed(weights, batches, at.step) if batches else weights

    def _score(self, weights: Weights, name: str, published: dict[str, object]) -> Metrics | None:
        """None if the pass failed. The weights are then still worth a file."""
        runner, prefix = self._runner, self.plan.prefix
        runner.logger.info(f'Validating the {name}')
        try:
            published.update(self._scorer.score(weights, prefix))
        except Exception as error:
            self.plan.log(
                runner, f'scoring failed, and training goes on. {one_line(error)}', 'error'
            )
            return None
        if not published:
            runner.logger.warning(f'The evaluator returned no metrics for the {prefix} average.')
        return on_rank_zero(lambda: scalars(published))

    def _criterion_for(self, metrics: Metrics) -> Criterion | None:
        # Keys are known only now, and a typo is not worth the training done so far.
        for wanted in dict.fromkeys((self._wanted, Wanted())):
            if self._criterion is None and metrics:
                try:
                    self._criterion = wanted.resolve(metrics, _OPTIONS)
                except InputError as error:
                    self.plan.log(self._runner, f'cannot follow {wanted.key!r}. {error}', 'warning')
        return self._criterion

    def _improves(self, metrics: Metrics, is_guess: bool = False) -> bool:
        criterion = self._criterion_for(metrics) if self.plan.keeps_best and not is_guess else None
        if criterion is None and not is_guess:
            return False
        return self._ask(lambda files: files.improves(self.plan.prefix, metrics, criterion))

    def _info(self, method: Method, update_bn: int, metrics: Metrics, at: Position) -> AveragedInfo:
        track = self.plan.track
        return AveragedInfo(
            plain(method.describe()),
            track.mode,
            track.n_averaged,
            list(track.sampled),
            at.step,
            update_bn,
            metrics,
            track.by_epoch,
            self.plan.prefix,
        )

    def _write(self, weights: Weights, info: AveragedInfo, at: Position, names: list[str]) -> None:
        with self._scorer.holding(weights) as model:
            state_dict = whole_state_dict(model)
            self._ask(lambda files: self._write_files(files, state_dict, info, at, names))

    def _write_files(
        self,
        files: RunFiles,
        state_dict: StateDict,
        info: AveragedInfo,
        at: Position,
        names: list[str],
    ) -> None:
        criterion = self._criterion
        info = replace(info, run_id=files.start.run, plain_best=self.plain_best())
        dataset_meta = getattr(self._runner.train_dataloader.dataset, 'metainfo', None)
        checkpoint = weights_file(state_dict, dataset_meta, self._config_text(), info)
        failure = files.write(checkpoint, info, at, names)
        files.prune(self.plan, at.step, criterion)
        if failure is not None:
            raise failure
        if criterion and best_name(self.plan.prefix) in names and info.metrics:
            self._runner.logger.info(
                f'The best {self.plan.prefix} average so far, with {criterion.key} '
                f'{info.metrics[criterion.key]:.4f}, is saved to {names[0]}.'
            )
