"""A runner as the host of a run: its silent validation, its files and its remote folders."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

from mmengine import fileio
from mmengine.hooks import EMAHook, Hook, IterTimerHook, RuntimeInfoHook, SyncBuffersHook
from mmengine.runner import Runner
from mmengine.visualization import LocalVisBackend
from torch import nn

from mmavg.averaging.isolation import preserved
from mmavg.averaging.live import restored
from mmavg.averaging.weights import Weights
from mmavg.checkpoint.format import save_torch, weights_file
from mmavg.checkpoint.headers import Header
from mmavg.integrations.mmengine import checks, internals, runner_state
from mmavg.integrations.mmengine.loading import exists_remotely
from mmavg.integrations.mmengine.passes import run_pass
from mmavg.integrations.mmengine.refresh import refresh_on_training_data
from mmavg.integrations.trackers import add_texts
from mmavg.training.host import Host, Traits, Writer
from mmavg.training.tracks import Track
from mmavg.utils.errors import InputError, one_line
from mmavg.utils.files import atomic_write, is_remote
from mmavg.utils.modules import unwrap
from mmavg.utils.ranks import failing_together, is_rank_zero
from mmavg.utils.sharding import whole_state_dict
from mmavg.workdir.folder import Position
from mmavg.workdir.importer import complete_from_logs, with_logged_setups
from mmavg.workdir.importer.starts import saver_of
from mmavg.workdir.metrics import Metrics
from mmavg.workdir.reading import read_record
from mmavg.workdir.record import RunRecord
from mmavg.workdir.rows import Start
from mmavg.workdir.validation_id import ValidationSetup

# What these do before a validation concerns the run or other weights, not the ones to be scored.
_BOOKKEEPERS = (EMAHook, IterTimerHook, RuntimeInfoHook, SyncBuffersHook)


class RunnerHost(Host):
    """A runner that is training, or that a command scores saved weights with.

    Args:
        runner: An MMEngine `Runner` or `FlexibleRunner`.
        tracks: The averages of its hooks.
        resumed: The header of the checkpoint that it goes on from.
    """

    def __init__(
        self, runner: Runner, tracks: Sequence[Track] = (), resumed: Header | None = None
    ) -> None:
        super().__init__(runner.model)
        self.runner = runner
        self.logger = runner.logger
        self.split = 'val'  # Which of the runner's loops `evaluate` runs.
        self.traits = _traits_of(runner, tracks)
        self._resumed = resumed

    def can_validate(self) -> bool:
        """Tell whether the runner has a validation loop, and has reached its `val_begin`."""
        runner = self.runner
        if runner.val_loop is None:
            return False
        return runner_state.file_step(runner) >= runner_state.val_begin(runner)

    def generators(self) -> Sequence[object]:
        """List the validation's loader, which may have a generator of its own."""
        return [getattr(internals.built_val_loop(self.runner), 'dataloader', None)]

    @property
    def refresh_batches(self) -> int:
        """The batches of an epoch, or 0 if there is no training data or no way to feed it."""
        has_data = internals.train_loader_setting(self.runner) is not None
        if has_data and internals.can_run_forward(self.runner):
            return len(self.runner.train_dataloader)
        return 0

    def evaluate(self, weights: Weights, prefix: str) -> Mapping[str, object]:
        """Run the runner's own loop, of which only the hooks that prepare for it hear."""
        split = self.split
        loop = getattr(self.runner, f'{split}_loop')
        with ExitStack() as stack:
            with failing_together():
                stack.enter_context(self._prepared_by_hooks(weights, split))
            return run_pass(self.runner, loop, prefix)

    @contextmanager
    def _prepared_by_hooks(self, weights: Weights, split: str) -> Iterator[None]:
        """Let hooks derive from the weights what a validation needs, such as a gallery."""
        model = self.model
        calls = list(preparing_hooks(self.runner, split))
        hooks = [hook for hook, _ in calls]
        with ExitStack() as stack:
            if calls:
                stack.enter_context(preserved(model, *hooks))
            parts = [value for hook in hooks for value in vars(hook).values()]
            for part in parts:
                if isinstance(part, nn.Module) and unwrap(part) is not unwrap(model):
                    stack.enter_context(restored(part))
            for hook, stage in calls:
                getattr(hook, f'before_{stage}')(self.runner)
                # A hook that acts afterwards too may have swapped weights of its own in.
                if _overrides(hook, f'after_{stage}') and model.training:
                    weights.copy_to(model)
            yield

    def refresh(self, batches: int, step: int) -> None:
        """Estimate BatchNorm's statistics anew, on the runner's training data."""
        refresh_on_training_data(self.runner, batches, step)

    @cached_property
    def _meta(self) -> dict[str, Any]:
        """The classes and the config for each file. It is kept, since formatting takes seconds."""
        dataset_meta = getattr(self.runner.train_dataloader.dataset, 'metainfo', None)
        return {'dataset_meta': dataset_meta, 'cfg': self.runner.cfg.pretty_text}

    def writer(self) -> Writer:
        """Return a function that saves the present weights with the classes and the config."""
        state_dict = whole_state_dict(self.model)
        return lambda path, meta: save_torch(weights_file(state_dict, {**self._meta, **meta}), path)

    def check(self) -> None:
        """Check nothing: the hooks do, since a runner can save some sharded models."""

    def validation_setup(self) -> ValidationSetup:
        """Describe what the runner's validation measures."""
        return runner_state.validation_setup(self.runner)

    def read_record(self, work_dir: Path) -> RunRecord:
        """Read the record, with the trainings that only MMEngine's logs tell of."""
        try:
            record = read_record(work_dir, complete_from_logs)
        except InputError:
            raise
        except Exception as error:  # Whatever another tool left must not keep a run from starting.
            self.logger.warning(f'Could not read the earlier runs in {work_dir}: {error!r}')
            record = read_record(work_dir)
        return replace(with_logged_setups(record), exists_remotely=exists_remotely)

    def new_start(self, record: RunRecord, at: Position) -> Start:
        """Make the row for this launch, as part of the run whose checkpoint it resumes."""
        start = replace(
            super().new_start(record, at),
            log=self.runner.timestamp,
            phase_begin=runner_state.phase_begin(self.runner),
            phase_shift=runner_state.phase_shift(self.runner),
        )
        if (resumed := self._resumed) is None:
            return start
        parent = saver_of(record, resumed) or record.starts.get(resumed.run_id or '')
        if parent is None:  # It was saved in another folder, or before there were records.
            return replace(start, run=resumed.run_id or start.run)
        return replace(start, run=parent.run, parent=parent.id)

    def log_best(self, numbers: Metrics, texts: Mapping[str, str]) -> None:
        """Tell the visual backends of the best file."""
        if not is_rank_zero():
            return
        step = runner_state.file_step(self.runner)
        for backend in internals.visual_backends(self.runner):
            try:
                # The local log holds validations, and tools would take this row for one.
                if not isinstance(backend, LocalVisBackend):
                    backend.add_scalars(dict(numbers), step)
                    add_texts(backend.experiment, texts, step)
            except Exception as error:  # Each backend has errors of its own.
                name = type(backend).__name__
                self.logger.warning(f'{name} refused the best file: {one_line(error)}')

    def _remotes(self) -> list[runner_state.OutDir]:
        folders = runner_state.out_dirs(self.runner) if is_rank_zero() else []
        return [each for each in folders if is_remote(each.path)]

    def mirror(self, written: Sequence[Path], removed: Sequence[Path]) -> None:
        """Repeat these changes in each remote `out_dir`."""
        for folder, backend_args in self._remotes():
            for path in written:
                with self._reporting(f'copy {path.name} to {folder}'):
                    fileio.put(path.read_bytes(), f'{folder}/{path.name}', backend_args)
            for path in removed:
                with self._reporting(f'remove {path.name} from {folder}'):
                    fileio.remove(f'{folder}/{path.name}', backend_args)

    def fetch(self, path: Path) -> None:
        """Download a best file that a new machine lacks from beside the remote checkpoints."""
        for folder, backend_args in self._remotes():
            source = f'{folder}/{path.name}'
            with self._reporting(f'fetch {source}'):
                if not path.exists() and fileio.exists(source, backend_args):
                    with atomic_write(path) as stream:
                        stream.write(fileio.get(source, backend_args))

    @contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each backend has errors of its own.
            self.logger.warning(f'Could not {action}: {one_line(error)}')


def _traits_of(runner: Runner, tracks: Sequence[Track]) -> Traits:
    """Read the fixed facts off a runner."""
    raw_tag = runner_state.raw_tag(runner)
    savers = runner_state.checkpoint_hooks(runner)
    return Traits(
        option_names=("eval_hook's save_best", 'rule'),
        preference=runner_state.preference(runner, [track.config.asked for track in tracks]),
        raw_tag=raw_tag,
        can_save_raw=checks.unsaveable_part(runner) is None,
        keeps_checkpoints=all(each.max_keep_ckpts <= 0 and not each.save_best for each in savers),
    )


def preparing_hooks(runner: Runner, split: str) -> Iterator[tuple[Hook, str]]:
    """Yield the hooks that prepare the model for a pass, each with the stage that it uses."""
    for stage in (split, f'{split}_epoch'):
        for hook in runner.hooks:
            is_exempt = type(hook).__module__.startswith('mmavg.') or isinstance(hook, _BOOKKEEPERS)
            if _overrides(hook, f'before_{stage}') and not is_exempt:
                yield hook, stage


def _overrides(hook: Hook, stage: str) -> bool:
    return getattr(type(hook), stage) is not getattr(Hook, stage)
