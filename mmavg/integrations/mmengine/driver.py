"""How a runner's calls reach its one `Run`, and in which order."""

from __future__ import annotations

import os
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import ContextManager, Iterator, Mapping

from mmengine.hooks import Hook
from mmengine.runner import Runner, get_priority

from mmavg.averaging.weights import LIVE, Overlay, Weights
from mmavg.checkpoint.format import (
    KEY,
    ROWS_KEY,
    START_KEY,
    Checkpoint,
    TrackState,
    stored_tracks,
    track_states,
)
from mmavg.checkpoint.headers import Header, read_header
from mmavg.integrations.mmengine import checks, internals, publishing, resuming, runner_state
from mmavg.integrations.mmengine.assignments import refuse_dropped_hooks
from mmavg.integrations.mmengine.config import UNSUPPORTED_STRATEGIES
from mmavg.integrations.mmengine.host import RunnerHost
from mmavg.integrations.mmengine.loading import let_mmengine_load_its_checkpoints
from mmavg.integrations.mmengine.schedules.constant_lr import check_resumed_schedule
from mmavg.training.candidate import Candidate
from mmavg.training.preflight import POWER_EMA_REMEDY
from mmavg.training.run import Run
from mmavg.training.tracks import Track
from mmavg.workdir.folder import Position
from mmavg.workdir.metrics import Metrics
from mmavg.workdir.rows import best_stem, format_rows


class RecordHook(Hook):
    """Keeps the run record and makes resuming safe. Every averaging hook is one."""

    priority = 'NORMAL'

    def __init__(self) -> None:
        self.track: Track | None = None
        self.run: Run | None = None
        self.ema_remedy = POWER_EMA_REMEDY  # For an EMA that is too fast or too slow.
        self.adoption: resuming.EMAAdoption | None = None
        let_mmengine_load_its_checkpoints()
        internals.around_every_resume(_resuming_safely_with_our_hooks)

    def make_track(self, runner: Runner, resumed: Mapping[str, TrackState]) -> Track | None:
        """Make the hook's track for this run. This one averages nothing."""
        return None

    def before_run(self, runner: Runner) -> None:
        """Have the driver settle what is to be loaded."""
        Driver.of(runner).prepare(runner)

    def after_load_checkpoint(self, runner: Runner, checkpoint: Checkpoint) -> None:
        """Hand the checkpoint to the driver."""
        Driver.of(runner).take_checkpoint(runner, checkpoint)

    def before_train(self, runner: Runner) -> None:
        """Join the run, which opens when the last hook has."""
        Driver.of(runner).join(runner, self)


def keep_record(runner: Runner) -> None:
    """Give a runner without averaging a record too."""
    strategy = type(getattr(runner, 'strategy', None)).__name__
    has_record = any(isinstance(hook, RecordHook) for hook in runner.hooks)
    if not has_record and strategy not in UNSUPPORTED_STRATEGIES:
        runner.register_hook(RecordHook())


