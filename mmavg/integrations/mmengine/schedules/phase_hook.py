"""Starting the SWA phase where the base schedule really ends, and seeing it through."""

from __future__ import annotations

import math
from pathlib import Path

from mmengine.config import Config
from mmengine.hooks import EarlyStoppingHook, Hook
from mmengine.runner import Runner

from mmavg.checkpoint.config_text import saved_settings
from mmavg.checkpoint.format import Checkpoint
from mmavg.checkpoint.headers import Header, header_of
from mmavg.integrations.mmengine import internals, runner_state
from mmavg.integrations.mmengine.loading import let_mmengine_load_its_checkpoints
from mmavg.integrations.mmengine.phase_lr import PhaseLR, all_schedulers
from mmavg.integrations.mmengine.registry import HOOKS
from mmavg.integrations.mmengine.schedules.phase import phase_settings
from mmavg.utils.errors import InputError
from mmavg.utils.ranks import on_rank_zero
from mmavg.workdir.importer import load_record
from mmavg.workdir.importer.progress import early_end
from mmavg.workdir.importer.starts import saver_of
from mmavg.workdir.metrics import scalars
from mmavg.workdir.rows import Start, parse_rows


@HOOKS.register_module()
class SWAPhaseHook(Hook):
    """Hands the learning rate over to the SWA phase, also in a run that began without one.

    The phase begins where the base schedule really ends. If early stopping ends that sooner than
    the config says, now or in the run that is resumed, the phase moves there. Early stopping does
    not end the phase itself, unless its metric is no longer finite.

    Resuming restores the old schedulers' ends and the optimizer's last rate, and leaves an added
    scheduler at iteration 0. This puts both right before the first iteration. It then sets
    the rate before every iteration, since some toolboxes (MMYOLO) schedule it from a hook.

    Examples:
        It goes with an SWA scheduler, and takes no arguments:

        ```python
        train_cfg = dict(max_epochs=9)
        param_scheduler = [
            dict(type='mmavg.CyclicSWALR', begin=6, convert_to_iter_based=True),
        ]
        default_hooks = dict(
            swa=dict(type='mmavg.SWAHook'), swa_phase=dict(type='mmavg.SWAPhaseHook')
        )
        ```
    """

    priority = 'HIGH'

    def __init__(self) -> None:
        let_mmengine_load_its_checkpoints()
        self._loaded: Header | None = None
        self._loaded_had_no_phase = False
        self._may_go_on = False  # Whether to overrule a stop in the present validation.

    def before_run(self, runner: Runner) -> None:
        """Add the hook that sets the phase's rate after all others."""
        if not any(isinstance(hook, _FinalRateHook) for hook in runner.hooks):
            runner.register_hook(_FinalRateHook())

    def after_load_checkpoint(self, runner: Runner, checkpoint: Checkpoint) -> None:
        """Note how the checkpoint was trained. Only `before_train` shows whether it is resumed."""
        self._loaded = header_of(checkpoint)
        saved = saved_settings(checkpoint)
        self._loaded_had_no_phase = 'train_cfg' in saved and not phase_settings(Config(saved))

    def before_train(self, runner: Runner) -> None:
        """Place the phase, and end the other schedulers where it begins."""
        planned, loaded = runner_state.phase_begin(runner), self._loaded
        if planned is None:
            return
        if loaded is not None and loaded.iteration == runner.iter > 0:
            begin = on_rank_zero(lambda: _earlier_end(runner, loaded, planned))
            if self._loaded_had_no_phase:  # It may have been trained beyond the config's length.
                begin = max(begin, runner.epoch)
            if begin != planned:
                _move_phase(runner, begin)
        _hand_over(runner)

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: object = None) -> None:
        """Set the phase's rate."""
        _set_rates(runner, batch_idx)

    def after_val_epoch(self, runner: Runner, metrics: dict[str, object] | None = None) -> None:
        """Note whether a stop by a later hook would be early stopping, and no divergence."""
        scores = scalars(metrics or {})
        stoppers = [hook for hook in runner.hooks if isinstance(hook, EarlyStoppingHook)]
        is_finite = all(math.isfinite(scores.get(hook.monitor, 0)) for hook in stoppers)
        self._may_go_on = is_finite and not _is_stopping(runner)

    def after_val(self, runner: Runner) -> None:
        """Turn early stopping into the beginning of the phase, or overrule it within the phase."""
        if not (self._may_go_on and _is_stopping(runner)):
            return
        begin = runner_state.phase_begin(runner)
        if begin is None or runner.epoch >= runner.max_epochs:
            return
        runner.train_loop.stop_training = False
        if runner.epoch < begin:
            _move_phase(runner, runner.epoch)
            _hand_over(runner)
        else:
            runner.logger.info(f'The SWA phase goes on to epoch {runner.max_epochs}.')


