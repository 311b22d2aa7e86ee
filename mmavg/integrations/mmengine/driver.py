"""How a runner's calls reach its one run, and in which order."""

from __future__ import annotations

import math
import os
import shlex
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import ContextManager, Iterator, Mapping

from mmengine.hooks import Hook
from mmengine.runner import Runner, get_priority

from mmavg.averaging.weights import Overlay, Weights
from mmavg.checkpoint.format import KEY, ROWS_KEY, START_KEY, Checkpoint, TrackState
from mmavg.checkpoint.headers import Header, read_header
from mmavg.integrations.mmengine import checks, facts, internals, publishing, resuming
from mmavg.integrations.mmengine.config import UNSUPPORTED_STRATEGIES
from mmavg.integrations.mmengine.host import RunnerHost
from mmavg.integrations.mmengine.loading import let_mmengine_load_its_checkpoints
from mmavg.integrations.mmengine.schedules.constant_lr import hold_flags
from mmavg.integrations.mmengine.schedules.phase import phase_settings
from mmavg.training.course import Extent
from mmavg.training.run import LIVE, Plan, Run, Unprefixed
from mmavg.utils.ranks import is_rank_zero, on_rank_zero, world_size
from mmavg.workdir.advice import closing_text
from mmavg.workdir.folder import Position, new_start
from mmavg.workdir.metrics import Metrics
from mmavg.workdir.record import best_stem, format_rows


class RecordHook(Hook):
    """Keeps the run record and makes resuming safe. Every averaging hook is one."""

    priority = 'NORMAL'

    def __init__(self) -> None:
        self.plan: Plan | None = None
        self.run: Run | None = None
        self.adoption: resuming.StockAdoption | None = None
        let_mmengine_load_its_checkpoints()
        internals.around_every_resume(_safely_if_ours)

    def make_plan(self, runner: Runner, resumed: Mapping[str, TrackState]) -> Plan | None:
        return None

    def before_run(self, runner: Runner) -> None:
        Driver.of(runner).prepare(runner)

    def after_load_checkpoint(self, runner: Runner, checkpoint: Checkpoint) -> None:
        Driver.of(runner).take_checkpoint(runner, checkpoint)

    def before_train(self, runner: Runner) -> None:
        Driver.of(runner).join(runner, self)


def keep_record(runner: Runner) -> None:
    """Give a runner without averaging a record too."""
    strategy = type(getattr(runner, 'strategy', None)).__name__
    has_record = any(isinstance(hook, RecordHook) for hook in runner.hooks)
    if not has_record and strategy not in UNSUPPORTED_STRATEGIES:
        runner.register_hook(RecordHook())


