"""One runner's training: it owns the tracks, the record and the files, and orders the steps."""

from __future__ import annotations

import os
import uuid
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, reduce
from pathlib import Path
from typing import Callable, Iterator, Sequence

from mmengine.runner import Runner

from mmavg.averaging.live import LiveTensors
from mmavg.averaging.tensors import first_non_finite
from mmavg.checkpoint.format import KEY, START_KEY, Checkpoint, TrackState
from mmavg.checkpoint.headers import Header
from mmavg.compat.runners import around_saving
from mmavg.compat.sharding import saves_whole_weights
from mmavg.errors import WriteError, one_line
from mmavg.hooks import checks, notices, resuming, run_facts
from mmavg.hooks.output import Position, RunFiles
from mmavg.hooks.plan import Plan
from mmavg.hooks.publishing import publish, published_keys
from mmavg.hooks.reviewer import Reviewer
from mmavg.ranks import first_of_any_rank, on_rank_zero
from mmavg.record.metrics import Wanted, scalars
from mmavg.record.rows import Start
from mmavg.scoring.scorer import Scorer
from mmavg.scoring.weights import Overlay


class Session:
    """Once it is built, no failure in it ends the training."""

    def __init__(
        self, runner: Runner, plans: Sequence[Plan], loaded: resuming.Loaded | None
    ) -> None:
        self._runner = runner
        self._plans = plans
        self._plain = run_facts.plain_weights(runner)
        self._is_training = True
        self._failures: set[str] = set()
        # Completed. The runner's own counts lag while its checkpoint is saved.
        self.epoch, self.iteration = runner.epoch, runner.iter
        self.last_write_error: WriteError | None = None

        checks.check_setup(runner, plans)
        if loaded is not None:
            resuming.resume_run(runner, loaded)
        for plan in plans:
            notices.announce(runner, plan)
            if loaded is not None:
                resuming.resume_track(runner, plan, loaded)
            checks.check_plan(runner, plan)

        wishes = run_facts.saver_wishes(runner)
        self._files: RunFiles | None = None
        self._start = on_rank_zero(lambda: self._open_files(wishes, loaded))
        config_text = lru_cache(None)(lambda: runner.cfg.pretty_text)  # It takes up to seconds.
        self._reviewers = [
            Reviewer(
                runner, plan, reduce(Wanted.over, wishes, plan.wanted), self._files, config_text
            )
            for plan in plans
        ]
        self._stop_watching_saves = around_saving(runner, self._saving)

    def _open_files(self, wishes: list[Wanted], loaded: resuming.Loaded | None) -> Start:
        runner, identity = self._runner, uuid.uuid4().hex
        wanted = reduce(Wanted.over, [*(plan.wanted for plan in self._plans), *wishes], Wanted())
        start = Start(
            id=identity,
            run=identity,
            unit=run_facts.unit_name(run_facts.counts_epochs(runner)),
            log=runner.timestamp,
            step=run_facts.file_step(runner),
            key=wanted.key,
            rule=wanted.rule,
            setup=run_facts.setup_of(runner),
        )
        prefixes, out_dirs = [plan.prefix for plan in self._plans], run_facts.out_dirs(runner)
        resumed = loaded.header if loaded else None
        self._files = RunFiles(Path(runner.work_dir), start, resumed, prefixes, out_dirs)
        return self._files.start

    @property
    def _position(self) -> Position:
        step = self.epoch if run_facts.counts_epochs(self._runner) else self.iteration
        return Position(step, self.epoch, self.iteration)

    @contextmanager
    def _contained(self, action: str, plan: Plan | None = None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, WriteError) and not self._is_training:
                self.last_write_error = error
            message = f'{action} failed, and the raw run is untouched. {one_line(error)}'
            if message not in self._failures:  # Once, not at every iteration.
                self._failures.add(message)
                self._runner.logger.error(
                    f'{plan.name} ({plan.prefix}): {message}' if plan else message
                )

    def sample(self, plan: Plan, step: int) -> None:
        runner, track = self._runner, plan.track
        if not track.cadence.samples_at(step):
            return
        # An iteration's sample is not checked: the host would wait for the device each time.
        if track.by_epoch and (broken := _non_finite_in(runner)):
            plan.log(runner, f'skipped epoch {step}: {broken} is not finite.', 'warning')
            return
        with self._contained('sampling', plan):
            track.sample(step)
            if plan.write_back and track.is_ready:
                track.averages[0].copy_to(runner.model)
                for optimizer in run_facts.optimizers(runner) if plan.reset_optimizer else ():
                    optimizer.state.clear()

    def validate(self, metrics: dict[str, object]) -> None:
        """After the runner's own validation, whose `metrics` gain the averages' scores."""
        scores: dict[str, dict[str, object]] = {plan.prefix: {} for plan in self._plans}
        if self._is_training:
            self._note_plain(metrics)
            for reviewer in self._reviewers:
                with self._contained('writing', reviewer.plan):
                    reviewer.review(self._position, scores[reviewer.plan.prefix])
        publish(self._runner, metrics, scores)

    def _note_plain(self, metrics: dict[str, object]) -> None:
        if self._files is not None:
            with self._contained('Recording a validation'):
                self._files.note_validation(self._position, self._plain, scalars(metrics))

    def _ask(self, question: Callable[[RunFiles], object]) -> bool:
        return on_rank_zero(lambda: self._files is not None and bool(question(self._files)))

    def _is_scored(self, weights: str) -> bool:
        return self._ask(lambda files: files.scores_at(self._position, weights))

    def _has_file(self, weights: str) -> bool:
        return self._ask(lambda files: files.has_file(self._position, weights))

    def catch_up(self) -> None:
        """Make up for a validation that a kill cut short, which MMEngine does not repeat."""
        if not run_facts.validation_is_due(self._runner):
            return
        if not self._ask(lambda files: files.knows_the_past):
            return
        self._score_plain()
        for reviewer in self._reviewers:
            if reviewer.plan.scores and not self._is_scored(reviewer.plan.prefix):
                with self._contained('writing', reviewer.plan):
                    reviewer.review(self._position, {})

    def _score_plain(self) -> None:
        if not self._is_scored(self._plain) and self._has_file(self._plain):
            with self._contained('Scoring the checkpoint'):
                weights = Overlay(run_facts.stock_ema_tensors(self._runner))
                self._note_plain(Scorer(self._runner).score(weights, ''))

    def save_into(self, checkpoint: Checkpoint) -> None:
        checkpoint['meta'][START_KEY] = self._start.id
        for reviewer in self._reviewers:
            plan = reviewer.plan
            with self._contained('saving the average', plan):
                published = published_keys(self._runner, plan.prefix)
                state = replace(
                    self._state_of(plan), plain_best=reviewer.plain_best(), published=published
                )
                checkpoint.setdefault(KEY, {})[plan.prefix] = state.stored()

    def _state_of(self, plan: Plan) -> TrackState:
        track = plan.track
        flaw = track.first_non_finite() if track.averages else 'no sample'
        if saves_whole_weights(self._runner.model):  # Then all ranks gather the average, or none.
            flaw = first_of_any_rank(flaw)
        return replace(track.state(with_average=flaw is None), run_id=self._start.run)

    def as_loaded(self) -> resuming.Loaded:
        header = Header(iteration=self.iteration, start=self._start.id, run_ids=(self._start.run,))
        return resuming.Loaded(header, {plan.prefix: self._state_of(plan) for plan in self._plans})

    @contextmanager
    def _saving(self, folder: str, name: str) -> Iterator[None]:
        files, path, at = self._files, os.path.join(folder, name), self._position
        if files is not None:
            with self._contained(f'Checking {name}'):
                files.make_way_for_checkpoint(Path(path))
        yield
        if files is not None:
            with self._contained(f'Recording {name}'):
                files.note_checkpoint(path, at, self._plain)

    def finish(self) -> None:
        runner, at = self._runner, self._position
        self._is_training = False
        validates = runner.val_loop is not None and at.step >= run_facts.val_begin(runner)
        if validates:
            self._score_plain()
        for reviewer in self._reviewers:
            with self._contained('writing', reviewer.plan):
                reviewer.conclude(at, validates)
        if self._files is not None:
            with self._contained('The closing table'):
                runner.logger.info(
                    notices.closing_text(runner, self._plans, self._files.keeper.current())
                )

    def close(self) -> None:
        """Also after an exception."""
        self._is_training = False
        self._stop_watching_saves()


def _non_finite_in(runner: Runner) -> str | None:
    live = LiveTensors(runner.model)
    return first_of_any_rank(first_non_finite(live.tensors, live.untrained_names))