class Driver(Hook):
    """Passes a runner's events on to its `Run`.

    Stands before the other hooks of its priority, so that they see the averages' scores.

    The averaging hooks stand behind those, so that they sample what a mean teacher has written.
    """

    def __init__(self, priority: str) -> None:
        self.priority = priority
        self._loaded: resuming.Loaded | None = None
        self._members: list[RecordHook] = []
        self._waiting: list[RecordHook] = []  # Those whose `before_train` is still to come.
        self._run: Run | None = None
        self._training: ExitStack | None = None
        self._is_over = False
        self._file_being_saved = ''

    @classmethod
    def of(cls, runner: Runner) -> Driver:
        """Return the runner's driver, which is added at the first call."""
        members = [hook for hook in runner.hooks if isinstance(hook, RecordHook)]
        driver = next((hook for hook in runner.hooks if isinstance(hook, cls)), None)
        if driver is None:
            internals.detach_hook_list(runner)
            runner.hooks.insert(runner.hooks.index(members[0]), driver := cls(members[0].priority))
        driver.take_in(runner, members)
        return driver

    def take_in(self, runner: Runner, members: list[RecordHook]) -> None:
        """Adopt these hooks, and move them behind the others of their priority."""
        if members != self._members:
            self._members, self._waiting = members, list(members)
            internals.detach_hook_list(runner)
            runner.hooks.sort(key=lambda hook: (get_priority(hook.priority), hook in members))

    def prepare(self, runner: Runner) -> None:
        """Settle what the runner loads, and prepare to clean up after a training."""
        if not internals.will_train(runner):
            resuming.load_weights_for_scoring(runner)
        elif self._training is None:
            refuse_dropped_hooks(runner.cfg)
            self._training = ExitStack()
            resuming.settle_source(runner)
            internals.around_training(runner, self._around_training)

    @contextmanager
    def _around_training(self) -> Iterator[None]:
        """Close the run however the training ends, and raise a write's error at the last."""
        try:
            with self._training or ExitStack():
                yield
        finally:
            self._training, self._waiting, self._is_over = None, list(self._members), True
        # Only now, so that every other hook has ended its work.
        if self._run is not None and self._run.failures.write_error is not None:
            raise self._run.failures.write_error

    def take_checkpoint(self, runner: Runner, checkpoint: Checkpoint) -> None:
        """Keep a loaded checkpoint's averages, and bring back hooks that a resume forgot."""
        self._loaded = resuming.inspect_checkpoint(runner, checkpoint)
        if not (internals.will_train(runner) and internals.will_resume(runner)):
            return
        check_resumed_schedule(runner, checkpoint)
        averaging = [member for member in self._members if type(member) is not RecordHook]
        for hook in resuming.forgotten_hooks(self._loaded, averaging):
            runner.logger.warning(
                f'The resumed run had {hook["type"]}, which this command lacks (--average adds '
                'one). Its averaging goes on.'
            )
            internals.detach_hook_list(runner)
            runner.register_hook(dict(hook))
            runner.cfg.custom_hooks = [*(runner.cfg.get('custom_hooks') or ()), hook]

    def join(self, runner: Runner, hook: RecordHook) -> None:
        """Open the run, once every member's `before_train` has come."""
        self._waiting.remove(hook)
        if self._waiting:
            return
        self._waiting = list(self._members)
        checks.check_priorities(runner, self._members)
        resumed = self._resumed(runner)
        earlier_best = resuming.best_checkpoints(runner) if resumed else {}
        run = self._open(runner, resumed)
        # MMEngine does not repeat a validation that a kill cut short.
        if runner_state.validation_is_due(runner):
            run.catch_up(_usual_weights(runner))
        if run.tracks and runner.val_loop is not None:
            _add_baselines(runner, run, earlier_best)

    def _resumed(self, runner: Runner) -> resuming.Loaded | None:
        """Find what the training goes on from: the loaded checkpoint, or an earlier `train()`."""
        loaded, self._loaded = self._loaded, None
        if runner.iter == 0:
            return None
        if loaded is not None and loaded.header.iteration == runner.iter:
            return loaded
        if self._run is None:
            return None
        start, run = self._run.lineage
        header = Header(iteration=runner.iter, start=start, run_ids=(run,))
        return resuming.Loaded(header, track_states(self._run.state_dict()))

    def _open(self, runner: Runner, resumed: resuming.Loaded | None) -> Run:
        """Make the tracks and the run, and have it closed when the training ends."""
        tracks = self._tracks(runner, resumed)
        host = RunnerHost(runner, tracks, resumed.header if resumed else None)
        work_dir = Path(runner.work_dir)
        for tag in (host.traits.raw_tag, *(track.prefix for track in tracks)):
            host.fetch(work_dir / f'{best_stem(tag)}.pth')
        unit = runner_state.unit_name(runner_state.counts_epochs(runner))
        at = Position(runner.iter, runner.epoch, runner_state.last_step(runner), unit, unit)
        self._run = run = Run(host, tracks, work_dir, at)
        self._is_over = False
        self._training = self._training or ExitStack()
        self._training.callback(run.close)
        self._training.callback(internals.around_saving(runner, self._saving))
        for saver in runner_state.checkpoint_hooks(runner):
            self._training.enter_context(internals.deleting_after_saving(saver))
        for member in self._members:
            member.run = run
        return run

    @contextmanager
    def _saving(self, folder: str, name: str) -> Iterator[None]:
        assert self._run is not None
        self._file_being_saved = name
        with self._run.saving_checkpoint(os.path.join(folder, name)):
            yield

    def _tracks(self, runner: Runner, loaded: resuming.Loaded | None) -> list[Track]:
        """Make, check, announce and resume the track of each hook."""
        for member in self._members:
            member.track = member.make_track(runner, loaded.states if loaded else {})
        tracks = [member.track for member in self._members if member.track]
        for count, track in enumerate(tracks):
            track.place(beside=tracks[:count])
        checks.check_setup(runner, tracks)
        if loaded is not None:
            resuming.resume_run(runner, loaded)
            for prefix in loaded.states.keys() - {track.prefix for track in tracks}:
                runner.logger.warning(
                    f'No hook has the prefix {prefix}, so that average ends here.'
                )
                publishing.withdraw(runner, publishing.published_keys(runner, prefix))
        for member in self._members:
            if member.track is not None:
                checks.announce(runner, member.track, member.ema_remedy)
                if loaded is not None:
                    resuming.resume_track(runner, member.track, loaded, member.adoption)
                checks.check_track(runner, member.track)
        return tracks

    def before_train_epoch(self, runner: Runner) -> None:
        """Follow an SWA phase that early stopping has brought forward."""
        if (run := self._run) is None:
            return
        start = run.keeper.start
        old, new = start.phase_begin, runner_state.phase_begin(runner)
        if old is None or new is None or old == new:
            return
        for track in run.tracks:
            sampling = track.sampling
            if sampling.by_epoch and sampling.begin == old:
                first = sampling.cadence.first + new - old
                cadence = replace(sampling.cadence, first=first, last=runner.max_epochs)
                moved = replace(sampling, begin=new, cadence=cadence)
                track.config = replace(track.config, sampling=moved)
        shift = runner_state.phase_shift(runner)
        run.keeper.note_start(replace(start, phase_begin=new, phase_shift=shift))
        run.advance(run.at._replace(total=runner.max_epochs))

    # The runner's own counts lag while its checkpoint is saved, so the run is told here.

    def after_train_iter(self, runner: Runner, *args: object, **kwargs: object) -> None:
        """Count the iteration."""
        if self._run is not None:
            self._run.advance(self._run.at._replace(iteration=runner.iter + 1))

    def after_train_epoch(self, runner: Runner) -> None:
        """Count the epoch."""
        if self._run is not None and self._run.at.unit == 'epoch':
            self._run.advance(self._run.at._replace(epoch=runner.epoch + 1))

    def before_val(self, runner: Runner) -> None:
        """Score the averages."""
        if self._run is not None and not self._is_over and internals.is_own_validation(runner):
            self._run.before_validation()

    def after_val_epoch(self, runner: Runner, metrics: dict[str, object] | None = None) -> None:
        """Keep the raw weights, and give the averages' scores to the later hooks."""
        if self._run is None or not internals.is_own_validation(runner):
            return
        metrics, found = {} if metrics is None else metrics, {}
        if not self._is_over:
            found = self._run.validate(metrics, self._validated_weights(runner))
        averaged = {key: value for key, value in found.items() if key not in metrics}
        publishing.publish(runner, metrics, averaged, [t.prefix for t in self._run.tracks])

    def _validated_weights(self, runner: Runner) -> Weights:
        """Return what the validation has scored.

        MMEngine's EMAHook, if it comes later in the order, still has its average swapped in.
        """
        place = runner.hooks.index
        is_swapped_in = any(
            place(hook) > place(self) for hook in runner_state.mmengine_emas(runner)
        )
        return LIVE if is_swapped_in else _usual_weights(runner)

    def before_save_checkpoint(self, runner: Runner, checkpoint: Checkpoint) -> None:
        """Name this start in a checkpoint, and add the averages if it is for resuming."""
        if self._run is None:
            return
        start = self._run.keeper.start
        checkpoint['meta'].update({START_KEY: start.id, ROWS_KEY: format_rows([start])})
        name = self._file_being_saved
        is_for_resuming = 'optimizer' in checkpoint or runner_state.is_training_checkpoint(
            runner, name
        )
        if is_for_resuming and (states := stored_tracks(self._run.state_dict())):
            checkpoint[KEY] = states

    def after_train(self, runner: Runner) -> None:
        """Name the best file."""
        if self._run is not None:
            self._is_over = True
            self._run.conclude(_usual_weights(runner))

    def before_test(self, runner: Runner) -> None:
        """Say which weights are tested."""
        if self._loaded is not None:
            runner.logger.info(f'Testing {self._loaded.description}.')


def _usual_weights(runner: Runner) -> Weights:
    """Return what the runner's own validation scores: the model, or MMEngine's EMA of it."""
    return Overlay(runner_state.mmengine_ema_tensors(runner))


def _add_baselines(runner: Runner, run: Run, earlier_best: Mapping[Path, Metrics]) -> None:
    """Let the start of an SWA phase compete, and the best checkpoints of an unknown past."""
    source, is_new = internals.load_source(runner), run.keeper.start.parent is None
    if source and runner_state.phase_begin(runner) == runner.epoch:
        is_scored = run.keeper.known(Candidate(run.host.traits.raw_tag)) is not None
        if is_new or not is_scored:
            run.add_baseline(os.path.expanduser(source), runner.epoch, _usual_weights(runner))
    if is_new:
        for path, scores in earlier_best.items():
            header = read_header(path)
            step = header.epoch if runner_state.counts_epochs(runner) else header.iteration
            run.add_baseline(path, step or 0, known=scores)


def _resuming_safely_with_our_hooks(runner: Runner) -> ContextManager[None]:
    is_ours = any(isinstance(hook, RecordHook) for hook in runner.hooks)
    return resuming.resuming_safely() if is_ours else nullcontext()