class Driver(Hook):
    """Stands before the other hooks of its priority, so that they see the averages' scores.

    The averaging hooks stand behind those, so that they sample what a mean teacher has written.
    """

    def __init__(self, priority: str) -> None:
        self.priority = priority
        self._loaded: resuming.Loaded | None = None
        self._members: list[RecordHook] = []
        self._waiting: list[RecordHook] = []  # Those whose `before_train` is still to come.
        self._run: Run | None = None
        self._training: ExitStack | None = None
        self._is_over = self._counts_epochs = False
        # Completed. The runner's own counts lag while its checkpoint is saved.
        self._epoch = self._iteration = 0

    @classmethod
    def of(cls, runner: Runner) -> Driver:
        members = [hook for hook in runner.hooks if isinstance(hook, RecordHook)]
        driver = next((hook for hook in runner.hooks if isinstance(hook, cls)), None)
        if driver is None:
            internals.detach_hook_list(runner)
            runner.hooks.insert(runner.hooks.index(members[0]), driver := cls(members[0].priority))
        driver.take_in(runner, members)
        return driver

    def take_in(self, runner: Runner, members: list[RecordHook]) -> None:
        if members != self._members:
            self._members, self._waiting = members, list(members)
            internals.detach_hook_list(runner)
            runner.hooks.sort(key=lambda hook: (get_priority(hook.priority), hook in members))

    def prepare(self, runner: Runner) -> None:
        if not internals.will_train(runner):
            resuming.load_weights_for_scoring(runner)
        elif self._training is None:
            self._training = ExitStack()
            resuming.settle_source(runner)
            internals.around_training(runner, self._around_training)

    @contextmanager
    def _around_training(self) -> Iterator[None]:
        try:
            with self._training or ExitStack():
                yield
        finally:
            self._training, self._waiting, self._is_over = None, list(self._members), True
        # Only now, so that every other hook has ended its work.
        if self._run is not None and self._run.last_write_error is not None:
            raise self._run.last_write_error

    def take_checkpoint(self, runner: Runner, checkpoint: Checkpoint) -> None:
        self._loaded = resuming.inspect_checkpoint(runner, checkpoint)
        if not (internals.will_train(runner) and internals.will_resume(runner)):
            return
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
        self._waiting.remove(hook)
        if self._waiting:
            return
        self._waiting = list(self._members)
        checks.check_priorities(runner, self._members)
        loaded, self._loaded = self._loaded, None
        if runner.iter == 0 or (loaded is not None and loaded.header.iteration != runner.iter):
            loaded = None
        if loaded is None and runner.iter > 0 and self._run is not None:  # A second `train()`.
            start = self._run.start
            header = Header(iteration=runner.iter, start=start.id, run_ids=(start.run,))
            loaded = resuming.Loaded(header, self._run.states())
        self._epoch, self._iteration, self._is_over = runner.epoch, runner.iter, False
        self._counts_epochs = facts.counts_epochs(runner)
        earlier_best = resuming.best_checkpoints(runner) if loaded else {}
        self._run = run = self._open(runner, self._plans(runner, loaded), loaded)
        self._training = self._training or ExitStack()
        self._training.callback(run.close)
        self._training.callback(
            internals.around_saving(
                runner, lambda *place: run.saving_checkpoint(os.path.join(*place), self._at(runner))
            )
        )
        for member in self._members:
            member.run = run
        if facts.validation_is_due(runner):  # MMEngine does not repeat one that a kill cut short.
            run.catch_up(self._at(runner), Overlay(facts.stock_ema_tensors(runner)))
        if run.plans and runner.val_loop is not None and run.start.parent is None:
            _add_baselines(runner, run, earlier_best)

    def _plans(self, runner: Runner, loaded: resuming.Loaded | None) -> list[Plan]:
        for member in self._members:
            member.plan = member.make_plan(runner, loaded.states if loaded else {})
        plans = [member.plan for member in self._members if member.plan]
        checks.check_setup(runner, plans)
        if loaded is not None:
            resuming.resume_run(runner, loaded)
            for prefix in loaded.states.keys() - {plan.prefix for plan in plans}:
                runner.logger.warning(
                    f'No hook has the prefix {prefix}, so that average ends here.'
                )
                publishing.withdraw(runner, publishing.published_keys(runner, prefix))
        for member in self._members:
            if member.plan is not None:
                checks.announce(runner, member.plan)
                if loaded is not None:
                    resuming.resume_track(runner, member.plan, loaded, member.adoption)
                checks.check_plan(runner, member.plan)
        return plans

    def _open(self, runner: Runner, plans: list[Plan], loaded: resuming.Loaded | None) -> Run:
        host, folder, extent = RunnerHost(runner), Path(runner.work_dir), self._extent(runner)
        tags = [facts.unprefixed_tag(runner), *(plan.prefix for plan in plans)]
        stems = list(map(best_stem, tags))
        for stem in stems:
            host.fetch(folder / f'{stem}.pth')
        savers = facts.checkpoint_hooks(runner)
        unprefixed = Unprefixed(
            tags[0],
            is_kept=stems[0] not in stems[1:] and not checks.unsaveable_part(runner),
            checkpoints_last=all(
                each.max_keep_ckpts <= 0 and not each.save_best for each in savers
            ),
        )
        preference = facts.preference(runner, (plan.asked for plan in plans))
        start = new_start(extent.unit, preference, on_rank_zero(lambda: facts.measure(runner)))
        resume, longer = _resume_commands(runner)
        start = replace(start, log=runner.timestamp, step=extent.done, resume=resume, longer=longer)
        resumed, names = loaded.header if loaded else None, ("eval_hook's save_best", 'rule')
        return Run(host, plans, folder, start, extent, resumed, unprefixed, names)

    def _extent(self, runner: Runner) -> Extent:
        if self._counts_epochs:
            return Extent(self._epoch, runner.max_epochs, 'epoch')
        return Extent(self._iteration, runner.max_iters)

    def _at(self, runner: Runner) -> Position:
        return Position(self._extent(runner).done, self._epoch, self._iteration)

    def _advance(self, runner: Runner) -> None:
        if self._run is not None:
            extent = self._extent(runner)
            self._run.advance(extent.done, extent)

    def after_train_iter(self, runner: Runner, *args: object, **kwargs: object) -> None:
        self._iteration = runner.iter + 1
        if not self._counts_epochs:
            self._advance(runner)

    def after_train_epoch(self, runner: Runner) -> None:
        if self._counts_epochs:
            self._epoch = runner.epoch + 1
            self._advance(runner)

    def after_val_epoch(self, runner: Runner, metrics: dict[str, object] | None = None) -> None:
        if self._run is None:
            return
        metrics = {} if metrics is None else metrics
        scores: Mapping[str, Mapping[str, object]] = {plan.prefix: {} for plan in self._run.plans}
        if not self._is_over:
            scores = self._run.validate(self._at(runner), metrics, self._validated_weights(runner))
        publishing.publish(runner, metrics, scores)

    def _validated_weights(self, runner: Runner) -> Weights:
        """A stock EMAHook that comes later in the order has not yet swapped its average out."""
        place = runner.hooks.index
        is_swapped_in = any(place(hook) > place(self) for hook in facts.stock_emas(runner))
        return LIVE if is_swapped_in else Overlay(facts.stock_ema_tensors(runner))

    def before_save_checkpoint(self, runner: Runner, checkpoint: Checkpoint) -> None:
        if self._run is None:
            return
        start = self._run.start
        checkpoint['meta'].update({START_KEY: start.id, ROWS_KEY: format_rows([start])})
        for prefix, state in self._run.states().items():
            checkpoint.setdefault(KEY, {})[prefix] = state.stored()

    def after_train(self, runner: Runner) -> None:
        if self._run is None:
            return
        self._is_over, at = True, self._at(runner)
        validates = runner.val_loop is not None and at.step >= facts.val_begin(runner)
        result = self._run.finish(at, validates, Overlay(facts.stock_ema_tensors(runner)))
        if result is not None and is_rank_zero():
            runner.logger.info(closing_text(result))
            publishing.publish_best(runner, result, at.step)

    def before_test(self, runner: Runner) -> None:
        if self._loaded is not None:
            runner.logger.info(f'Testing {self._loaded.description}.')


