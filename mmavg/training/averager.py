"""`Averager`: weight averaging in a few verbs."""

from __future__ import annotations

from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Callable, Iterator, Mapping, Sequence

from torch import nn

from mmavg.averaging.methods import Method
from mmavg.training import preflight
from mmavg.training.evaluator import Evaluator
from mmavg.training.host import Host
from mmavg.training.in_hand import NO_SAMPLE_YET, AverageInHand
from mmavg.training.loop_host import LoopHost, Save
from mmavg.training.outcome import Outcome, load_into
from mmavg.training.run import Run
from mmavg.training.saved_state import Lineage, check_saved_state, saved_state, states_in
from mmavg.training.settings import Device, Settings
from mmavg.training.tracks import Track
from mmavg.utils.errors import InputError, check_int
from mmavg.utils.files import PathLike, absolute
from mmavg.utils.patching import replaced
from mmavg.utils.ranks import collective
from mmavg.workdir.folder import Position
from mmavg.workdir.ranking import Best


class Averager:
    """Averages a model's weights as it trains, scores the average, and names the best checkpoint.

    Under DDP, FSDP2 or DeepSpeed, give it the wrapped model and make each call on every rank. Once
    the training has begun, no failure of the averaging ends it. Only a key that cannot rank files
    does, when the validation that shows this has written its weights.

    Args:
        model: The model, or a `Host` that stands for it, for `evaluate` and for `refresh`.
        evaluate: Takes the model, in eval mode, and returns scores such as `{'accuracy': 0.91}`.
            Of one value for each example, the mean counts. Without `evaluate` nothing is scored,
            and the average is the result.
        work_dir: The folder for the averaged weights and the record of their scores.
        method: Such as `Uniform()`, `Window(6)` or `Exponential(decay=0.999)`. Without one, it
            tracks three power EMAs and picks among them at the end.
        begin: With a method, the optimizer steps to leave out, or below 1 a share of the run.
        interval: With a method, the optimizer steps from one sample to the next.
        total_steps: The run's optimizer steps. A `begin` below 1 needs them.
        metric: The key of the score that ranks checkpoints. By default it is inferred.
        rule: Whether a `'greater'` or a `'less'` score is better. By default it is inferred.
        budget: Without a method, the most validation passes to spend at the end.
        device: Where the averages live. None is the model's GPU if they need at most a tenth of
            its memory, and else the CPU.
        prefix: What the names of the average's scores and files begin with.
        copy: Patterns for the names of tensors that are copied, not averaged.
        eval_interval: The average is scored at every such validation, and at the end.
        refresh: Takes the model and runs some training batches forward, for BatchNorm.
        generators: Your own that `evaluate` or `refresh` draw from, or the loaders that hold them.
            They are put back after each extra pass, as the global ones are.
        save: Takes the model, without its DDP wrapper, and a path that does not exist yet, and
            writes a folder or a file there. That gets its name only when `save` has returned.

    Examples:
        >>> averager = mmavg.Averager(model, evaluate, work_dir='loop')
        >>> for epoch in range(epochs):
        ...     for batch in loader:
        ...         train_step(model, batch)
        ...         averager.step()
        ...     scores = averager.validate()
        >>> sorted(scores)
        ['loss', 'swa_loss']
        >>> averager.finish().path
        '.../loop/swa_best.pth'
    """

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
        save: Save | None = None,
    ) -> None:
        if not isinstance(model, (nn.Module, Host)):
            raise InputError(f'model must be a torch.nn.Module, not {type(model).__name__}.')
        if not isinstance(generators, (list, tuple)):
            raise InputError(f'generators must be a list, not {type(generators).__name__}.')
        self.host: Host
        if isinstance(model, nn.Module):
            self.host = LoopHost(model, evaluate, refresh, generators, save)
        elif save is None:
            self.host = model
        else:
            raise InputError('A Host saves with its own writer. Leave save out.')
        if (folder := absolute(work_dir)) is None:
            raise InputError("Averager needs a work_dir for its files, such as work_dir='run'.")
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
        if total_steps is not None:
            total_steps = check_int('total_steps', total_steps, 1)
        self._settings.first_sample(total_steps)
        self.host.check()
        self._total_steps = total_steps
        self._first_position = Position(total=total_steps)
        self._saved: Mapping[str, Any] | None = None  # A state to resume, until it is opened.
        self._run: Run | None = None  # The latest, which may be closed.
        self._has_validated = False
        self._is_applied = False

    @collective
    def step(self) -> None:
        """Count an optimizer step, and sample the weights if that is due.

        Only the first call waits for the other ranks.
        """
        run = self._open_run()
        run.step(run.at._replace(iteration=run.at.iteration + 1))

    @collective
    def validate(self, metrics: Mapping[str, object] | None = None) -> dict[str, Any]:
        """Score the average and the raw weights, and write those that are the best so far.

        Args:
            metrics: The scores of a trainer's own validation, which is then not repeated.

        Returns:
            The raw scores, and the average's under prefixed keys.
        """
        if not self.host.can_validate():
            raise InputError(
                'This Averager has no evaluate, so it cannot validate. Give it one, or leave out '
                'validate(): finish() writes the average.'
            )
        scores = self._open_run().validate(metrics)
        self._has_validated = True
        return scores

    @collective
    def finish(self) -> Best:
        """Pick among the widths, release the work dir, and return the best file of the run."""
        run = self._run
        has_trained = run is not None and run.is_open and run.at.step > 0
        if has_trained and self.host.can_validate() and not self._has_validated:
            self.validate()  # Here, so that a faulty `evaluate` raises.
        run = self._open_run()
        try:
            run.conclude()
        finally:
            run.close()
        run.check_written()
        if run.outcome is None:
            raise InputError(f'{self.work_dir} has no file to name. The log above has the cause.')
        return run.outcome.best

    @property
    def best(self) -> Best | None:
        """The best file of the run so far."""
        outcome = self._outcome()
        return outcome.best if outcome else None

    def load_best(self) -> None:
        """Put the weights of the best file into the model."""
        self._refuse_while_applied()
        load_into(self.host.model, self._outcome(), self.host.load)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the model the average within a `with` block, as for drawing pictures from it.

        The model keeps its mode. Afterwards it has its own weights again, and the random streams
        are as before the block. After `finish`, this is the best average. Under DDP, one rank may
        call it alone.
        """
        with self._average_in_hand().applied(), replaced(self, '_is_applied', True):
            yield

    def load_average(self) -> None:
        """Put that average into the model for good, whatever the scores say."""
        self._refuse_while_applied()
        self._average_in_hand().load()

    def _average_in_hand(self) -> AverageInHand:
        """Take the run's average, or that of a loaded state without opening the work dir."""
        if self._run is not None:
            return self._run.average_in_hand()
        if self._saved is None:
            raise InputError(NO_SAMPLE_YET)
        # On the host, since choosing another place would wait for the other ranks.
        track = replace(self._settings, device='cpu').track(self.host, self._total_steps)
        self._resume(track, self._first_position)
        return AverageInHand.of_track(track, Evaluator(self.host, [track]))

    def _refuse_while_applied(self) -> None:
        if self._is_applied:
            raise InputError(
                'The model holds the average. Make this call after the applied() block.'
            )

    @collective
    def state_dict(self) -> dict[str, Any]:
        """Return the averages and their position, for your own checkpoint.

        Under DDP, rank 0 may call it alone. Of a sharded model every rank must, and rank 0's
        result has the whole averages.
        """
        if self._run is not None:
            return self._run.state_dict()
        if self._saved is not None:
            return dict(self._saved)
        return saved_state(self.host.model, Lineage(), self._first_position.step, {})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from what `state_dict` returned."""
        check_saved_state(state_dict)
        self.close()
        self._run = None
        self._first_position = self._first_position._replace(iteration=state_dict['step'])
        self._saved = state_dict if state_dict['start'] else None

    # For a trainer that knows more than a plain loop.

    @collective
    def open(self, at: Position | None = None) -> Run:
        """Lock the work dir, and record that a training starts or resumes, by default at its step.

        A plain loop opens at its first step, so that the model may be loaded, moved and frozen in
        any order before. The result has what a trainer's callback needs beyond these verbs.
        """
        resumed: Lineage | None
        if (earlier := self._run) is not None:
            at, tracks, resumed = at or earlier.at, earlier.tracks, earlier.lineage
        else:
            at = at or self._first_position
            tracks = [self._new_track(at)]
            resumed = Lineage(self._saved['start'], self._saved['run']) if self._saved else None
        self._run = Run(self.host, tracks, self.work_dir, at, resumed, self._settings.preference)
        self._saved = None
        return self._run

    @collective
    def before_validation(self) -> dict[str, Any]:
        """Score the averages ahead of a trainer's own validation, and return their scores.

        That validation then draws the same random numbers, and what it writes stays.
        """
        return self._open_run().before_validation()

    def close(self) -> None:
        """Release the work dir without naming a best file. A later step opens it again."""
        if self._run is not None:
            self._run.close()

    @collective
    def _open_run(self) -> Run:
        self._refuse_while_applied()
        if self._run is not None and self._run.is_open:
            return self._run
        return self.open()

    @collective
    def _new_track(self, at: Position) -> Track:
        """Make the track, resume it if there is a saved state, and announce it."""
        host = self.host
        track = self._settings.track(host, self._total_steps)
        track.place()
        preflight.check_method(track)
        warnings = [*preflight.warnings_of(track), *self._resume(track, at)]
        if at.step >= track.sampling.cadence.first and not track.averages:
            warnings.append('the checkpoint has no average, so a new one starts.')
        words = preflight.describe(track, host.can_validate())
        host.logger.info(track.about(f'{words} Its files go to {self.work_dir}.'))
        for warning in warnings:
            host.logger.warning(track.about(warning))
        return track

    @collective
    def _resume(self, track: Track, at: Position) -> list[str]:
        """Give the track the saved average if there is one, and return what to warn of."""
        warnings = []
        for state in states_in(self._saved or {}, self.host.model).values():
            if state.average:
                warnings += track.resume(state, at.step)
        return warnings

    def _outcome(self) -> Outcome | None:
        """Find the best file of the open or the latest run, or of the one to be resumed."""
        if self._run is not None:
            return self._run.outcome_so_far()
        if self._saved is not None:
            return Outcome.on_disk(self.work_dir, self._saved['run'])
        return None
