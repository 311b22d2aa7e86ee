"""One launch of a training, from the opening of its work dir to the naming of its best file."""

from __future__ import annotations

import gc
import weakref
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence

from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from mmavg.averaging.live import LiveTensors
from mmavg.averaging.tensors import first_non_finite
from mmavg.averaging.weights import LIVE, Weights
from mmavg.training import shards
from mmavg.training.candidate import Candidate, Place, Role
from mmavg.training.evaluator import Evaluator
from mmavg.training.failures import Failures
from mmavg.training.host import Host
from mmavg.training.in_hand import AverageInHand
from mmavg.training.keeper import Keeper
from mmavg.training.learning_rate import RateWatch
from mmavg.training.metric_choice import MetricChoice
from mmavg.training.outcome import Outcome
from mmavg.training.saved_state import Lineage, saved_state
from mmavg.training.tracks import Track, WidthsTrack
from mmavg.utils.errors import InputError
from mmavg.utils.files import PathLike
from mmavg.utils.ranks import (
    collective,
    failing_together,
    first_of_any_rank,
    from_all_ranks,
    is_rank_zero,
    talk_through,
)
from mmavg.utils.signals import signals_held
from mmavg.workdir.folder import Position
from mmavg.workdir.metrics import AUTO, Metrics, Preference, scalars
from mmavg.workdir.numbers import format_score
from mmavg.workdir.ranking import summary
from mmavg.workdir.record import RunRecord
from mmavg.workdir.rows import RAW_TAGS, Start
from mmavg.workdir.wording import format_ranking, validation_line

Scores = Mapping[str, object]  # All that a pass gives, which need not be numbers.
_NO_SAMPLE = 'the run has ended without a sample to average. An EMA suits one that may stop early.'
_RUNS_BY_FOLDER: weakref.WeakValueDictionary[Path, Run] = weakref.WeakValueDictionary()


