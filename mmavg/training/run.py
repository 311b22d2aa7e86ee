"""One training's averaging: sample, score, write and record, in that order."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ContextManager, Iterator, Mapping, Sequence

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from mmavg.averaging.batchnorm import training_batchnorms
from mmavg.averaging.live import LiveTensors
from mmavg.averaging.tensors import first_non_finite
from mmavg.averaging.weights import Overlay, Weights, swapped_in
from mmavg.checkpoint.format import KEY, ROWS_KEY, AveragedInfo, TrackState, builtin
from mmavg.checkpoint.headers import Header
from mmavg.training.course import Course, Extent
from mmavg.training.host import REFRESH_BATCHES, Host, refreshed_statistics
from mmavg.training.search import Search, Width
from mmavg.training.tracks import Track
from mmavg.utils.errors import InputError, WriteError, one_line
from mmavg.utils.files import PathLike, locked
from mmavg.utils.ranks import (
    RankZero,
    entered_on_rank_zero,
    failing_together,
    first_of_any_rank,
    from_all_ranks,
    on_rank_zero,
)
from mmavg.utils.sharding import saves_whole_weights
from mmavg.utils.text import format_score
from mmavg.workdir.folder import Position, RunFolder, continuing, open_record, yardstick_for
from mmavg.workdir.metrics import AUTO, Criterion, Metrics, Preference, scalars
from mmavg.workdir.ranking import Ranking
from mmavg.workdir.record import RAW, UNPREFIXED, File, Start, best_stem
from mmavg.workdir.wording import validation_line

LIVE = Overlay({})
# Closing passes: the other two widths and a refresh. Widths between them then differ by noise.
PASSES_AFTER_A_DECAY = 3
_NO_SAMPLE = 'the run has ended without a sample to average. EMAHook suits one that may stop early.'


@dataclass(frozen=True)
class Plan:
    """What to do with one track's average."""

    name: str
    prefix: str
    track: Track
    asked: Preference = AUTO  # What the user gave mmavg. The start has what the trainer was given.
    scores: bool = True
    keeps_best: bool = True
    max_keep: int = -1
    interval: int = 1  # The average is scored at every such validation, and at the last.

    @property
    def title(self) -> str:
        """Of its scores, in a validation's line."""
        if self.prefix != 'swa_':
            return self.prefix.rstrip('_')
        return self.name[:-4] if self.name in ('SWAHook', 'LAWAHook', 'EMAHook') else 'average'

    def about(self, message: str) -> str:
        return f'{self.name} ({self.prefix}): {message}'


@dataclass(frozen=True)
class Unprefixed:
    """The weights that the trainer's own validation scores."""

    tag: str = RAW
    is_kept: bool = True  # Whether the run sees to it that the best of them are on disk.
    checkpoints_last: bool = False  # Whether the trainer never deletes or rewrites its own.


