"""How a runner's calls reach its one session, and in which order."""

from __future__ import annotations

from contextlib import contextmanager
from pathlib import Path
from typing import Iterator

from mmengine.hooks import Hook
from mmengine.runner import Runner, get_priority

from mmavg.building import UNSUPPORTED_STRATEGIES
from mmavg.checkpoint.format import Checkpoint
from mmavg.compat import runners
from mmavg.compat.mmengine_loading import let_mmengine_load_its_checkpoints
from mmavg.hooks import checks, resuming, run_facts
from mmavg.hooks.plan import Plan
from mmavg.hooks.session import Session
from mmavg.locking import locked


class RecordHook(Hook):
    """Keeps the run record and makes resuming safe. Every averaging hook is one."""

    priority = 'NORMAL'

    def __init__(self) -> None:
        self.plan: Plan | None = None
        self.session: Session | None = None
        let_mmengine_load_its_checkpoints()

    def make_plan(self, runner: Runner) -> Plan | None:
        return None

    def before_run(self, runner: Runner) -> None:
        Relay.of(runner).prepare(runner)

    def after_load_checkpoint(self, runner: Runner, checkpoint: Checkpoint) -> None:
        Relay.of(runner).loaded = resuming.inspect_checkpoint(runner, checkpoint)

    def before_train(self, runner: Runner) -> None:
        self.plan = self.make_plan(runner)
        Relay.of(runner).join(runner, self)


def keep_record(runner: Runner) -> None:
    """Give a runner without averaging a record too."""
    strategy = type(getattr(runner, 'strategy', None)).__name__
    has_record = any(isinstance(hook, RecordHook) for hook in runner.hooks)
    if not has_record and strategy not in UNSUPPORTED_STRATEGIES:
        runner.register_hook(RecordHook())


class Relay(Hook):
    """Stands before the other hooks of its priority, so that they see the averages' scores.

    The averaging hooks stand behind those, so that they sample what a mean teacher has written.
    """

    def __init__(self, priority: str) -> None:
        self.priority = priority
        self.loaded: resuming.Loaded | None = None
        self._members: list[RecordHook] = []
        self._waiting: list[RecordHook] = []  # Those whose `before_train` is still to come.
        self._session: Session | None = None
        self._is_prepared = False

    @classmethod
    def of(cls, runner: Runner) -> Relay:
        members = [hook for hook in runner.hooks if isinstance(hook, RecordHook)]
        relay = next((hook for hook in runner.hooks if isinstance(hook, cls)), None)
        if relay is None:
            runners.detach_hook_list(runner)
            runner.hooks.insert(runner.hooks.index(members[0]), relay := cls(members[0].priority))
        relay.take_in(runner, members)
        return relay

    def take_in(self, runner: Runner, members: list[RecordHook]) -> None:
        if members != self._members:
            self._members, self._waiting = members, list(members)
            runners.detach_hook_list(runner)
            runner.hooks.sort(key=lambda hook: (get_priority(hook.priority), hook in members))

    def prepare(self, runner: Runner) -> None:
        if not runners.will_train(runner):
            resuming.load_averaged_file_for_scoring(runner)
        elif not self._is_prepared:
            self._is_prepared = True
            resuming.settle_source(runner)
            runners.around_training(runner, lambda: self._training(runner))

    @contextmanager
    def _training(self, runner: Runner) -> Iterator[None]:
        try:
            with locked(Path(runner.work_dir)):
                yield
        finally:
            self._is_prepared, self._waiting = False, list(self._members)
            if self._session is not None:
                self._session.close()
        # Only now, so that every other hook has ended its work.
        if self._session is not None and self._session.last_write_error is not None:
            raise self._session.last_write_error

    def join(self, runner: Runner, hook: RecordHook) -> None:
        self._waiting.remove(hook)
        if self._waiting:
            return
        self._waiting = list(self._members)
        checks.check_priorities(runner, self._members)
        loaded, self.loaded = self.loaded, None
        if runner.iter == 0 or (loaded is not None and loaded.header.iteration != runner.iter):
            loaded = None
        if loaded is None and runner.iter > 0 and self._session is not None:
            loaded = self._session.as_loaded()  # A second `train()` on one runner.
        plans = [member.plan for member in self._members if member.plan is not None]
        self._session = Session(runner, plans, loaded)
        for member in self._members:
            member.session = self._session
        self._session.catch_up()

    def after_train_iter(self, runner: Runner, *args: object, **kwargs: object) -> None:
        if self._session is not None:
            self._session.iteration = runner.iter + 1

    def after_train_epoch(self, runner: Runner) -> None:
        if self._session is not None and run_facts.counts_epochs(runner):
            self._session.epoch = runner.epoch + 1

    def after_val_epoch(self, runner: Runner, metrics: dict[str, object] | None = None) -> None:
        if self._session is not None:
            self._session.validate({} if metrics is None else metrics)

    def before_save_checkpoint(self, runner: Runner, checkpoint: Checkpoint) -> None:
        if self._session is not None:
            self._session.save_into(checkpoint)

    def after_train(self, runner: Runner) -> None:
        if self._session is not None:
            self._session.finish()

    def before_test(self, runner: Runner) -> None:
        if self.loaded is not None:
            runner.logger.info(f'Testing {self.loaded.description}.')
