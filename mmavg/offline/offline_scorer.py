"""A config's model and data, built once, on which saved weights are refreshed and scored."""

from __future__ import annotations

import copy
import io
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any, Iterator, Mapping

from mmengine.config import Config

from mmavg.building import build_runner, without_strategy
from mmavg.checkpoint.config_text import hook_configs, is_ours
from mmavg.compat.modules import without_wrappers
from mmavg.compat.runners import set_epoch, train_loader_setting
from mmavg.errors import InputError
from mmavg.offline.average import Average, Source
from mmavg.ranks import on_rank_zero
from mmavg.record.metrics import Metrics, scalars
from mmavg.scoring.passes import metrics_of
from mmavg.scoring.refresh import check_refreshable
from mmavg.scoring.scorer import Scorer, preparing_hooks
from mmavg.scoring.weights import Weights

# They end the strong augmentation late in a run, and the statistics should see the same images.
_PIPELINE_SWITCHES = ('PipelineSwitchHook', 'YOLOXModeSwitchHook')
# Two datasets that differ only in these hold the same images.
_PRESENTATION = ('pipeline', 'test_mode', 'backend_args')
_STOCK_HOOKS = ('runtime_info', 'timer', 'sampler_seed', 'logger', 'param_scheduler', 'checkpoint')


@contextmanager
def open_scorer(cfg: Config) -> Iterator[Scorer]:
    """The runner gets a throwaway work dir, so that it adds nothing to the run's logs."""
    cfg = without_strategy(cfg)
    for name in (*_STOCK_HOOKS, 'visualization'):
        (cfg.get('default_hooks') or {}).pop(name, None)
    cfg.custom_hooks = [hook for hook in hook_configs(cfg) if not is_ours(hook) and 'type' in hook]
    cfg.update(default_hooks=None, visualizer=None, load_from=None, resume=False, log_level='ERROR')
    if (cfg.get('randomness') or {}).get('seed') is None:
        cfg.randomness = {**(cfg.get('randomness') or {}), 'seed': 0}  # A repeatable refresh.
    with TemporaryDirectory() as cfg.work_dir:
        runner = build_runner(cfg)
        for hook in {
            h: None for split in ('val', 'test') for h, _ in preparing_hooks(runner, split)
        }:
            hook.before_run(runner)
        yield Scorer(runner)


def require_split(cfg: Config, split: str) -> None:
    if not cfg.get(f'{split}_dataloader'):
        raise InputError(f'The config has no {split}_dataloader. Add one, with {split}_evaluator.')


def score_quietly(scorer: Scorer, weights: Weights, split: str = 'val') -> Metrics:
    with redirect_stdout(io.StringIO()):  # pycocotools prints a page for each evaluation.
        metrics = scorer.score(weights, 'swa_search_', split)
    return on_rank_zero(lambda: scalars(metrics))


def refreshed(scorer: Scorer, average: Average, batches: int) -> Average:
    """`average` with BatchNorm statistics from the training data."""
    runner, meta = scorer.runner, average.source.meta
    if train_loader_setting(runner) is None:
        raise InputError('--update-bn needs a config with a train_dataloader.')
    check_refreshable(runner)
    with redirect_stdout(io.StringIO()):
        set_epoch(runner, max(0, meta.get('epoch', runner.max_epochs) - 1))
    # Some models read these while they train, as YOLOX's preprocessor does.
    runner.message_hub.update_info_dict({'iter': 0, 'epoch': runner.epoch})
    for hook in runner.hooks:
        if type(hook).__name__ in _PIPELINE_SWITCHES:
            hook.before_train_epoch(runner)
    statistics = scorer.refreshed(average.weights, batches, average.info.step or 0).tensors
    weights = copy.copy(average.source.weights)
    for name, value in weights.items():
        if without_wrappers(name) in statistics:
            weights[name] = statistics[without_wrappers(name)].to(value)
    return Average(Source(weights, meta), replace(average.info, update_bn=batches))


def why_not_test(scorer: Scorer) -> str | None:
    """Why the test split gives no independent score, if so."""
    cfg = scorer.runner.cfg
    if not cfg.get('test_dataloader'):
        return 'the config has no test split'
    if _content(_datasets(cfg.test_dataloader)) == _content(_datasets(cfg.val_dataloader)):
        return 'the test split is the validation split'
    with redirect_stdout(io.StringIO()):
        loop = scorer.runner.test_loop
    loaders = getattr(loop, 'dataloaders', None) or [loop.dataloader]
    only_formats = any(getattr(each, 'format_only', False) for each in metrics_of(loop))
    if only_formats or not all(_has_labels(each.dataset) for each in loaders):
        return 'the test split has no labels'
    return None


def _datasets(loaders: Any) -> list[object]:
    return [each['dataset'] for each in (loaders if isinstance(loaders, list) else [loaders])]


def _content(dataset: object) -> object:
    if isinstance(dataset, Mapping):
        return {key: _content(value) for key, value in dataset.items() if key not in _PRESENTATION}
    return list(map(_content, dataset)) if isinstance(dataset, (list, tuple)) else dataset


def _has_labels(dataset: Any) -> bool:
    if not hasattr(dataset, 'get_data_info'):
        return True
    # Only a detection data set can show that it has none.
    return any(dataset.get_data_info(i).get('instances', True) for i in range(len(dataset)))