def _add_baselines(runner: Runner, run: Run, earlier_best: Mapping[Path, Metrics]) -> None:
    """What the user has without this run, where its folder's record knows nothing of that."""
    source = internals.load_source(runner)
    if source and facts.phase_begin(runner) == runner.epoch:
        weights = Overlay(facts.stock_ema_tensors(runner))
        run.add_baseline(os.path.expanduser(source), runner.epoch, weights)
    for path, scores in earlier_best.items():
        header = read_header(path)
        step = header.epoch if facts.counts_epochs(runner) else header.iteration
        run.add_baseline(path, step or 0, known=scores)


def _resume_commands(runner: Runner) -> tuple[str, str]:
    """To finish the run, and to make it half as long again, from the config that it has dumped."""
    cfg = runner.cfg
    name = os.path.basename(cfg.filename) if cfg.filename else f'{runner.timestamp}.py'
    program = 'mmavg' if world_size() == 1 else f'torchrun --nproc-per-node {world_size()} -m mmavg'
    config = shlex.quote(name).replace('$', '$$')
    resume = ' '.join(
        [f'{program} train $folder/{config} --work-dir $folder --resume', *hold_flags(cfg)]
    )
    added = math.ceil(facts.last_step(runner) / 2)
    if cfg.get('train_cfg') and (phase := phase_settings(cfg)):
        return resume, f'{resume} --swa {phase["epochs"] + added}'
    key = 'max_epochs' if facts.counts_epochs(runner) else 'max_iters'
    return resume, f'{resume} --cfg-options train_cfg.{key}={facts.last_step(runner) + added}'


def _safely_if_ours(runner: Runner) -> ContextManager[None]:
    is_ours = any(isinstance(hook, RecordHook) for hook in runner.hooks)
    return resuming.resuming_safely() if is_ours else nullcontext()