class Run:
    """Decides when the tracks sample, and which candidates are scored and kept.

    Making one is a collective call, which locks the work dir until `close`. From then on, no
    failure of the averaging ends the training. Only a key that cannot rank files does, once the
    validation that shows this has written its weights.

    Args:
        host: Does what only the trainer knows.
        tracks: The averages, resumed if they are to be.
        work_dir: The folder for the averaged weights and the record of their scores.
        at: Where the training is.
        resumed: The start that this one goes on from, unless the host knows that.
        asked: The key that the user gave mmavg, unless the host knows that.
    """

    @collective
    def __init__(
        self,
        host: Host,
        tracks: Sequence[Track],
        work_dir: Path,
        at: Position,
        resumed: Lineage | None = None,
        asked: Preference = AUTO,
    ) -> None:
        self.host = host
        self.tracks = tracks
        self.work_dir = work_dir
        self.outcome: Outcome | None = None  # Set by `conclude`.
        self._rates = rates = RateWatch(host.model)
        self._evaluator = Evaluator(host, tracks, rates.optimizers)
        self._scored_ahead: dict[str, Scores] = {}  # By prefix, until the raw pass is done.
        talk_through(next(host.model.parameters(), None))
        _close_other_run_in(work_dir, resumed)
        with ExitStack() as stack:
            stack.enter_context(Keeper.locking(work_dir))
            self.keeper = keeper = self._open_keeper(at, resumed, asked)
            self.failures = Failures(host.logger, keeper.note_problem)
            keeper.note_progress(rates.rate, is_due=True)
            # None of these refers to the run, so that it closes when its program drops it.
            stack.callback(self._evaluator.end_raw_pass)
            stack.callback(lambda: keeper.note_progress(rates.rate, is_due=True))
            stack.callback(_before_each_optimizer_step(self._before_step).remove)
            self._closer = weakref.finalize(self, stack.pop_all().close)
        _RUNS_BY_FOLDER[work_dir.resolve()] = self
        traits = host.traits
        if keeper.start.parent and traits.can_save_raw and not traits.keeps_checkpoints:
            self._copy_best_checkpoint()

    @collective
    def _open_keeper(self, at: Position, resumed: Lineage | None, asked: Preference) -> Keeper:
        """Record this start, and make the keeper for it."""
        host = self.host

        def new_start(record: RunRecord) -> Start:
            start = host.new_start(record, at)
            start = replace(start, **vars(asked.over(start.preference)))
            if resumed is None:
                return start
            parent = resumed.start if resumed.start in record.starts else None  # Another folder's.
            return replace(start, run=resumed.run, parent=parent)

        tags = [*RAW_TAGS, *(track.prefix for track in self.tracks)]
        opened = Keeper.open_folder(
            host, lambda: host.read_record(self.work_dir), new_start, at, tags
        )
        wishes = [track.config.asked for track in self.tracks if track.config.keeps_best]
        configured = opened.folder.start.preference
        metric = MetricChoice(configured, wishes, host.traits.option_names, host.logger.warning)
        return Keeper(host, self._evaluator, opened, metric)

    @property
    def at(self) -> Position:
        """How far the training is."""
        return self.keeper.at

    @property
    def lineage(self) -> Lineage:
        """What a later start needs in order to go on from this one."""
        return Lineage(self.keeper.start.id, self.keeper.start.run)

    @property
    def is_open(self) -> bool:
        """Whether it holds the work dir."""
        return self._closer.alive

    @property
    def has_an_unknown_past(self) -> bool:
        """Whether it resumes a training that the work dir's record does not know."""
        return self.keeper.start.step > 0 and self.keeper.start.parent is None

    def close(self) -> None:
        """Release the work dir."""
        self._closer()

    # While it trains.

    def advance(self, at: Position) -> None:
        """Note how far the training is."""
        ends_an_epoch = at.total_unit == 'epoch' and at.epoch != self.at.epoch
        self.keeper.advance(at)
        self.keeper.note_progress(self._rates.rate, is_due=ends_an_epoch)

    def step(self, at: Position) -> None:
        """Advance after an optimizer step, and let each track sample if that is due."""
        previous = self.at.step
        self.advance(at)
        for track in self.tracks:
            self.sample(track, at.step, previous)  # Two optimizers count two steps at once.

    def sample(self, track: Track, step: int, previous_update: int | None = None) -> bool:
        """Sample if that is due at the track's `step`, and say whether it did.

        It is not checked for NaN, for which the host would have to wait for the device.
        """
        if not track.sampling.cadence.samples_at(step, previous_update):
            return False
        try:
            track.sample(step)
        except Exception as error:
            self.failures.note_own('sampling', error, track)
            return False
        return True

    @collective
    def sample_epoch(self, track: Track, epoch: int) -> bool:
        """Sample at the end of an epoch as `sample` does, unless a weight is not finite."""
        if not track.sampling.cadence.samples_at(epoch):
            return False
        live = LiveTensors(track.model)
        if broken := first_of_any_rank(first_non_finite(live.tensors, live.untrained_names)):
            self.failures.warn(track.about(f'skipped epoch {epoch}: {broken} is not finite.'))
            return False
        return self.sample(track, epoch)

    def _before_step(self, optimizer: Optimizer) -> None:
        """Note the learning rate, and follow parameters that were unfrozen for this step."""
        self._rates.read(optimizer)
        for track in self.tracks:
            try:
                track.follow_unfrozen()
            except Exception as error:
                self.failures.note_own('following an unfrozen parameter', error, track)

    @collective
    def _share_failures(self) -> None:
        """Have rank 0 log and record what has failed on another rank alone."""
        for rank, messages in enumerate(from_all_ranks(self.failures.take_unshared())):
            for message in messages:
                self.failures.note_of_rank(rank, message)

    @contextmanager
    def saving_checkpoint(self, path: PathLike) -> Iterator[None]:
        """Surround the trainer's own write, so that its checkpoint competes."""
        name = Path(path).name
        with self.failures.survived(f'Checking {name}'):
            self.keeper.make_way_for_checkpoint(Path(path))
        yield
        with self.failures.survived(f'Recording {name}'):
            self.keeper.note_checkpoint(str(path))

    @collective
    def state_dict(self, with_averages: bool = True) -> dict[str, Any]:
        """Make the state for a checkpoint. Other ranks take part only if the model is sharded."""
        states = {}
        for track in self.tracks:
            with self.failures.survived('saving the average', track):
                is_wanted = with_averages and bool(track.averages)
                flaw = track.first_non_finite() if is_wanted else 'nothing to save'
                if shards.are_gathered(track.model):  # Then all ranks gather the average, or none.
                    flaw = first_of_any_rank(flaw)
                states[track.prefix] = track.state(with_average=flaw is None)
        return saved_state(self.host.model, self.lineage, self.at.step, states)

    def average_in_hand(self) -> AverageInHand:
        """Take the running average, or the best one's file once scores have chosen that."""
        if self.outcome is not None and self.outcome.named.score is not None:
            return AverageInHand.of_file(self.host.model, self.outcome, self.host.load)
        return AverageInHand.of_track(self.tracks[0], self._evaluator)

    # The one path of all candidates.

    @collective
    @signals_held()
    def _score_and_keep(
        self,
        candidate: Candidate,
        track: Track | None = None,
        scores: Scores | None = None,
        can_score: bool = True,
    ) -> Scores:
        """Score a candidate unless it has scores, and hand it to the keeper. Returns the scores."""
        subject = '' if track else f' the {candidate.label or "raw weights"}'
        if scores is None:
            scores = self.keeper.known(candidate)
        if scores is None and can_score:
            with self.failures.survived(f'scoring{subject}', track):
                scores = self._evaluator.score(candidate)
                if track is not None and not scores:
                    nothing = f'The evaluator returned no metrics for the {track.prefix} average.'
                    self.failures.warn(nothing)
        with self.failures.survived(f'writing{subject}', track):
            self.keeper.submit(candidate, scores)
        return scores or {}

    @collective
    @signals_held()
    def _keep_average(self, track: Track, can_score: bool, role: Role = Role.VALIDATION) -> Scores:
        """Send the average that each validation scores down that path, if it is usable."""
        with self.failures.survived('writing', track):
            if self._is_usable(track):
                candidate = track.candidate(self.at.step, role=role)
                batches = None if role is Role.UNSCORED else track.config.update_bn
                candidate = self._refreshed(candidate, track, batches)
                track.refreshed = candidate.weights
                return self._score_and_keep(candidate, track, can_score=can_score)
        return {}

    @collective
    def _refreshed(self, candidate: Candidate, track: Track, batches: int | None) -> Candidate:
        """Refresh BatchNorm on that many batches, or for None on as many as are of use.

        If that fails, the average is still worth its score and its file as it is.
        """
        with self.failures.survived('the BatchNorm refresh', track):
            if batches is None:
                batches = self._evaluator.useful_refresh_batches()
            return self._evaluator.refreshed(candidate, batches, self.at.step)
        return candidate

    def _raw(self, weights: Weights = LIVE) -> Candidate:
        traits = self.host.traits
        return Candidate(traits.raw_tag, weights, may_be_best=traits.can_save_raw)

    @collective
    def _is_usable(self, track: Track) -> bool:
        """Tell whether the average has enough samples, and is finite, on every rank."""
        findings = from_all_ranks((track.is_ready, track.first_non_finite()))
        if not all(is_ready for is_ready, _ in findings):
            return False
        broken = next((name for _, name in findings if name), None)
        if broken is None:
            return True
        message = f'{broken} is not finite, so the average is not written.'
        # A window recovers by itself; other averages would stay NaN for good.
        if not track.sampling.method.n_snapshots:
            message += ' With the next sample, a new average starts.'
            track.forget()
        self.host.logger.warning(track.about(message))
        self.keeper.note_problem(track.about(message))
        return False

    # A validation.

    @collective
    def before_validation(self) -> dict[str, Any]:
        """Score the averages ahead of the trainer's own validation, and return those scores.

        That validation then draws the same random numbers, and what it writes stays.
        """
        self._share_failures()
        self._evaluator.note_random_state()
        number = self.keeper.validations
        if self.keeper.known(self._raw()) is None:
            number += 1
        self._scored_ahead = {}
        # A lazy layer that only validations reach must get its weights in the trainer's own.
        lazy_layer = first_of_any_rank(next(iter(LiveTensors(self.host.model).lazy), None))
        if lazy_layer is None:
            for track in self._tracks_due_at(number):
                self._scored_ahead[track.prefix] = self._keep_average(track, track.config.is_scored)
        self._evaluator.watch_raw_pass()
        return self._with_prefixes(self._scored_ahead)

    @collective
    def validate(self, scores: Scores | None = None, weights: Weights = LIVE) -> dict[str, Any]:
        """Keep the raw weights and the averages, and return the scores of all under their keys.

        Args:
            scores: Of the trainer's own validation. Without them, the raw weights are scored here.
            weights: What that validation scored, if the model no longer has it.
        """
        try:
            if scores is None:
                self.before_validation()
                scores = self._evaluator.score_raw()
            return self._after_validation(scores, weights)
        except BaseException:
            self.close()  # So that a mended program may start anew in the folder.
            raise

    @collective
    @signals_held()
    def _after_validation(self, raw_scores: Scores, weights: Weights) -> dict[str, Any]:
        """Keep the raw weights with their scores, and any average that is still due."""
        averaged, self._scored_ahead = self._scored_ahead, {}
        raw = replace(self._raw(weights), scored_as=self._evaluator.end_raw_pass())
        self._score_and_keep(raw, scores=raw_scores)
        self.keeper.note_progress(self._rates.rate, is_due=True)
        shown = {raw.tag: scalars(raw_scores)}
        for track in self._tracks_due_at(self.keeper.validations):
            if track.prefix not in averaged:
                averaged[track.prefix] = self._keep_average(track, track.config.is_scored)
            shown[track.title] = scalars(averaged[track.prefix])
            self._warn_of_a_missing_key(track, shown[track.title])
        self._check_metric()
        self._log_scores(f'{self.at.unit} {self.at.step}', shown)
        return {**raw_scores, **self._with_prefixes(averaged)}

    def _tracks_due_at(self, validation: int) -> list[Track]:
        """List the tracks that are scored at the run's validation of that number."""
        if self.at.is_end:
            return list(self.tracks)
        return [track for track in self.tracks if validation % track.config.eval_interval == 0]

    def _with_prefixes(self, by_prefix: Mapping[str, Scores]) -> dict[str, Any]:
        """Merge the averages' scores under the keys that the host logs them by."""
        return {
            self.host.averaged_key(key, prefix): value
            for prefix, scores in by_prefix.items()
            for key, value in scores.items()
        }

    def _warn_of_a_missing_key(self, track: Track, scores: Metrics) -> None:
        criterion = self.keeper.metric.criterion(track.config.asked)
        if track.config.keeps_best and criterion and scores and criterion.key not in scores:
            lack = f'its pass gave no {criterion.key}, so it cannot compete.'
            self.failures.warn(track.about(f'{lack} {self.host.traits.key_remedy}'.strip()))

    def _check_metric(self) -> None:
        """End the training if no metric can rank its files."""
        if (error := self.keeper.metric.error) is not None:
            raise InputError(f'{error} The weights so far are in {self.work_dir}.')

    def _log_scores(self, when: str, scores: Mapping[str, Metrics]) -> None:
        if (criterion := self.keeper.metric.criterion()) is not None:
            self.host.logger.info(validation_line(when, criterion, scores))

    # What was there before this start.

    @collective
    def catch_up(self, weights: Weights = LIVE) -> None:
        """Make up for the validation of a resumed checkpoint, if a kill cut it short."""
        raw, number = self._raw(weights), self.keeper.validations
        raw_is_missing = self.keeper.missed(raw.tag)
        if raw_is_missing:
            number += 1
        for track in self._tracks_due_at(number):
            if track.config.is_scored and self.keeper.missed(track.prefix):
                self._keep_average(track, can_score=True)
        if raw_is_missing:
            self._score_and_keep(raw)

    @collective
    @signals_held()
    def add_baseline(
        self, path: PathLike, step: int, loaded: Weights | None = None, known: Metrics | None = None
    ) -> None:
        """Let a checkpoint from before this run's record compete, and keep a copy if it leads.

        `loaded` stands for its weights where the trainer has read them already, and `known` for
        a pass where the trainer has stored their scores.
        """
        with self.failures.survived(f'Reading {path}'):
            baseline = replace(
                self._raw(loaded or self._load(Path(path))),
                role=Role.BASELINE,
                label=f'weights of {Path(path).name}',
                place=Place(step),
                path=path,
            )
            if scores := scalars(self._score_and_keep(baseline, scores=known)):
                self._log_scores(str(path), {baseline.tag: scores})

    @collective
    @signals_held()
    def _copy_best_checkpoint(self) -> None:
        """Copy the best raw weights out of a checkpoint that the trainer may soon delete."""
        with self.failures.survived('Keeping the best checkpoint'):
            if (file := self.keeper.raw_at_risk()) is not None:
                weights = self._load(self.work_dir / file.path)
                place = Place(file.step, file.iteration)
                copy = Candidate(file.tag, weights, Role.COPY, file.label, place=place)
                self._score_and_keep(copy, scores=file.metrics)

    @collective
    def _load(self, path: Path) -> Weights:
        with failing_together():
            weights = self.host.load(path)
        return weights

    # The end.

    @collective
    def conclude(self, weights: Weights = LIVE) -> None:
        """Do what the last validation left undone, try the other widths, and name the best file."""
        self.outcome = self.failures.write_error = None
        self.keeper.note_progress(self._rates.rate, is_due=True)
        raw, can_validate = self._raw(weights), self.host.can_validate()
        self._share_failures()
        for track in self.tracks:
            self._keep_last_average(track, can_validate and track.config.is_scored)
        if can_validate and self.keeper.known(raw) is None:
            self._score_and_keep(raw)
        for track in self.tracks:
            self._try_other_widths(track)
        if not self._evaluator.is_raw_last:
            # So that predictions which the user's code writes in each pass end as the raw model's.
            with signals_held(), self.failures.survived('scoring the raw weights'):
                self._evaluator.score(raw)
        self.keeper.note_progress(self._rates.rate, is_due=True, is_end=True)
        self._check_metric()
        with self.failures.survived('Naming the best file'):
            self._name_the_best_file()

    @collective
    def _keep_last_average(self, track: Track, can_score: bool) -> None:
        """Write and score the run's last average, unless its last validation has done so."""
        if not track.n_averaged and self.at.step:
            self.failures.warn(track.about(_NO_SAMPLE))
        if isinstance(track, WidthsTrack) and not can_score:
            # With nothing to choose by, the default width becomes the best file.
            self._keep_average(track, can_score=False, role=Role.UNSCORED)
            return
        lacks_scores = can_score and self.keeper.known(Candidate(track.prefix)) is None
        if not self.keeper.has_file(track.prefix) or lacks_scores:
            self._keep_average(track, can_score)

    @collective
    def _try_other_widths(self, track: Track) -> None:
        """Score the widths that no validation scores, and then the best with a refresh."""
        passes = track.config.budget - 1  # The last pass is the raw weights'.
        criterion = self.keeper.metric.criterion(track.config.asked)
        is_scored = self.keeper.known(Candidate(track.prefix)) is not None
        if passes < 1 or criterion is None or not (track.config.keeps_best and is_scored):
            return
        if not self._is_usable(track):
            return
        indices = range(1, min(len(track.methods), 1 + passes))
        others = [track.candidate(self.at.step, index, Role.FINAL) for index in indices]
        for candidate in others:
            self._try_at_the_end(candidate, track)
        if passes > len(others):
            tried = [track.candidate(self.at.step), *others]
            best = max(tried, key=lambda each: criterion.signed_score(self.keeper.known(each)))
            best = replace(best, role=Role.FINAL, numbered_files=0)
            with signals_held():
                refreshed = self._refreshed(best, track, batches=None)
            if refreshed is not best:
                self._try_at_the_end(refreshed, track)

    @collective
    def _try_at_the_end(self, candidate: Candidate, track: Track) -> None:
        """Score and keep a candidate of the final search, and log its score."""
        is_new = self.keeper.known(candidate) is None
        scores = scalars(self._score_and_keep(candidate, track))
        criterion = self.keeper.metric.criterion(track.config.asked)
        if is_new and scores and criterion is not None:
            score = format_score(criterion.score(scores), criterion.key)
            self.host.logger.info(track.about(f'{candidate.label}: {criterion.key} {score}'))

    @collective
    def _name_the_best_file(self) -> None:
        """Rank the run's files, and tell the log and the trackers."""
        self.keeper.remove_spare_raw()
        ranking = self.keeper.ranking()
        self.outcome = Outcome.of(ranking)
        if is_rank_zero():
            self.host.logger.info(f'Weight averaging results\n{format_ranking(ranking)}')
        self.host.log_best(*summary(ranking))

    @property
    def has_a_result(self) -> bool:
        """Whether `conclude` has named a best file, with a score if any could be had."""
        if self.outcome is None:
            return False
        return self.outcome.named.score is not None or not self.host.can_validate()

    def check_written(self) -> None:
        """Raise the error of a write in `conclude`, unless a scored file stands for the run."""
        is_scored = self.outcome is not None and self.outcome.named.score is not None
        if not is_scored and self.failures.write_error is not None:
            raise self.failures.write_error

    def outcome_so_far(self) -> Outcome | None:
        """Find the best file, also before the end or after an exception."""
        return self.outcome or Outcome.on_disk(self.work_dir, self.keeper.start.run)


@collective
def _close_other_run_in(work_dir: Path, resumed: Lineage | None) -> None:
    """Close this program's earlier run in the folder if it is the resumed one, or else refuse.

    The folder's lock keeps out only other processes.
    """

    def other() -> Run | None:
        run = _RUNS_BY_FOLDER.get(work_dir.resolve())
        return run if run is not None and run.is_open else None

    if other() is not None:
        gc.collect()  # A run that an exception has ended may linger in a cycle.
    with failing_together():
        if (run := other()) is not None:
            if resumed is None or resumed.run != run.lineage.run:
                raise InputError(
                    f'Another training of this program is still writing in {work_dir}. '
                    'Give each model a work_dir of its own, or finish() the other one first.'
                )
            run.close()


def _before_each_optimizer_step(method: Callable[[Optimizer], None]) -> RemovableHandle:
    """Have torch call `method` before any optimizer steps, for as long as its object lives."""
    reference = weakref.WeakMethod(method)

    def call(optimizer: Optimizer, *arguments: object) -> None:
        if (alive := reference()) is not None:
            alive(optimizer)

    return register_optimizer_step_pre_hook(call)
