"""A config's model and data, built once, on which saved weights are refreshed and scored."""

from __future__ import annotations

import io
import uuid
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ContextManager, Iterator, Mapping, Sequence

from mmengine.config import Config
from mmengine.runner import Runner
from torch import Tensor

from mmavg.averaging.weights import Weights
from mmavg.checkpoint.config_text import hook_configs, is_ours
from mmavg.integrations.mmengine.annotations import Annotations, naming_unreadable_files
from mmavg.integrations.mmengine.config import (
    as_config,
    build_runner,
    join_ranks,
    require_settings,
    without_strategy,
)
from mmavg.integrations.mmengine.host import RunnerHost, preparing_hooks
from mmavg.integrations.mmengine.internals import (
    forgetting_instances,
    set_epoch,
    train_loader_setting,
)
from mmavg.integrations.mmengine.loading import reading_safely
from mmavg.integrations.mmengine.passes import metrics_of
from mmavg.integrations.mmengine.refresh import check_refreshable
from mmavg.training.scoring import Scoring
from mmavg.utils.errors import InputError
from mmavg.utils.files import PathLike
from mmavg.utils.text import notices
from mmavg.workdir.importer.logs import preference_of
from mmavg.workdir.metrics import Metrics, Preference
from mmavg.workdir.record import RunRecord
from mmavg.workdir.validation_id import ValidationSetup, digest, setup_of

# They end the strong augmentation late in a run, and the statistics should see the same images.
_PIPELINE_SWITCHES = ('PipelineSwitchHook', 'YOLOXModeSwitchHook')
# Two datasets that differ only in these hold the same images.
_PRESENTATION = ('pipeline', 'test_mode', 'backend_args')
_DEFAULT_HOOKS = (
    'runtime_info',
    'timer',
    'sampler_seed',
    'logger',
    'param_scheduler',
    'checkpoint',
)


def config_for(config: Config | PathLike, options: Mapping[str, object] | None) -> Config:
    """Load a config for scoring, and join the other ranks if it has a launcher."""
    with _silent():
        cfg = as_config(config, options)
    require_settings(cfg, cfg.filename or 'The config', 'model')
    if not isinstance(config, Config):  # A dumped config names the launcher of its training.
        cfg.launcher = 'none'
    join_ranks(cfg)
    return cfg


@contextmanager
def open_scoring(
    cfg: Config, trust: bool = False, splits: Sequence[str] = ()
) -> Iterator[ConfigScoring]:
    """Build a config's runner for scoring, in a work dir that is deleted afterwards."""
    preference, cfg = preference_of(cfg), without_strategy(cfg)
    for name in (*_DEFAULT_HOOKS, 'visualization'):
        (cfg.get('default_hooks') or {}).pop(name, None)
    cfg.custom_hooks = [hook for hook in hook_configs(cfg) if not is_ours(hook) and 'type' in hook]
    cfg.update(default_hooks=None, visualizer=None, load_from=None, resume=False, log_level='ERROR')
    if (cfg.get('randomness') or {}).get('seed') is None:
        cfg.randomness = {**(cfg.get('randomness') or {}), 'seed': 0}  # A repeatable refresh.
    with ExitStack() as stack:
        # MMEngine hands out a runner's logger and visualizer by its name, which is the second's.
        cfg.experiment_name = f'mmavg_{uuid.uuid4().hex}'
        stack.enter_context(forgetting_instances())
        cfg.work_dir = stack.enter_context(TemporaryDirectory())
        stack.enter_context(naming_unreadable_files(cfg))
        annotations = [Annotations(cfg, split) for split in splits]
        stack.enter_context(reading_safely(trust))  # A model or a hook may load a teacher.
        with _silent():
            runner = build_runner(cfg)
        for handler in runner.logger.handlers:  # Windows and NFS cannot delete an open file.
            stack.callback(runner.logger.removeHandler, handler)
            stack.callback(handler.close)
        hooks = (hook for split in ('val', 'test') for hook, _ in preparing_hooks(runner, split))
        for hook in dict.fromkeys(hooks):
            hook.before_run(runner)
        with _silent():
            for each in annotations:  # This builds their loops, on all ranks together.
                stack.enter_context(each.checked_against(runner))
        yield ConfigScoring(runner, preference)


