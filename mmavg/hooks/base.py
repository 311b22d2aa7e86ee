"""What SWA, LAWA and EMA share: sampling, scoring and resuming within a Runner."""

from __future__ import annotations

import uuid
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmavg.averaging.live import LiveTensors, unwrap
from mmavg.averaging.methods import Method
from mmavg.averaging.model import MODES, AveragedModel, resolve_device
from mmavg.averaging.running import first_non_finite
from mmavg.averaging.window import Window
from mmavg.checkpoint.format import KEY, averaged_checkpoint
from mmavg.checkpoint.layouts import describe_weights
from mmavg.compat import allow_mmengine_checkpoints
from mmavg.errors import InputError, WriteError, check_bool, check_choice, check_int
from mmavg.hooks import arguments, checks, resuming, run_facts, summary
from mmavg.hooks.cadence import Cadence
from mmavg.hooks.evaluation import build_eval_hook
from mmavg.hooks.output import AveragedFiles
from mmavg.ranks import first_of_any_rank, share_from_rank_zero
from mmavg.scoring.metrics import scalars
from mmavg.scoring.refresh import refresh_on_training_data
from mmavg.version import FORMAT


class AveragingHook(Hook):
    """The base of the three hooks, which choose a method and defaults. See docs/reference.md."""

    priority = 'NORMAL'
    min_samples = 1

    def __init__(
        self,
        *,
        by_epoch: bool = True,
        begin: float = 0,
        interval: int = 1,
        mode: str = 'state_dict',
        update_bn: int = 0,
        device: Any = None,
        prefix: str = 'swa_',
        eval_hook: dict[str, Any] | None = {},  # noqa: B006
        max_keep_ckpts: int = -1,
        write_back: bool = False,
        reset_optimizer: bool = False,
        **unknown: Any,
    ) -> None:
        arguments.refuse_unknown(type(self), unknown)
        self.by_epoch = check_bool('by_epoch', by_epoch)
        self.begin = arguments.check_begin(begin)
        self.interval = check_int('interval', interval, 1)
        self.mode = check_choice('mode', mode, MODES)
        self.update_bn = check_int('update_bn (a number of batches)', update_bn, 0)
        self.device = arguments.check_device(device)
        self.prefix = arguments.check_prefix(prefix)
        self.eval_hook = build_eval_hook(eval_hook)
        self.max_keep_ckpts = check_int('max_keep_ckpts', max_keep_ckpts, -1)
        self.write_back = check_bool('write_back', write_back)
        self.reset_optimizer = check_bool('reset_optimizer', reset_optimizer)
        if reset_optimizer and not write_back:
            raise InputError('reset_optimizer acts at each write-back. Set write_back=True too.')

        self.averaged_model: AveragedModel | None = None
        self._sampled: list[int] = []  # The first and the latest sampled step.
        self._published: set[str] = set()
        self._loaded: resuming.Loaded | None = None
        self._loaded_description: str | None = None
        self._training = False
        allow_mmengine_checkpoints()

    def _make_method(self, runner: Runner) -> Method:
        raise NotImplementedError

    def _resolve_begin(self, runner: Runner) -> int:
        return run_facts.resolve_begin(runner, self.begin, self.by_epoch)

    def _first_due(self, begin: int) -> int:
        return begin + self.interval

    def _adopt_stock_average(self, runner: Runner, loaded: resuming.Loaded) -> bool:
        return False

    def _log(self, runner: Runner, message: str, level: str = 'info') -> None:
        getattr(runner.logger, level)(f'{type(self).__name__} ({self.prefix}): {message}')

    @property
    def n_averaged(self) -> int:
        return 0 if self.averaged_model is None else int(self.averaged_model.n_averaged)

    def before_run(self, runner: Runner) -> None:
        checks.check_runner(runner)
        resuming.load_averaged_file_for_scoring(runner)
        resuming.point_at_newest_checkpoint(runner)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        self._loaded = resuming.inspect_checkpoint(runner, checkpoint, self.prefix)
        self._loaded_description = describe_weights(checkpoint)

    def before_test(self, runner: Runner) -> None:
        if self._loaded_description and self is _averaging_hooks(runner)[0]:
            runner.logger.info(f'Testing {self._loaded_description}.')

    def before_train(self, runner: Runner) -> None:
        checks.check_setup(runner, self, _averaging_hooks(runner))
        self.device = resolve_device(self.device)
        self._begin = self._resolve_begin(runner)
        self.cadence = Cadence(
            self._first_due(self._begin),
            self.interval,
            last=runner.max_epochs if self.by_epoch else runner.max_iters,
            accumulation=1 if self.by_epoch else run_facts.accumulation(runner),
        )
        self._method = self._make_method(runner)
        loaded, self._loaded, self._loaded_description = self._loaded, None, None
        self._files = AveragedFiles(runner.work_dir, self.prefix, self.max_keep_ckpts)
        if runner.iter > 0 and loaded is not None and loaded.iteration == runner.iter:
            self._resume(runner, loaded)
        elif runner.iter == 0 or not hasattr(self, '_run_id'):
            self.averaged_model, self._sampled, self._run_id = None, [], uuid.uuid4().hex
        checks.check_plan(runner, self)
        self._files.start(runner, self._run_id, resumed_at=run_facts.file_step(runner))
        if self.eval_hook is not None and self._files.latest is not None:
            # The checkpoint was saved before its validation, and this file after.
            self.eval_hook.recall_plain_best(self._files.latest['plain_best'])
        self._handled_step: int | None = None
        self._cfg_text: str | None = None
        self._training = True
        unit = run_facts.unit_name(self.by_epoch)
        self._log(
            runner,
            f'{self._method}, sampled every {self.interval} {unit}(s) from the end of {unit} '
            f'{max(self.cadence.first, 1)}. Plain keys and checkpoints stay the '
            f'{run_facts.plain_weights_name(runner)}; the average goes to {self.prefix} keys, '
            f'{self.prefix}best.pth and {self.prefix}model_N.pth.',
        )

    def _resume(self, runner: Runner, loaded: resuming.Loaded) -> None:
        resuming.keep_other_work_dirs_intact(runner)
        resuming.restore_raw_weights(runner, loaded)
        self.averaged_model, self._sampled = None, []
        state = loaded.state or {}
        self._run_id = state.get('run_id') or self._files.recorded_run_id() or uuid.uuid4().hex
        self._published = set(state.get('published', ()))
        if self.eval_hook is not None:
            self.eval_hook.recall_plain_best(state.get('plain_best'))
        if not state.get('average'):
            missed = next(self.cadence.steps(), self.cadence.last + 1) <= self._position(runner)
            if not self._adopt_stock_average(runner, loaded) and (missed or not state):
                self._log(runner, 'the checkpoint has no average, so a new one starts.', 'warning')
        elif self.by_epoch and state['by_epoch'] and state['sampled'][1] <= self._begin:
            self._log(
                runner,
                f'begin={self._begin} leaves out every saved sample, so a new average starts.',
                'warning',
            )
        else:
            for change in resuming.compare_settings(state, self._method, self.mode, self.prefix):
                self._log(runner, change, 'warning')
            resuming.load_average(self._new_average(runner), state['average'], self.prefix)
            self._sampled = list(state['sampled'])
            self._log(runner, f'resumed an average of {self.n_averaged} samples.')

    def _position(self, runner: Runner) -> int:
        return runner.epoch if self.by_epoch else runner.iter

    def _new_average(self, runner: Runner) -> AveragedModel:
        self.averaged_model = AveragedModel(
            runner.model, self.device, mode=self.mode, method=self._method
        )
        return self.averaged_model

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        # No check for NaN here: it would make the host wait for the device at every iteration.
        if not self.by_epoch and self.cadence.samples_at(step := runner.iter + 1):
            self._sample(runner, step)

    def after_train_epoch(self, runner: Runner) -> None:
        if self.by_epoch and self.cadence.samples_at(step := runner.epoch + 1):
            if broken := _non_finite_in(runner):
                self._log(runner, f'skipped epoch {step}: {broken} is not finite.', 'warning')
            else:
                self._sample(runner, step)

    def _sample(self, runner: Runner, step: int) -> None:
        averaged = self.averaged_model
        if averaged is None:
            averaged, self._sampled = self._new_average(runner), [step, step]
        averaged.update_parameters(runner.model)
        self._sampled[1] = step
        if self.write_back and self.n_averaged >= self.min_samples:
            averaged.copy_to(runner.model)
            if self.reset_optimizer:
                for optimizer in run_facts.optimizers(runner):
                    optimizer.state.clear()

    def after_val_epoch(self, runner: Runner, metrics: dict[str, Any] | None = None) -> None:
        # The logger repeats a key's last value for as long as the message hub has it.
        stale, self._published = self._published, set()
        if self._training:
            metrics = {} if metrics is None else metrics
            if self.eval_hook is not None:
                others = [hook._published for hook in _averaging_hooks(runner)]
                self.eval_hook.note_plain(runner, metrics, set().union(*others), self.prefix)
            try:
                self._score_and_write(runner, metrics, scoring=True)
            except WriteError as error:
                self._log(runner, f'{error} Training goes on with the average kept.', 'error')
        for key in stale - self._published:
            runner.message_hub.log_scalars.pop(f'val/{key}', None)
            runner.message_hub.pop_info(f'val/{key}')

    def _score_and_write(self, runner: Runner, metrics: dict[str, Any], scoring: bool) -> None:
        averaged = self.averaged_model
        if averaged is None or self.n_averaged < self.min_samples:
            return
        step = run_facts.file_step(runner)
        # Ranks differ in their BatchNorm statistics, and checkpoints hold those of rank 0.
        share_from_rank_zero([block.flat for block in averaged._store.blocks])
        with averaged.applied_to(runner.model):
            broken = _non_finite_in(runner)
            if self.update_bn and not broken:
                refresh_on_training_data(runner, self.update_bn, step)
                broken = _non_finite_in(runner)
            if not broken:
                scores: dict[str, Any] = {}
                if scoring and self.eval_hook is not None:
                    scores = self.eval_hook.score(runner, self.prefix)
                    self._published = self.eval_hook.publish(runner, metrics, scores, self.prefix)
                criterion = self.eval_hook.criterion if self.eval_hook else None
                self._files.write(lambda: self._checkpoint(runner, scores), step, scores, criterion)
        self._handled_step = step
        if broken:
            self._log(runner, f'{broken} is not finite, so the average is not written.', 'warning')
            # A window recovers by itself; other averages would stay NaN for good.
            if not isinstance(self._method, Window) and first_of_any_rank(self._broken_average()):
                self._log(runner, 'a new average starts with the next sample.', 'warning')
                self.averaged_model = None

    def _broken_average(self) -> str | None:
        assert self.averaged_model is not None
        buffers = self.averaged_model._live.buffer_names
        return first_non_finite(self.averaged_model._store.tensors, buffers)

    def _settings(self) -> dict[str, Any]:
        return {
            'method': self._method.describe(),
            'mode': self.mode,
            'n_averaged': self.n_averaged,
            'by_epoch': self.by_epoch,
            'sampled': list(self._sampled),
            'run_id': self._run_id,
            'plain_best': self.eval_hook.plain_best if self.eval_hook else None,
        }

    def _checkpoint(self, runner: Runner, scores: dict[str, Any]) -> dict[str, Any]:
        if self._cfg_text is None:
            self._cfg_text = runner.cfg.pretty_text  # Formatting takes up to seconds.
        info = {
            **self._settings(),
            'prefix': self.prefix,
            'step': run_facts.file_step(runner),
            'update_bn': self.update_bn,
            'metrics': scalars(scores),
        }
        dataset_meta = getattr(runner.train_dataloader.dataset, 'metainfo', None)
        state_dict = unwrap(runner.model).state_dict()
        return averaged_checkpoint(state_dict, info, dataset_meta, self._cfg_text)

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if not hasattr(self, '_run_id'):
            return
        average = None
        if self.averaged_model is not None and not self._broken_average():
            average = resuming.on_host(self.averaged_model.state_dict())
        checkpoint.setdefault(KEY, {})[self.prefix] = {
            'format': FORMAT,
            **self._settings(),
            'published': sorted(self._published),
            'average': average,
        }

    def after_train(self, runner: Runner) -> None:
        self._training = False
        hooks = _averaging_hooks(runner)
        self._final_error: WriteError | None = None
        try:
            self._write_final(runner)
        except WriteError as error:
            self._final_error = error
        if self is hooks[-1]:  # Only now, so that every hook has written what it can.
            runner.logger.info(summary.closing_table(runner, hooks))
            for hook in hooks:
                if hook._final_error is not None:
                    raise hook._final_error

    def _write_final(self, runner: Runner) -> None:
        step = run_facts.file_step(runner)
        if step in (self._handled_step, (self._files.latest or {}).get('step')):
            return
        # A run that was killed in its last validation, and resumed, still gets its score.
        scoring = runner.val_loop is not None and step >= runner.val_begin
        self._score_and_write(runner, {}, scoring)


def _averaging_hooks(runner: Runner) -> list[AveragingHook]:
    return [hook for hook in runner.hooks if isinstance(hook, AveragingHook)]


def _non_finite_in(runner: Runner) -> str | None:
    live = LiveTensors(runner.model)
    return first_of_any_rank(first_non_finite(live.tensors, live.buffer_names))
