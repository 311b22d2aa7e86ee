"""The engine: sample, score, write and record, in that order."""

from __future__ import annotations

import gc
import weakref
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence

from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from mmavg.averaging.isolation import Excerpt
from mmavg.averaging.live import LiveTensors
from mmavg.averaging.methods import Method
from mmavg.averaging.tensors import first_non_finite
from mmavg.averaging.weights import Weights
from mmavg.checkpoint.format import KEY, ROWS_KEY, AveragedInfo, track_states
from mmavg.training import shards
from mmavg.training.budget import BudgetedSearch, Width
from mmavg.training.host import Host, Writer
from mmavg.training.learning_rate import RateWatch
from mmavg.training.outcome import Outcome, load_into
from mmavg.training.passes import LIVE, Passes
from mmavg.training.settings import Device, Settings
from mmavg.training.tracks import Track
from mmavg.utils.errors import InputError, WriteError, check_int, one_line
from mmavg.utils.files import PathLike, absolute, check_writable, locked
from mmavg.utils.ranks import (
    entered_on_rank_zero,
    failing_together,
    first_of_any_rank,
    from_all_ranks,
    is_rank_zero,
    on_rank_zero,
    talk_through,
)
from mmavg.utils.sharding import has_shards
from mmavg.utils.signals import signals_held
from mmavg.utils.version import FORMAT, check_format
from mmavg.workdir.folder import Position, RunFolder, placed
from mmavg.workdir.keeping import Changes, changes_for
from mmavg.workdir.metrics import (
    AUTO,
    Criterion,
    Metrics,
    Preference,
    choose_criterion,
    merged,
    scalars,
)
from mmavg.workdir.numbers import format_score
from mmavg.workdir.ranking import Best, summary
from mmavg.workdir.record import RunRecord
from mmavg.workdir.rows import RAW_TAGS, TRAINING, File, Problem, Row, Start, best_stem
from mmavg.workdir.wording import format_ranking, validation_line

_NO_SAMPLE = 'the run has ended without a sample to average. An EMA suits one that may stop early.'