class Run:
    """All ranks call its methods together, unless one says otherwise.

    Once it is built, no failure in it ends the training. Only a key that cannot rank files does,
    when the validation that shows this has written its weights.
    """

    def __init__(
        self,
        host: Host,
        plans: Sequence[Plan],
        work_dir: Path,
        start: Start,
        extent: Extent,
        resumed: Header | None = None,
        unprefixed: Unprefixed = Unprefixed(),
        option_names: tuple[str, str] = ('metric', 'rule'),
    ) -> None:
        self.plans = plans
        self.last_write_error: WriteError | None = None
        self._host = host
        self._work_dir = work_dir
        self._unprefixed = unprefixed
        self._option_names = option_names
        self._said: set[str] = set()
        self._step = start.step
        self._question: InputError | None = None
        with ExitStack() as stack:
            stack.enter_context(entered_on_rank_zero(locked(work_dir)))
            self._open_folder(work_dir, start, resumed)
            self._course = Course(self._own_folder, host.model, start.step, extent)
            stack.callback(self._course.note)
            stack.callback(register_optimizer_step_pre_hook(self._before_step).remove)
            self._resources = stack.pop_all()
        if resumed is not None and unprefixed.is_kept and not unprefixed.checkpoints_last:
            with self.contained('Keeping the best checkpoint'):
                self._secure_raw(work_dir)

    @property
    def _backup_device(self) -> torch.device | None:
        return next((plan.track.device for plan in self.plans if plan.track.device), None)

    def close(self) -> None:
        """Also after an exception, and on any one rank."""
        self._resources.close()

    def _open_folder(self, work_dir: Path, start: Start, resumed: Header | None) -> None:
        logger = self._host.logger
        record, imported = on_rank_zero(lambda: open_record(work_dir, logger))
        start = continuing(start, resumed, record) if resumed else start
        start = replace(start, yardstick=on_rank_zero(lambda: yardstick_for(start, record)))
        resumed_at = resumed.iteration if resumed else None
        rank_zero = RankZero(
            lambda: RunFolder(record, start, logger, self._host.ending, imported, resumed_at)
        )
        self._folder, self._own_folder = rank_zero.shared, rank_zero.local
        self.start = on_rank_zero(lambda: self._own_folder.start if self._own_folder else start)
        self._folder.remove_leftovers([*UNPREFIXED, *(plan.prefix for plan in self.plans)])

    def add_baseline(
        self, path: PathLike, step: int, loaded: Weights | None = None, known: Metrics | None = None
    ) -> None:
        """Let a checkpoint from before this run's record compete, and keep a copy if it leads.

        `loaded` stands for its weights where the trainer has read them already, and `known` for
        a pass where the trainer has stored their scores.
        """
        with self.contained(f'Scoring {path}'):
            weights = loaded or self._read(Path(path))
            if (metrics := known) is None:
                with swapped_in(self._host.model, weights, self._backup_device):
                    metrics = self._agreed(self._host.score(weights, 'earlier_'))
            criterion, tag = self._criterion(metrics), self._unprefixed.tag
            row = self._folder.row_for(tag, Position(step), metrics)
            row = replace(row, label=f'weights of {Path(path).name}')
            if self._unprefixed.is_kept and self._folder.improves(tag, metrics, criterion):
                with swapped_in(self._host.model, weights, self._backup_device):
                    self._write(row, [best_stem(tag)])
            self._folder.note_baseline(row, path)
            if criterion is not None:
                self._host.logger.info(validation_line(str(path), criterion, {tag: metrics}))

    def _secure_raw(self, work_dir: Path) -> None:
        """The trainer may soon delete the checkpoint that holds the best raw weights."""
        file = self._folder.raw_at_risk(self._unprefixed.tag)
        if file is not None:
            with swapped_in(
                self._host.model, self._read(work_dir / file.path), self._backup_device
            ):
                self._write(replace(file, start=self.start.id), [best_stem(file.tag)])

    def _read(self, path: Path) -> Weights:
        with failing_together():
            weights = self._host.read(path)
        return weights

    @contextmanager
    def contained(self, action: str, plan: Plan | None = None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._survive(action, error, plan)

    def _survive(self, action: str, error: Exception, plan: Plan | None) -> None:
        """On any one rank."""
        if isinstance(error, WriteError):
            self.last_write_error = error
        message = f'{action} failed, and training goes on. {one_line(error)}'
        message = plan.about(message) if plan else message
        if message not in self._said:  # Once, not at every iteration.
            self._said.add(message)
            is_explained = isinstance(error, (InputError, WriteError))
            self._host.logger.error(message, exc_info=None if is_explained else error)
            if self._own_folder is not None:
                self._own_folder.note_problem(self._step, message)

    def warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._host.logger.warning(message)

    def _before_step(self, optimizer: Optimizer, *arguments: object) -> None:
        self._course.read_rate(optimizer)
        for plan in self.plans:
            with self.contained('following a unfrozen parameter', plan):
                plan.track.follow_unfrozen()

    def advance(self, step: int, extent: Extent) -> None:
        """After each step of the training. It takes no other rank."""
        self._step = step
        self._course.advance(step, extent)

    def sample(self, plan: Plan, step: int, previous_update: int | None = None) -> bool:
        """Sample if that is due at the track's `step`, and say whether it did."""
        track = plan.track
        if not track.cadence.samples_at(step, previous_update):
            return False
        # An iteration's sample is not checked: the host would wait for the device each time.
        if track.by_epoch:
            live = LiveTensors(track.model)
            if broken := first_of_any_rank(first_non_finite(live.tensors, live.untrained_names)):
                self.warn(plan.about(f'skipped epoch {step}: {broken} is not finite.'))
                return False
        device = track.device
        try:
            track.sample(step)
        except Exception as error:
            self._survive('sampling', error, plan)
            return False
        if track.device != device:
            self.warn(plan.about('the GPU has no room for the average, so it is kept on the CPU.'))
        return True

    def validate(
        self, at: Position, metrics: Mapping[str, object], weights: Weights = LIVE
    ) -> dict[str, Mapping[str, object]]:
        """After the trainer's own validation of `weights`. Returns each average's metrics."""
        self._step = at.step
        raw = self._agreed(metrics)
        with self.contained('Recording a validation'):
            self._review_unprefixed(at, raw, weights)
        self._course.note()
        scores = {
            p.prefix: self._review(p, at, p.scores) if self._is_due(p) else {} for p in self.plans
        }
        self._ask_for_the_key()
        with self.contained('Showing a validation'):
            self._show(at, raw, scores)
        return scores

    def _show(self, at: Position, raw: Metrics, scores: Mapping[str, Mapping[str, object]]) -> None:
        named = {plan.title: self._agreed(scores[plan.prefix]) for plan in self.plans}
        if criterion := self._criterion(raw or next(filter(None, named.values()), {})):
            line = validation_line(
                f'{self.start.unit} {at.step}', criterion, {self._unprefixed.tag: raw, **named}
            )
            self._host.logger.info(line)

    def _ask_for_the_key(self) -> None:
        question, self._question = self._question, None
        if question is not None:
            raise InputError(f'{question} The weights so far are in {self._work_dir}.')

    def _is_due(self, plan: Plan) -> bool:
        if plan.interval == 1 or self._course.is_complete:
            return True
        return self._folder.count_validations(self._unprefixed.tag) % plan.interval == 0

    def catch_up(self, at: Position, weights: Weights = LIVE) -> None:
        """Make up for the validation of a resumed checkpoint, if a kill cut it short."""
        if self._folder.missed(at, self._unprefixed.tag):
            self._score_unprefixed(at, weights)
        for plan in self.plans:
            if plan.scores and self._is_due(plan) and self._folder.missed(at, plan.prefix):
                self._review(plan, at, True)

    def finish(
        self, at: Position, validates: bool, weights: Weights | None = LIVE
    ) -> Ranking | None:
        """Do what the last validation left undone, pick the widths, and return the verdict.

        `weights` is None if the model no longer has the last ones of the training.
        """
        self._step, self.last_write_error = at.step, None
        self._course.note()
        tag = self._unprefixed.tag
        if validates and weights is not None and not self._folder.scores_at(at, tag):
            self._score_unprefixed(at, weights)
        for plan in self.plans:
            with self.contained('writing', plan):
                self._conclude(plan, at, validates and plan.scores)
        self._course.note(is_end=True)
        self._ask_for_the_key()
        with self.contained('The closing table'):
            self._host.mirror([], self._folder.remove_spare_raw(tag))
            return self._folder.ranking()
        return None

    def states(self) -> dict[str, TrackState]:
        """By prefix. Unless the model is sharded, one rank may call it alone."""
        states = {}
        for plan in self.plans:
            with self.contained('saving the average', plan):
                track = plan.track
                flaw = track.first_non_finite() if track.averages else 'no sample'
                if saves_whole_weights(track.model):  # Then all ranks gather the average, or none.
                    flaw = first_of_any_rank(flaw)
                state = track.state(with_average=flaw is None)
                states[plan.prefix] = replace(state, run_id=self.start.run)
        return states

    @contextmanager
    def saving_checkpoint(self, path: PathLike, at: Position) -> Iterator[None]:
        """Around the trainer's own write. One rank may call it alone."""
        folder, name = self._own_folder, Path(path).name
        if folder is not None:
            with self.contained(f'Checking {name}'):
                folder.make_way_for_checkpoint(Path(path), at)
        yield
        if folder is not None:
            with self.contained(f'Recording {name}'):
                folder.note_checkpoint(str(path), at, self._unprefixed.tag)

    def _agreed(self, metrics: Mapping[str, object]) -> Metrics:
        return on_rank_zero(lambda: scalars(metrics))

    def _swapped_in(self, weights: Weights) -> ContextManager[None]:
        """For an average or the live weights, which leave the frozen parameters alone."""
        for plan in self.plans:
            plan.track.follow_changed()
        frozen = [plan.track.frozen.names for plan in self.plans]
        untouched = set.intersection(*frozen) if frozen else set()
        if isinstance(weights, Overlay):
            untouched -= weights.tensors.keys()
        return swapped_in(self._host.model, weights, self._backup_device, untouched)

    def _criterion(self, metrics: Metrics, plan: Plan | None = None) -> Criterion | None:
        """Of one average, or else of the run. Keys are known only from the first validation on."""
        asked = plan.asked if plan else AUTO
        try:
            criterion = self._folder.criterion(
                metrics, asked, self.start.preference, self._option_names
            )
        except InputError as error:
            if any(each.keeps_best for each in self.plans):
                self._question = self._question or error
            else:
                self.warn(f'No best file can be kept. {error}')
            return None
        if criterion and criterion.warning:
            self.warn(criterion.warning)
        return criterion

    def _score_unprefixed(self, at: Position, weights: Weights) -> None:
        with self.contained('Scoring the last weights'):
            with self._swapped_in(weights):
                metrics = self._agreed(self._host.score(weights, ''))
            self._review_unprefixed(at, metrics, weights)

    def _review_unprefixed(self, at: Position, metrics: Metrics, weights: Weights) -> None:
        for plan in (each for each in self.plans if each.keeps_best):
            self._criterion(metrics, plan)  # Now, although its first sample may be far off.
        tag, criterion = self._unprefixed.tag, self._criterion(metrics)
        is_held = self._unprefixed.checkpoints_last and self._folder.has_file(at, tag)
        needs_a_file = (criterion or self._question) and self._unprefixed.is_kept and not is_held
        if needs_a_file and self._folder.improves(tag, metrics, criterion):
            with self.contained('Keeping the best raw weights'), self._swapped_in(weights):
                self._write(self._folder.row_for(tag, at, metrics), [best_stem(tag)])
        # The row last: after a kill, it shows that the files are done.
        self._folder.note_validation(at, tag, metrics)

    def _review(
        self, plan: Plan, at: Position, scoring: bool, guess: Width | None = None
    ) -> Mapping[str, object]:
        """Score the regular average and write its files. Returns all that the pass gave."""
        given: Mapping[str, object] | None = None
        known: Metrics | None = None
        prefix, width = plan.prefix, guess or plan.track.regular
        with self.contained('writing', plan):
            if not self._is_usable(plan):
                return {}
            batches = self._batches(plan, width)
            weights = self._weights(plan, width, batches, at)
            known = None if guess else self._folder.scores_at(at, prefix).get('')
            if scoring and known is None:
                given = self._score(plan, weights, f'{prefix} average')
            metrics = known or self._agreed(given or {})
            info = self._info(plan, width, batches, metrics, at)
            criterion = self._criterion(metrics, plan) if plan.keeps_best else None
            if criterion and metrics and criterion.key not in metrics:
                self.warn(plan.about(f'its pass gave no {criterion.key}, so it cannot compete.'))
            stems = [f'{prefix}model_{at.step}']
            if guess or (criterion and metrics):
                is_best = self._folder.improves(prefix, metrics, None if guess else criterion)
                stems = [best_stem(prefix), *stems] if is_best else stems
            with self.contained('writing', plan):
                self._write_average(plan, weights, info, at, stems)
            if given is not None:
                self._folder.note_validation(at, prefix, metrics, info.label)
            if plan.max_keep > 0:
                self._host.mirror([], self._folder.prune(prefix, plan.max_keep, at.step, criterion))
        return given or known or {}

    def _conclude(self, plan: Plan, at: Position, scoring: bool) -> None:
        track, prefix = plan.track, plan.prefix
        if not track.n_averaged and at.step:
            self.warn(plan.about(_NO_SAMPLE))
        if track.guess and not scoring:
            self._review(plan, at, False, track.guess)
            return
        is_scored = '' in self._folder.scores_at(at, prefix)
        if not self._folder.has_file(at, prefix) or (scoring and not is_scored):
            self._review(plan, at, scoring)
        known = self._folder.scores_at(at, prefix)
        if track.budget and plan.keeps_best and '' in known and self._is_usable(plan):
            self._pick(plan, at, known)

    def _pick(self, plan: Plan, at: Position, known: Mapping[str, Metrics]) -> None:
        """Spend the budget on other widths. The best file takes each that beats it."""
        track, prefix = plan.track, plan.prefix
        batches = self._batches(plan, Width(None, refreshed=True))
        built: dict[Width, Weights] = {}

        def info_of(width: Width, metrics: Metrics) -> AveragedInfo:
            return self._info(plan, width, batches if width.refreshed else 0, metrics, at)

        def weights_of(width: Width) -> Weights:
            if width not in built:
                built[width] = self._weights(plan, width, batches if width.refreshed else 0, at)
            return built[width]

        def score(width: Width) -> Metrics:
            label = info_of(width, {}).label
            if (metrics := known.get('' if width == track.regular else label)) is not None:
                return metrics
            with self.contained(f'the {label}', plan):
                if (given := self._score(plan, weights_of(width), label)) is not None:
                    metrics = self._agreed(given)
                    self._folder.note_validation(at, prefix, metrics, label, True)
                    if criterion := self._criterion(metrics, plan):
                        shown = format_score(criterion.score(metrics))
                        self._host.logger.info(plan.about(f'{label}: {criterion.key} {shown}'))
            return metrics or {}

        def write(width: Width, metrics: Metrics) -> None:
            with self.contained('writing', plan):
                self._write_average(
                    plan, weights_of(width), info_of(width, metrics), at, [best_stem(prefix)]
                )

        budget = track.budget
        if self._folder.has_decayed():
            budget = min(budget, PASSES_AFTER_A_DECAY)
        search = Search(
            self._folder,
            prefix,
            1 + budget,
            score,
            lambda m: self._criterion(m, plan),
            write,
        )
        track.explore(search, batches > 0)

    def _is_usable(self, plan: Plan) -> bool:
        track = plan.track
        if not all(from_all_ranks(track.is_ready)):
            return False
        broken = first_of_any_rank(track.first_non_finite())
        if broken:
            message = f'{broken} is not finite, so the average is not written.'
            # A window recovers by itself; other averages would stay NaN for good.
            if not track.method.n_snapshots:
                message += ' With the next sample, a new average starts.'
                track.forget()
            self._host.logger.warning(plan.about(message))
            self._folder.note_problem(self._step, plan.about(message))
        return broken is None

    def _batches(self, plan: Plan, width: Width) -> int:
        """For the BatchNorm refresh: as configured, or else as many as are of use."""
        if not width.refreshed or plan.track.update_bn:
            return plan.track.update_bn
        with self._swapped_in(LIVE):
            trains_statistics = bool(training_batchnorms(self._host.model))
        return min(REFRESH_BATCHES, self._host.refresh_batches) if trains_statistics else 0

    def _weights(self, plan: Plan, width: Width, batches: int, at: Position) -> Weights:
        weights = plan.track.weights_of(width)
        if not batches:
            return weights
        with self._swapped_in(weights):
            return refreshed_statistics(self._host, weights, batches, at.step)

    def _score(self, plan: Plan, weights: Weights, name: str) -> Mapping[str, object] | None:
        """None if the pass failed. The weights are then still worth a file."""
        self._host.logger.debug(f'Validating the {name}')
        with self.contained('scoring', plan), self._swapped_in(weights):
            metrics = self._host.score(weights, plan.prefix)
            if not metrics:
                self.warn(f'The evaluator returned no metrics for the {plan.prefix} average.')
            return metrics
        return None

    def _info(
        self, plan: Plan, width: Width, batches: int, metrics: Metrics, at: Position
    ) -> AveragedInfo:
        track = plan.track
        return AveragedInfo(
            builtin(track.method_of(width).describe()),
            track.mode,
            track.n_averaged,
            list(track.sampled),
            at.step,
            batches,
            metrics,
            track.by_epoch,
            plan.prefix,
            self.start.run,
        )

    def _write_average(
        self, plan: Plan, weights: Weights, info: AveragedInfo, at: Position, stems: list[str]
    ) -> None:
        with self._swapped_in(weights):
            row = self._folder.row_for(plan.prefix, at, info.metrics, info.label)
            self._write(row, stems, info)

    def _write(self, row: File, stems: list[str], info: AveragedInfo | None = None) -> None:
        """The weights that the model holds."""
        writer = self._host.writer()
        meta: dict[str, Any] = {KEY: info.stored()} if info else {}
        paths, failure = self._folder.write(
            lambda path, rows: writer(path, {**meta, ROWS_KEY: rows}), row, stems
        )
        self._host.mirror(paths, [])
        if failure is not None:
            raise failure
