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
from torch import nn

from mmavg.averaging.isolation import preserved
from mmavg.averaging.live import restored
from mmavg.averaging.weights import Weights
from mmavg.checkpoint.format import save_torch, weights_file
from mmavg.integrations.mmengine import runner_state
from mmavg.integrations.mmengine.internals import can_run_forward
from mmavg.integrations.mmengine.loading import exists_remotely
from mmavg.integrations.mmengine.passes import run_pass
from mmavg.integrations.mmengine.refresh import refresh_on_training_data
from mmavg.training.host import Host, Writer
from mmavg.utils.errors import InputError, one_line
from mmavg.utils.files import atomic_write, is_remote
from mmavg.utils.modules import unwrap
from mmavg.utils.ranks import failing_together, is_rank_zero
from mmavg.utils.sharding import whole_state_dict
from mmavg.workdir.importer import complete, with_logged_setups
from mmavg.workdir.record import RunRecord, read_record, upgraded
from mmavg.workdir.rows import Row
from mmavg.workdir.validation_id import ValidationSetup

# What these do before a validation concerns the run or other weights, not the ones to be scored.
_BOOKKEEPERS = (EMAHook, IterTimerHook, RuntimeInfoHook, SyncBuffersHook)


class RunnerHost(Host):
    """A runner that is training, or that a command scores saved weights with."""

    option_names = ("eval_hook's save_best", 'rule')

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner.model)
        self.runner = runner
        self.logger = runner.logger
        self.raw_tag = runner_state.raw_tag(runner)

    @property
    def refresh_batches(self) -> int:
        return len(self.runner.train_dataloader) if can_run_forward(self.runner) else 0

    def evaluate(self, weights: Weights, prefix: str, split: str = 'val') -> Mapping[str, object]:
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
            for part in (value for hook in hooks for value in vars(hook).values()):
                if isinstance(part, nn.Module) and unwrap(part) is not unwrap(model):
                    stack.enter_context(restored(part))
            for hook, stage in calls:
                getattr(hook, f'before_{stage}')(self.runner)
                # A hook that acts afterwards too may have swapped weights of its own in.
                if _overrides(hook, f'after_{stage}') and model.training:
                    weights.copy_to(model)
            yield

    def refresh(self, batches: int, step: int) -> None:
        refresh_on_training_data(self.runner, batches, step)

    @cached_property
    def _meta(self) -> dict[str, Any]:
        """Formatting a config takes up to seconds."""
        dataset_meta = getattr(self.runner.train_dataloader.dataset, 'metainfo', None)
        return {'dataset_meta': dataset_meta, 'cfg': self.runner.cfg.pretty_text}

    def writer(self) -> Writer:
        state_dict = whole_state_dict(self.model)
        return lambda path, meta: save_torch(weights_file(state_dict, {**self._meta, **meta}), path)

    def check(self) -> None:
        """The hooks do that, since a runner can save some sharded models."""

    def validation_setup(self) -> ValidationSetup:
        return runner_state.validation_setup(self.runner)

    def read_record(self, work_dir: Path) -> tuple[RunRecord, list[Row]]:
        """Trainings without a record, which MMEngine's logs tell of, are added to it once."""
        record, found = read_record(work_dir), []
        try:
            found = complete(record)
        except InputError:
            raise
        except Exception as error:  # Whatever another tool left must not keep a run from starting.
            self.logger.warning(f'Could not read the earlier runs in {work_dir}: {error!r}')
            record = read_record(work_dir)
        record = with_logged_setups(upgraded(record))
        return replace(record, exists_remotely=exists_remotely), found

    def _remotes(self) -> list[runner_state.OutDir]:
        folders = runner_state.out_dirs(self.runner) if is_rank_zero() else []
        return [each for each in folders if is_remote(each.path)]

    def mirror(self, written: Sequence[Path], removed: Sequence[Path]) -> None:
        for folder, backend_args in self._remotes():
            for path in written:
                with self._reporting(f'copy {path.name} to {folder}'):
                    fileio.put(path.read_bytes(), f'{folder}/{path.name}', backend_args)
            for path in removed:
                with self._reporting(f'remove {path.name} from {folder}'):
                    fileio.remove(f'{folder}/{path.name}', backend_args)

    def fetch(self, path: Path) -> None:
        """On a new machine, the score to beat is beside the remote checkpoints."""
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


def preparing_hooks(runner: Runner, split: str) -> Iterator[tuple[Hook, str]]:
    for stage in (split, f'{split}_epoch'):
        for hook in runner.hooks:
            is_exempt = type(hook).__module__.startswith('mmavg.') or isinstance(hook, _BOOKKEEPERS)
            if _overrides(hook, f'before_{stage}') and not is_exempt:
                yield hook, stage


def _overrides(hook: Hook, stage: str) -> bool:
    return getattr(type(hook), stage) is not getattr(Hook, stage)