def _silent() -> ContextManager[object]:
    return redirect_stdout(io.StringIO())  # pycocotools prints a page for each evaluation.


def require_split(cfg: Config, split: str) -> None:
    """Refuse a config that lacks that split."""
    if not cfg.get(f'{split}_dataloader'):
        raise InputError(f'The config has no {split}_dataloader. Add one, with {split}_evaluator.')


class ConfigScoring(Scoring):
    """Scores saved weights with a config's model and data, as a training would."""

    def __init__(self, runner: Runner, preference: Preference) -> None:
        self.runner = runner
        self._host = RunnerHost(runner)
        self._host.logger = notices
        super().__init__(self._host)
        self.preference = preference

    def select(self, split: str) -> None:
        """Have the next passes run the runner's loop for that split."""
        self._host.split = split

    def read_record(self, work_dir: Path) -> RunRecord:
        """Read the record as a training in that work dir would."""
        return self._host.read_record(work_dir)

    def _loop(self, split: str) -> Any:
        with _silent():
            return getattr(self.runner, f'{split}_loop')

    def batches_to_refresh(self) -> int:
        """Count the batches for a BatchNorm refresh, which builds the training data set."""
        with _silent():
            return super().batches_to_refresh()

    def conditions(self, is_refreshed: bool) -> str:
        """Hash the parts of the config that a score depends on."""
        parts = ['model', 'val_dataloader', 'val_evaluator', 'val_cfg']
        parts += ['train_dataloader', 'randomness'] if is_refreshed else []
        return digest(repr([self.runner.cfg.get(part) for part in parts]))

    def score(self, weights: Weights, split: str = 'val') -> Metrics:
        """Score the weights, without the evaluator's print-outs."""
        with _silent():
            return super().score(weights, split)

    def statistics(
        self, weights: Weights, batches: int, step: int, epoch: int | None
    ) -> Mapping[str, Tensor]:
        """Estimate BatchNorm's statistics, with the pipeline that the run had in that epoch."""
        runner = self.runner
        if train_loader_setting(runner) is None:
            raise InputError('--update-bn needs a config with a train_dataloader.')
        check_refreshable(runner)
        with _silent():
            set_epoch(runner, max(0, (runner.max_epochs if epoch is None else epoch) - 1))
        # Some models read these while they train, as YOLOX's preprocessor does.
        runner.message_hub.update_info_dict({'iter': 0, 'epoch': runner.epoch})
        for hook in runner.hooks:
            if type(hook).__name__ in _PIPELINE_SWITCHES:
                hook.before_train_epoch(runner)
        return super().statistics(weights, batches, step, epoch)

    def split_setup(self, split: str) -> ValidationSetup:
        """Hash the config's data and evaluator for that split."""
        cfg = self.runner.cfg
        return setup_of(cfg[f'{split}_dataloader'], cfg[f'{split}_evaluator'], None)

    def only_formats(self, split: str) -> bool:
        """Tell whether a metric of that split has `format_only`."""
        return any(getattr(each, 'format_only', False) for each in metrics_of(self._loop(split)))

    def why_not_test(self) -> str | None:
        """Say why the test split gives no independent score, if it gives none."""
        cfg = self.runner.cfg
        if not cfg.get('test_dataloader'):
            return 'the config has no test split'
        if _content(_datasets(cfg.test_dataloader)) == _content(_datasets(cfg.val_dataloader)):
            return 'the test split is the validation split'
        loop = self._loop('test')
        loaders = getattr(loop, 'dataloaders', None) or [loop.dataloader]
        if self.only_formats('test') or not all(_has_labels(each.dataset) for each in loaders):
            return 'the test split has no labels'
        return None


def _datasets(loaders: Any) -> list[object]:
    if not isinstance(loaders, list):
        loaders = [loaders]
    return [each['dataset'] for each in loaders]


def _content(dataset: object) -> object:
    if isinstance(dataset, Mapping):
        return {key: _content(value) for key, value in dataset.items() if key not in _PRESENTATION}
    return list(map(_content, dataset)) if isinstance(dataset, (list, tuple)) else dataset


def _has_labels(dataset: Any) -> bool:
    if not hasattr(dataset, 'get_data_info'):
        return True
    # Only a detection data set can show that it has none.
    return any(dataset.get_data_info(i).get('instances', True) for i in range(len(dataset)))