class Averager:
    """Averages a model's weights as it trains, scores the average, and names the best file.

    Every trainer calls this class. In a loop of your own::

        averager = Averager(model, evaluate, work_dir='run')
        for epoch in range(epochs):
            for batch in loader:
                train_step(model, batch)
                averager.step()
            print(averager.validate())
        print(averager.finish().path)

    Under DDP, FSDP2 or DeepSpeed, give it the wrapped model and make each call on every rank. Once
    the training has begun, no failure of the averaging ends it. Only a key that cannot rank files
    does, when the validation that shows this has written its weights.

    Args:
        model: The model, or a `Host` that stands for it, for `evaluate` and for `refresh`.
        evaluate: Takes the model, in eval mode, and returns scores such as `{'accuracy': 0.91}`.
        work_dir: For the record and the files.
        method: Such as `Uniform()`, `Window(6)` or `Exponential(decay=0.999)`. Without one, it
            tracks three power EMAs and picks among them at the end.
        begin: With a method, the optimizer steps to leave out, or below 1 a share of the run.
        interval: With a method, the optimizer steps from one sample to the next.
        total_steps: The run's optimizer steps. A `begin` below 1 needs them.
        metric, rule: The key that ranks files, and `'greater'` or `'less'`. Both are inferred.
        budget: Without a method, the most validation passes to spend at the end.
        device: Where the averages live. None is the model's device.
        prefix: Of the average's keys and files.
        copy: Patterns for the names of tensors that are copied, not averaged.
        eval_interval: The average is scored at every such validation, and at the end.
        refresh: Takes the model and runs some training batches forward, for BatchNorm.
        generators: Your own that `evaluate` or `refresh` draw from, or the loaders that hold them.
            They are put back after each extra pass, as the global ones are.
    """

    _by_folder: weakref.WeakValueDictionary[Path, Averager] = weakref.WeakValueDictionary()

    def __init__(
        self,
        model: nn.Module | Host,
        evaluate: Callable[[Any], Mapping[str, Any]] | None = None,
        work_dir: PathLike | None = None,
        *,
        method: Method | None = None,
        begin: float = 0,
        interval: int = 1,
        total_steps: int | None = None,
        metric: str | None = None,
        rule: str | None = None,
        budget: int = 4,
        device: Device = None,
        prefix: str = 'swa_',
        copy: Sequence[str] = (),
        eval_interval: int = 1,
        refresh: Callable[[Any], object] | None = None,
        generators: Sequence[object] = (),
    ) -> None:
        if not isinstance(model, (nn.Module, Host)):
            raise InputError(f'model must be a torch.nn.Module, not {type(model).__name__}.')
        if isinstance(model, nn.Module) and not callable(evaluate):
            raise InputError(f'evaluate must be a function of the model, not {evaluate!r}.')
        if (folder := absolute(work_dir)) is None:
            raise InputError("Averager needs a work_dir for its files, such as work_dir='run'.")
        if not isinstance(generators, (list, tuple)):
            raise InputError(f'generators must be a list, not {type(generators).__name__}.')
        self.host = model if isinstance(model, Host) else Host(model, evaluate, refresh, generators)
        self.work_dir = folder
        self._settings = Settings(
            method=method,
            begin=begin,
            interval=interval,
            metric=metric,
            rule=rule,
            budget=budget,
            device=device,
            prefix=prefix,
            copy=copy,
            eval_interval=eval_interval,
            refresh=refresh,
        )
        self._total_steps = (
            None if total_steps is None else check_int('total_steps', total_steps, 1)
        )
        self._settings.first_sample(self._total_steps)
        self.host.check()
        self.at = Position(total=self._total_steps)
        self.tracks: Sequence[Track] = ()
        self.outcome: Outcome | None = None
        self.write_error: WriteError | None = None  # Of the latest file that could not be written.
        self._saved: Mapping[str, Any] | None = None  # A state to resume, until it is opened.
        self._earlier: tuple[str, str] | None = None  # The start and the run to go on from.
        self._closer: weakref.finalize | None = None
        self._said: set[str] = set()
        self._question: InputError | None = None
        self._scores: Metrics = {}  # Each key that a validation has had.
        self._ahead: dict[str, Mapping[str, object]] = {}  # By prefix, until the raw pass is done.
        self._validations = 0
        self._has_evaluated = False

    # What every trainer calls.

    def step(self, at: Position | None = None) -> None:
        """Call it after each optimizer step. A trainer that counts them itself gives `at`."""
        self._ensure_open()
        previous = self.at.step
        self.advance(at or self.at._replace(iteration=previous + 1))
        for track in self.tracks:
            self.sample(track, self.at.step, previous)  # Two optimizers count two steps at once.

    def validate(
        self, metrics: Mapping[str, object] | None = None, weights: Weights = LIVE
    ) -> dict[str, Any]:
        """Score the average and the raw weights, and write those that are the best so far.

        Args:
            metrics: The scores of a trainer's own validation, which is then not repeated.
            weights: What that validation scored, if the model no longer has it.

        Returns:
            The raw scores, and the average's under prefixed keys.
        """
        self._ensure_open()
        try:
            if metrics is None:
                self.before_validation()
                metrics = self._passes.evaluate_raw()
            return self._after_validation(metrics, weights)
        except BaseException:
            self.close()  # A mended program may start anew in the folder. This one reopens it.
            raise

    def finish(self) -> Best:
        """Pick among the widths, and return the best file of the run."""
        if self.at.step and not self._has_evaluated and self.is_open:
            self.validate()  # Here, so that a faulty `evaluate` raises.
        self._ensure_open()
        try:
            self.conclude()
        finally:
            self.close()
        self.check_written()
        if self.outcome is None:
            raise InputError(f'{self.work_dir} has no file to name. The log above has the cause.')
        return self.outcome.best

    @property
    def best(self) -> Best | None:
        """The best file of the run so far."""
        outcome = self.outcome_so_far()
        return outcome.best if outcome else None

    def load_best(self) -> None:
        """Put the weights of that file into the model."""
        load_into(self.host.model, self.outcome_so_far(), self.host.load)

    def state_dict(self) -> dict[str, Any]:
        """For your own checkpoint. Under DDP, rank 0 may call it alone once a step was taken.

        Of a sharded model every rank must call it, and rank 0's result has the whole averages.
        """
        if self._saved is not None:
            return dict(self._saved)
        (start, run), states = self._earlier or ('', ''), {}
        for track in self.tracks:
            with self.contained('saving the average', track):
                flaw = track.first_non_finite() if track.averages else 'no sample'
                if shards.are_gathered(track.model):  # Then all ranks gather the average, or none.
                    flaw = first_of_any_rank(flaw)
                states[track.prefix] = replace(track.state(flaw is None), run_id=run).stored()
        own = {'format': FORMAT, 'start': start, 'run': run, 'step': self.at.step}
        # A distributed checkpoint takes a tuple as one value, so a new Averager can load it.
        return {
            **own,
            KEY: ((states,) if is_rank_zero() else {}) if has_shards(self.host.model) else states,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from what `state_dict` returned."""
        state, fields = state_dict, {'format', 'start', 'run', 'step', KEY}
        if not isinstance(state, Mapping) or not fields <= set(state):
            raise InputError(
                'That is no saved state of an averaging. Give what `state_dict()` returned.'
            )
        check_format(state['format'], 'The saved average')
        self.close()
        self.at, self.tracks = self.at._replace(iteration=state['step']), ()
        self._saved = state if state['start'] else None
        self._earlier = (state['start'], state['run']) if state['start'] else None

    # What a trainer calls that knows more than a plain loop.

    def open(
        self, at: Position, tracks: Sequence[Track] | None = None, start: Start | None = None
    ) -> None:
        """Lock the work dir, and record that a training starts or resumes at `at`.

        A plain loop opens at its first step, so that the model may be loaded, moved and frozen in
        any order before. A trainer with hooks builds its own `tracks`, and a search its `start`.
        """
        self.at, host = at, self.host
        self.tracks = (self.tracks or [self._own_track()]) if tracks is None else tracks
        talk_through(next(host.model.parameters(), None))
        with ExitStack() as stack:
            if start is None:
                self._make_way()
                on_rank_zero(lambda: check_writable(self.work_dir))
                stack.enter_context(entered_on_rank_zero(locked(self.work_dir)))
            record = RunRecord(self.work_dir)  # Only rank 0 has the whole of it.
            unwritten: list[Row] = []

            def read() -> tuple[Start, Metrics, int]:
                nonlocal record, unwritten
                record, unwritten = host.read_record(self.work_dir)
                own = placed(start or self._new_start(record), record, at)
                count = sum(row.tag == host.raw_tag for row in record.history(own))
                return own, merged(r.metrics for r in record.history(own, own.validation_id)), count

            own, self._scores, self._validations = on_rank_zero(read)
            self.folder = folder = RunFolder(self.work_dir, own, at, host.ending, host.logger)
            tags = [*RAW_TAGS, *(track.prefix for track in self.tracks)] * (start is None)
            on_rank_zero(lambda: folder.open(record, unwritten, tags))
            self._rates = rates = RateWatch(host.model, record.milestones_of(own))
            self._passes = Passes(host, self.tracks, rates.optimizers)
            stack.callback(self._passes.end_raw)
            self._earlier, self._saved = (own.id, own.run), None
            if own.kind == TRAINING:
                self._note_position(is_due=True)
                if is_rank_zero():
                    stack.callback(lambda: folder.note_milestone(rates.rate, True))
                stack.callback(_before_each_optimizer_step(self._before_step).remove)
            self._closer = weakref.finalize(self, stack.pop_all().close)
        if own.parent and host.can_save_raw and not host.keeps_checkpoints:
            with self.contained('Keeping the best checkpoint'):
                self._secure_raw()

    @signals_held()
    def before_validation(self) -> dict[str, Any]:
        """Score the averages ahead of a trainer's own validation, and return their prefixed scores.

        That validation then draws the same random numbers, and what it writes stays.
        """
        self._ensure_open()
        self._passes.note_draws()
        count = self._validations + (self._known(self.host.raw_tag) is None)
        # A lazy layer that only validations reach must get its weights in the trainer's own.
        can_lead = not first_of_any_rank(next(iter(LiveTensors(self.host.model).lazy), None))
        due = [track for track in self.tracks if can_lead and self._is_due(track, count)]
        self._ahead = {each.prefix: self._score_and_keep(each, each.is_scored) for each in due}
        self._passes.watch_raw()
        return self._prefixed(self._ahead)

    @property
    def has_a_result(self) -> bool:
        """After `conclude`: whether there is a best file, with a score if any could be had."""
        best = self.outcome.named if self.outcome else None
        return best is not None and (best.score is not None or not self.host.can_validate)

    def check_written(self) -> None:
        """After `conclude`: raise the error of a write, if it has left the run without a file."""
        if self.outcome is None and self.write_error is not None:
            raise self.write_error

    def outcome_so_far(self) -> Outcome | None:
        """Also after an exception, and on any one rank."""
        if self.outcome is None and self._earlier is not None:
            return Outcome.on_disk(self.work_dir, self._earlier[1])
        return self.outcome

    @property
    def is_open(self) -> bool:
        """Whether it holds the work dir."""
        return self._closer is not None and self._closer.alive

    @property
    def has_an_unknown_past(self) -> bool:
        """Whether it resumes a training that the work dir's record does not know."""
        return self.folder.start.step > 0 and self.folder.start.parent is None

    def close(self) -> None:
        """Release the work dir. Also after an exception, and on any one rank."""
        if self._closer is not None:
            self._closer()

    def advance(self, at: Position) -> None:
        """Note how far the training is. It takes no other rank."""
        ends_an_epoch = at.total_unit == 'epoch' and at.epoch != self.at.epoch
        self.at = self.folder.at = at
        self._note_position(is_due=ends_an_epoch)

    def sample(self, track: Track, step: int, previous_update: int | None = None) -> bool:
        """Sample if that is due at the track's `step`, and say whether it did."""
        if not track.cadence.samples_at(step, previous_update):
            return False
        # An iteration's sample is not checked: the host would wait for the device each time.
        if track.by_epoch:
            live = LiveTensors(track.model)
            if broken := first_of_any_rank(first_non_finite(live.tensors, live.untrained_names)):
                self.warn(track.about(f'skipped epoch {step}: {broken} is not finite.'))
                return False
        device = track.device
        try:
            track.sample(step)
        except Exception as error:
            self._survive('sampling', error, track)
            return False
        if track.device != device:
            self.warn(track.about('the GPU has no room for the average, so it is kept on the CPU.'))
        return True

    @signals_held()
    def add_baseline(
        self, path: PathLike, step: int, loaded: Weights | None = None, known: Metrics | None = None
    ) -> None:
        """Let a checkpoint from before this run's record compete, and keep a copy if it leads.

        `loaded` stands for its weights where the trainer has read them already, and `known` for
        a pass where the trainer has stored their scores.
        """
        with self.contained(f'Scoring {path}'):
            weights, tag = loaded or self._load(Path(path)), self.host.raw_tag
            if (metrics := known) is None:
                metrics = self._agreed(self._passes.score(weights, 'earlier_', is_whole=True))
            row = self.folder.file_row(tag, metrics, f'weights of {Path(path).name}')
            row, criterion = (
                replace(row, step=step or None, iteration=None),
                self._criterion(metrics),
            )
            if (changes := self.decide(row, criterion, self.host.can_save_raw)).write:
                swapped = self._passes.swapped_in(weights, is_whole=True)
                with self.contained(f'Keeping a copy of {path}'), swapped:
                    self.write(changes, row)
            on_rank_zero(lambda: self.folder.note_baseline(row, path))
            if criterion is not None:
                self.host.logger.info(validation_line(str(path), criterion, {tag: metrics}))

    @contextmanager
    def saving_checkpoint(self, path: PathLike) -> Iterator[None]:
        """Around the trainer's own write, so that its checkpoint competes. On any one rank."""
        name = Path(path).name
        if is_rank_zero():
            with self.contained(f'Checking {name}'):
                self.folder.make_way_for_checkpoint(Path(path))
        yield
        if is_rank_zero():
            with self.contained(f'Recording {name}'):
                self.folder.note_checkpoint(str(path), self.host.raw_tag)

    @signals_held()
    def catch_up(self, weights: Weights = LIVE) -> None:
        """Make up for the validation of a resumed checkpoint, if a kill cut it short."""
        is_missed = on_rank_zero(lambda: self.folder.missed(self.host.raw_tag))
        for track in (each for each in self.tracks if each.is_scored):
            is_due = self._is_due(track, self._validations + is_missed)
            if is_due and on_rank_zero(partial(self.folder.missed, track.prefix)):
                self._score_and_keep(track, True)
        if is_missed:
            self._score_and_keep_raw(weights)

    @signals_held()
    def conclude(self, weights: Weights = LIVE) -> None:
        """Do what the last validation left undone, pick the widths, and name the best file."""
        self.outcome = self.write_error = None
        host = self.host
        self._note_position(is_due=True)
        for track in self.tracks:
            with self.contained('writing', track):
                self._complete(track, host.can_validate and track.is_scored)
        if host.can_validate and self._known(host.raw_tag) is None:
            self._score_and_keep_raw(weights)
        for track in self.tracks:
            with self.contained('writing', track):
                self._explore(track)
        if not self._passes.is_raw_last:
            # So that predictions which the user's code writes in each pass end as the raw model's.
            with self.contained('Scoring the last weights'):
                self._passes.score(weights, '')
        self._note_position(is_due=True, is_end=True)
        self._ask_for_the_key()
        with self.contained('Naming the best file'):
            host.mirror([], on_rank_zero(lambda: self.folder.remove_spare_raw(host.raw_tag)))
            ranking = on_rank_zero(self.folder.ranking)
            self.outcome = Outcome.of(ranking)
            if is_rank_zero():
                host.logger.info(f'Weight averaging results\n{format_ranking(ranking)}')
            host.log_best(*summary(ranking))

    def decide(
        self, row: File, criterion: Criterion | None, best: bool, numbered: int = 0
    ) -> Changes:
        """Which files the scored weights of `row` replace, as `changes_for` finds it on rank 0."""
        return on_rank_zero(
            lambda: changes_for(row, self.folder.files(), criterion, best, numbered)
        )

    def write(
        self,
        changes: Changes,
        row: File,
        info: AveragedInfo | None = None,
        writer: Writer | None = None,
    ) -> None:
        """Make those changes, by default with the weights that the model holds."""
        save, run = writer or self.host.writer(), self.folder.start.run
        meta = {KEY: replace(info, run_id=run).stored()} if info else {}
        written, removed, failure = on_rank_zero(
            lambda: self.folder.apply(
                changes, row, lambda path, rows: save(path, {**meta, ROWS_KEY: rows})
            )
        )
        self.host.mirror(written, removed)
        if failure is not None:
            raise failure

    @contextmanager
    def contained(self, action: str, track: Track | None = None) -> Iterator[None]:
        """A failure inside is logged and recorded, and the training goes on."""
        try:
            yield
        except Exception as error:
            self._survive(action, error, track)

    def warn(self, message: str) -> None:
        """Once, however often it is called."""
        if message not in self._said:
            self._said.add(message)
            self.host.logger.warning(message)

    # Opening.

    def _ensure_open(self) -> None:
        if not self.is_open:
            self.open(self.at)

    def _own_track(self) -> Track:
        track = self._settings.track(self.host, self._total_steps)
        track.check()
        warnings = list(track.warnings())
        states = track_states(dict(self._saved or {}))
        if has_shards(track.model):
            outlines = on_rank_zero(lambda: {k: shards.outline(v) for k, v in states.items()})
            states = states if is_rank_zero() else outlines
        for saved in states.values():
            warnings += track.resume(saved, self.at.step) if saved.average else []
        if self.at.step >= track.cadence.first and not track.averages:
            warnings.append('the checkpoint has no average, so a new one starts.')
        words = track.describe(self.host.can_validate)
        self.host.logger.info(track.about(f'{words} Its files go to {self.work_dir}.'))
        for warning in warnings:
            self.host.logger.warning(track.about(warning))
        return track

    def _make_way(self) -> None:
        """The folder's lock keeps out other processes, and this other runs of the same one."""
        place = self.work_dir.resolve()
        if self._by_folder.get(place, self).is_open:
            gc.collect()  # A run that an exception has ended may linger in a cycle.
        other = self._by_folder.get(place)
        with failing_together():
            if other is not None and other.is_open:
                if self._earlier is None or self._earlier[1] != other.folder.start.run:
                    raise InputError(
                        f'Another training of this program is still writing in {self.work_dir}. '
                        'Give each model a work_dir of its own, or finish() the other one first.'
                    )
                other.close()
        self._by_folder[place] = self

    def _new_start(self, record: RunRecord) -> Start:
        start = self.host.new_start(record, self.at)
        asked = self._settings.preference.over(start.preference)
        start = replace(start, **vars(asked))
        if self._earlier is None:
            return start
        parent, run = self._earlier  # The parent may be another folder's.
        return replace(start, run=run, parent=parent if parent in record.starts else None)

    @signals_held()
    def _secure_raw(self) -> None:
        """The trainer may soon delete the checkpoint that holds the best raw weights."""
        file = on_rank_zero(lambda: self.folder.raw_at_risk(self.host.raw_tag))
        if file is not None:
            with self._passes.swapped_in(self._load(self.work_dir / file.path), is_whole=True):
                self.write(
                    Changes([best_stem(file.tag)]), replace(file, start=self.folder.start.id)
                )

    def _load(self, path: Path) -> Weights:
        with failing_together():
            weights = self.host.load(path)
        return weights

    # While it trains.

    def _before_step(self, optimizer: Optimizer) -> None:
        self._rates.read(optimizer)
        for track in self.tracks:
            with self.contained('following an unfrozen parameter', track):
                track.follow_unfrozen()

    def _note_position(self, is_due: bool, is_end: bool = False) -> None:
        if is_rank_zero():
            self.folder.note_milestone(self._rates.rate, is_due, is_end)

    def _survive(self, action: str, error: Exception, track: Track | None) -> None:
        """On any one rank."""
        if isinstance(error, WriteError):
            self.write_error = error
        message = f'{action} failed, and training goes on. {one_line(error)}'
        message = track.about(message) if track else message
        if message not in self._said:  # Once, not at every iteration.
            self._said.add(message)
            is_explained = isinstance(error, (InputError, WriteError))
            self.host.logger.error(message, exc_info=None if is_explained else error)
            self._note_problem(message)

    def _note_problem(self, message: str) -> None:
        if is_rank_zero():
            self.folder.add(Problem(self.folder.start.id, self.at.step, message))

    # A validation.

    @signals_held()
    def _after_validation(self, metrics: Mapping[str, object], weights: Weights) -> dict[str, Any]:
        host, found, self._ahead = self.host, self._ahead, {}
        shown = {host.raw_tag: self._agreed(metrics)}
        with self.contained('Recording a validation'):
            self._keep_raw(shown[host.raw_tag], weights, self._passes.end_raw())
        self._note_position(is_due=True)
        for track in (each for each in self.tracks if self._is_due(each, self._validations)):
            if track.prefix not in found:
                found[track.prefix] = self._score_and_keep(track, track.is_scored)
            shown[track.title] = scores = self._agreed(found[track.prefix])
            criterion = self._criterion(scores, track.asked) if track.keeps_best else None
            if criterion and scores and criterion.key not in scores:
                lack = f'its pass gave no {criterion.key}, so it cannot compete. {host.key_remedy}'
                self.warn(track.about(lack.strip()))
        self._ask_for_the_key()
        self._has_evaluated = True
        if criterion := self._criterion():
            host.logger.info(validation_line(f'{self.at.unit} {self.at.step}', criterion, shown))
        return {**metrics, **self._prefixed(found)}

    def _prefixed(self, by_prefix: Mapping[str, Mapping[str, object]]) -> dict[str, Any]:
        return {
            self.host.averaged_key(key, prefix): value
            for prefix, scores in by_prefix.items()
            for key, value in scores.items()
        }

    def _agreed(self, metrics: Mapping[str, object]) -> Metrics:
        return on_rank_zero(lambda: scalars(metrics))

    def _known(self, tag: str, final_label: str | None = None) -> Metrics | None:
        return on_rank_zero(lambda: self.folder.scores(tag, final_label))

    def _is_due(self, track: Track, validation: int) -> bool:
        return self.at.is_end or validation % track.eval_interval == 0

    def _criterion(
        self, metrics: Metrics | None = None, asked: Preference = AUTO
    ) -> Criterion | None:
        """The key that ranks all scores so far, and these. One that is `asked` must exist."""
        self._scores = merged([self._scores, metrics or {}])
        configured, names = self.folder.start.preference, self.host.option_names
        try:
            choose_criterion([self._scores], asked, configured, names)
            criterion = choose_criterion([self._scores], AUTO, asked.over(configured), names)
        except InputError as error:
            if any(track.keeps_best for track in self.tracks):
                self._question = self._question or error
            else:
                self.warn(f'No best file can be kept. {error}')
            return None
        if criterion and criterion.warning:
            self.warn(criterion.warning)
        return criterion

    def _ask_for_the_key(self) -> None:
        question, self._question = self._question, None
        if question is not None:
            raise InputError(f'{question} The weights so far are in {self.work_dir}.')

    def _score_and_keep_raw(self, weights: Weights) -> None:
        with self.contained('Scoring the last weights'):
            self._keep_raw(self._agreed(self._passes.score(weights, '')), weights)

    def _keep_raw(self, metrics: Metrics, weights: Weights, scored: Excerpt | None = None) -> None:
        host, row = self.host, self.folder.file_row(self.host.raw_tag, metrics)
        self._validations += self._known(row.tag) is None
        self._question = None  # The average's pass may have lacked a key that this one has.
        for track in (each for each in self.tracks if each.keeps_best):
            self._criterion(metrics, track.asked)  # Now, although its first sample may be far off.
        criterion = self._criterion(metrics)
        is_saved = host.keeps_checkpoints and on_rank_zero(lambda: self.folder.has_file(row.tag))
        may_be_best = bool(criterion or self._question) and host.can_save_raw and not is_saved
        if (changes := self.decide(row, criterion, may_be_best)).write:
            with self.contained('Keeping the best raw weights'), self._passes.swapped_in(weights):
                self._passes.check_holding(scored or {})
                self.write(changes, row)
        # The row last: after a kill, it shows that the files are done.
        on_rank_zero(lambda: self.folder.note_validation(row))

    def _score_and_keep(
        self, track: Track, is_scored: bool, guess: Width | None = None
    ) -> Mapping[str, object]:
        """Score the track's regular average and write its files. Returns all that the pass gave.

        A `guess` is written as the best file in a run that cannot score anything.
        """
        given: Mapping[str, object] | None = None
        known: Metrics | None = None
        with self.contained('writing', track):
            if not self._is_usable(track):
                return {}
            width = guess or track.regular
            batches = self._passes.refresh_batches(track, width)
            weights = self._weights(track, width, batches)
            known = None if guess else self._known(track.prefix)
            if is_scored and known is None:
                given = self._score(track, weights)
            metrics = known or self._agreed(given or {})
            info = track.info(width, batches, self.at.step, metrics)
            criterion = self._criterion(metrics, track.asked) if track.keeps_best else None
            row = self.folder.file_row(track.prefix, metrics, info.label, track.title)
            may_be_best = bool(guess or (criterion and metrics))
            changes = self.decide(
                row, None if guess else criterion, may_be_best, track.max_keep or -1
            )
            with self.contained('writing', track), self._passes.swapped_in(weights):
                self.write(changes, row, info)
            if given is not None:
                on_rank_zero(lambda: self.folder.note_validation(row))
        return given or known or {}

    def _is_usable(self, track: Track) -> bool:
        if not all(from_all_ranks(track.is_ready)):
            return False
        broken = first_of_any_rank(track.first_non_finite())
        if broken:
            message = f'{broken} is not finite, so the average is not written.'
            # A window recovers by itself; other averages would stay NaN for good.
            if not track.method.n_snapshots:
                message += ' With the next sample, a new average starts.'
                track.forget()
            self.host.logger.warning(track.about(message))
            self._note_problem(track.about(message))
        return broken is None

    def _weights(self, track: Track, width: Width, batches: int) -> Weights:
        return self._passes.refreshed(track.weights_of(width), batches, self.at.step)

    def _score(self, track: Track, weights: Weights) -> Mapping[str, object] | None:
        """None if the pass failed. The weights are then still worth a file."""
        with self.contained('scoring', track):
            metrics = self._passes.score(weights, track.prefix)
            if not metrics:
                self.warn(f'The evaluator returned no metrics for the {track.prefix} average.')
            return metrics
        return None

    # The end.

    def _complete(self, track: Track, is_scored: bool) -> None:
        if not track.n_averaged and self.at.step:
            self.warn(track.about(_NO_SAMPLE))
        if track.guess and not is_scored:
            self._score_and_keep(track, False, track.guess)
            if not on_rank_zero(lambda: self.folder.has_file(track.prefix)):  # The refresh failed.
                self._score_and_keep(track, False, track.regular)
            return
        has_file = on_rank_zero(lambda: self.folder.has_file(track.prefix))
        if not has_file or (is_scored and self._known(track.prefix) is None):
            self._score_and_keep(track, is_scored)

    def _explore(self, track: Track) -> None:
        can_compete = track.keeps_best and self._known(track.prefix) is not None
        if not (track.budget > 1 and can_compete and self._is_usable(track)):
            return
        budget = track.budget - 1  # The last pass is the raw weights'.
        batches = self._passes.refresh_batches(track, Width(None, refreshed=True))
        search: BudgetedSearch[Width] = BudgetedSearch(
            1 + budget,  # The regular width has its scores already.
            lambda width: self._try_width(track, width, batches if width.refreshed else 0),
            lambda metrics: self._criterion(metrics, track.asked),
        )
        track.explore(search, batches > 0)

    def _try_width(self, track: Track, width: Width, batches: int) -> Metrics:
        """A final evaluation. The best file takes each width that beats it."""
        info, weights = track.info(width, batches, self.at.step, {}), None
        metrics = self._known(track.prefix, None if width == track.regular else info.label)
        with self.contained(f'the {info.label}', track):
            if metrics is None:
                weights = self._weights(track, width, batches)
                if (given := self._score(track, weights)) is None:
                    return {}
                metrics = self._agreed(given)
            row = self.folder.file_row(track.prefix, metrics, info.label, track.title)
            criterion = self._criterion(metrics, track.asked)
            if weights is not None:
                on_rank_zero(lambda: self.folder.note_validation(row, is_final=True))
                if criterion is not None:
                    score = (
                        f'{criterion.key} {format_score(criterion.score(metrics), criterion.key)}'
                    )
                    self.host.logger.info(track.about(f'{info.label}: {score}'))
            if (changes := self.decide(row, criterion, criterion is not None)).write:
                with self._passes.swapped_in(weights or self._weights(track, width, batches)):
                    self.write(changes, row, replace(info, metrics=metrics))
        return metrics or {}


def _before_each_optimizer_step(method: Callable[[Optimizer], None]) -> RemovableHandle:
    """By a weak reference, so that an averager that its program has dropped can close."""
    reference = weakref.WeakMethod(method)

    def call(optimizer: Optimizer, *arguments: object) -> None:
        if (alive := reference()) is not None:
            alive(optimizer)

    return register_optimizer_step_pre_hook(call)