def _is_stopping(runner: Runner) -> bool:
    return internals.will_train(runner) and getattr(runner.train_loop, 'stop_training', False)


def _earlier_end(runner: Runner, resumed: Header, planned: int) -> int:
    """Find the epoch at which the resumed run's base schedule ended, or else return `planned`."""
    source = Path(internals.load_source(runner) or '').expanduser()
    folders = [Path(runner.work_dir), *([source.parent] if source.is_file() else [])]
    for folder in filter(Path.is_dir, folders):
        record = load_record(folder)
        if (saver := saver_of(record, resumed)) is None:
            continue
        if saver.phase_shift and saver.phase_begin is not None:
            return saver.phase_begin
        end = early_end(record, saver.run)
        return end if end is not None and runner.epoch <= end < planned else planned
    # Without its work dir, the checkpoint still tells of a phase that had moved.
    for row in parse_rows(resumed.rows, 'The checkpoint'):
        if isinstance(row, Start) and row.phase_shift and row.phase_begin is not None:
            return row.phase_begin
    return planned


def _move_phase(runner: Runner, begin: int) -> None:
    """Begin the phase after `begin` epochs, and validate each of its epochs."""
    length = runner.max_epochs - (runner_state.phase_begin(runner) or 0)
    for phase in runner_state.phases(runner):
        phase.move_to(begin)
    internals.set_max_epochs(runner, begin + length)
    loop = runner.train_loop
    earlier = [
        pair for pair in zip(loop.dynamic_milestones, loop.dynamic_intervals) if pair[0] <= begin
    ]
    loop.dynamic_milestones = [*(milestone for milestone, _ in earlier), begin + 1]
    loop.dynamic_intervals = [*(interval for _, interval in earlier), 1]
    loop.val_begin = min(loop.val_begin, begin + 1)
    runner.logger.info(
        f'The run ended at epoch {begin}, so the SWA phase has the epochs {begin + 1} to '
        f'{begin + length}.'
    )


def _hand_over(runner: Runner) -> None:
    """End the other schedulers where the phase begins, and bring the phase to the present."""
    for phase in runner_state.phases(runner):
        for other in all_schedulers(runner):
            if other.optimizer is phase.optimizer and not isinstance(other, PhaseLR):
                other.end = min(other.end, phase.begin_epoch if other.by_epoch else phase.begin)
        # By the epoch, since the epoch length changes with the world size.
        phase.seek(runner.epoch * phase.epoch_length)


class _FinalRateHook(Hook):
    """Sets the phase's rate again, after every other hook."""

    priority = 'LOWEST'

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: object = None) -> None:
        """Set the phase's rate."""
        _set_rates(runner, batch_idx)


def _set_rates(runner: Runner, batch_idx: int) -> None:
    """Set the phase's rate for this iteration, and have the log show it."""
    for phase in runner_state.phases(runner):
        before = runner.optim_wrapper.get_lr()
        phase.seek(runner.epoch * phase.epoch_length + batch_idx)
        if (rates := runner.optim_wrapper.get_lr()) != before:
            for name, values in rates.items():  # The other rate has been noted for the log.
                runner.message_hub.update_scalar(f'train/{name}', values[0])


class SamePhaseHook(Hook):
    """Stops a resume that drops `--swa`, since MMEngine would restore the wrong schedulers."""

    priority = 'HIGHEST'

    def after_load_checkpoint(self, runner: Runner, checkpoint: Checkpoint) -> None:
        """Refuse the checkpoint if it has a phase and the config has none."""
        saved = saved_settings(checkpoint) if internals.will_resume(runner) else {}
        phase = saved.get('train_cfg') and phase_settings(Config(saved))
        if phase and not phase_settings(runner.cfg):
            raise InputError(
                f'The run was trained with --swa {phase["epochs"]}, so resume it with that flag, '
                'or with a higher number.'
            )
