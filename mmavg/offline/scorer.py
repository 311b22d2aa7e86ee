"""A config's model and data, built once, on which saved weights are refreshed and scored."""

from __future__ import annotations

import copy
import io
from contextlib import contextmanager, redirect_stdout
from tempfile import TemporaryDirectory
from typing import Any, Iterator, Mapping

from mmengine.config import Config
from mmengine.registry import RUNNERS
from mmengine.runner import Runner

from mmavg.averaging.live import unwrap
from mmavg.averaging.running import STATISTICS
from mmavg.errors import InputError, describe_mismatch
from mmavg.offline.average import Average
from mmavg.schedules.phase import hook_configs, type_name
from mmavg.scoring import validation
from mmavg.scoring.metrics import scalars
from mmavg.scoring.refresh import check_refreshable, refresh_on_training_data

# They end the strong augmentation late in a run, and the statistics should see the same images.
_PIPELINE_SWITCHES = ('PipelineSwitchHook', 'YOLOXModeSwitchHook')
# Two datasets that differ only in these hold the same images.
_PRESENTATION = ('pipeline', 'test_mode', 'backend_args')


class Scorer:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def load(self, average: Average) -> None:
        try:
            unwrap(self._runner.model).load_state_dict(average.state_dict)
        except RuntimeError as error:
            difference = describe_mismatch(error)
            raise InputError(
                f"{average.info['sources'][-1]} does not fit the config's model: {difference} "
                'Give the config that it was trained with.'
            ) from None

    def refresh(self, average: Average, batches: int) -> None:
        """Give `average` BatchNorm statistics from the training data."""
        runner = self._runner
        if runner._train_dataloader is None:
            raise InputError('--update-bn needs a config with a train_dataloader.')
        check_refreshable(runner)
        self.load(average)
        with redirect_stdout(io.StringIO()):
            loop = runner.train_loop
        loop._epoch = max(0, average.source_meta.get('epoch', runner.max_epochs) - 1)
        # Some models read these while they train, as YOLOX's preprocessor does.
        runner.message_hub.update_info_dict({'iter': 0, 'epoch': runner.epoch})
        for hook in runner.hooks:
            if type(hook).__name__ in _PIPELINE_SWITCHES:
                hook.before_train_epoch(runner)
        refresh_on_training_data(runner, batches, average.info['step'] or 0)
        for name, value in unwrap(runner.model).state_dict().items():
            if name.endswith(STATISTICS):
                average.state_dict[name] = value.to(average.state_dict[name], copy=True)
        average.info['update_bn'] = batches

    def score(self, average: Average, split: str = 'val') -> dict[str, float]:
        self.load(average)
        with redirect_stdout(io.StringIO()):  # pycocotools prints a page for each evaluation.
            loop = getattr(self._runner, f'{split}_loop')
            return scalars(validation.score(self._runner, loop, 'swa_search_'))

    def why_not_test(self) -> str | None:
        """Why the test split gives no independent score, if so."""
        cfg = self._runner.cfg
        if not cfg.get('test_dataloader'):
            return 'the config has no test split'
        if _content(cfg.test_dataloader.dataset) == _content(cfg.val_dataloader.dataset):
            return 'the test split is the validation split'
        with redirect_stdout(io.StringIO()):
            loop = self._runner.test_loop
        only_formats = any(getattr(each, 'format_only', False) for each in loop.evaluator.metrics)
        if only_formats or not _has_labels(loop.dataloader.dataset):
            return 'the test split has no labels'
        return None


@contextmanager
def open_scorer(cfg: Config) -> Iterator[Scorer]:
    """The runner gets a throwaway work dir, so that it adds nothing to the run's logs."""
    cfg = copy.deepcopy(cfg)
    cfg.custom_hooks = [h for h in hook_configs(cfg) if type_name(h) in _PIPELINE_SWITCHES]
    cfg.update(default_hooks=None, visualizer=None, load_from=None, resume=False, log_level='ERROR')
    if (cfg.get('randomness') or {}).get('seed') is None:
        cfg.randomness = {**(cfg.get('randomness') or {}), 'seed': 0}  # A repeatable refresh.
    with TemporaryDirectory() as cfg.work_dir:
        yield Scorer(RUNNERS.build(cfg) if 'runner_type' in cfg else Runner.from_cfg(cfg))


def _content(dataset: Any) -> Any:
    if isinstance(dataset, Mapping):
        return {key: _content(value) for key, value in dataset.items() if key not in _PRESENTATION}
    return list(map(_content, dataset)) if isinstance(dataset, (list, tuple)) else dataset


def _has_labels(dataset: Any) -> bool:
    if not hasattr(dataset, 'get_data_info'):
        return True
    # Only a detection data set can show that it has none.
    return any(dataset.get_data_info(i).get('instances', True) for i in range(len(dataset)))
