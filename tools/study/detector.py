"""A detector's run, from the example configs."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Any, Sequence

import faster_coco_eval
import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

import mmavg
from mmavg.integrations.mmengine.torchvision_ops import use_torchvision_ops
from mmavg.utils.files import atomic_write
from study.design import HOOKS, LONGEST_EPOCHS, PHASE_EPOCHS, TASKS, Run
from study.precision import HAS_BFLOAT16
from study.results import AUTOMATIC, Score, recorded_scores

faster_coco_eval.init_as_pycocotools()  # The same figures, in a third of the time.
use_torchvision_ops()

from mmdet.evaluation import CocoMetric  # noqa: E402
from mmdet.registry import METRICS  # noqa: E402

CONFIGS = Path(__file__).resolve().parents[2] / 'configs/bccd'
KEYS = 'coco/bbox_mAP', 'test/bbox_mAP'
CLASSES = {
    'bccd': ('RBC', 'WBC', 'Platelets'),
    'cards': ('nine', 'ten', 'jack', 'queen', 'king', 'ace'),
}
SCALES = {'bccd': (192, 128), 'cards': (128, 160)}
_VALIDATIONS = 5
_VALIDATIONS_OF_A_CURVE = 20
_AT_THE_END = dict(save_best=KEYS[0], interval=1000)


@METRICS.register_module()
class SplitMetric(CocoMetric):
    """Scores the images of its own annotation file, so that one pass serves two splits."""

    def process(self, data_batch: dict[str, Any], data_samples: Sequence[dict[str, Any]]) -> None:
        own = {image['file_name'] for image in self._coco_api.imgs.values()}
        super().process(data_batch, [s for s in data_samples if Path(s['img_path']).name in own])


class QuickOnACpu(Hook):
    """Channels last, and a ResNet's features in bfloat16: together they halve the time."""

    priority = 'HIGHEST'

    def before_run(self, runner: Runner) -> None:
        model, extract = runner.model, runner.model.extract_feat
        model.to(memory_format=torch.channels_last)
        is_mixed = HAS_BFLOAT16 and runner.cfg.model.backbone.type == 'ResNet'

        def extract_feat(inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
            with torch.autocast('cpu', torch.bfloat16, enabled=is_mixed and model.training):
                return tuple(each.float() for each in extract(inputs))

        model.extract_feat = extract_feat


def train(run: Run, data: Path, folder: Path) -> list[Score]:
    _fetch_backbone(Path(os.environ.setdefault('RESNET18', 'data/resnet18.pth')))
    cfg = _decay(run, data)
    if run.schedule == 'phase':
        base = run._replace(schedule='decay', phase_peak=0)
        if not (folder.parent / base.name).is_dir():
            train(base, data, folder.parent / base.name)
        shutil.copytree(folder.parent / base.name, folder)
        cfg = _with_phase(cfg, run)
    elif run.is_averaged:
        cfg = _with_hooks(cfg, run)
    cfg.work_dir = str(folder)
    runner = mmavg.build_runner(cfg)
    runner.register_hook(QuickOnACpu())
    runner.train()
    if run.is_averaged:
        return recorded_scores(folder, KEYS, 100)
    val, test = (100 * runner.message_hub.get_scalar(f'val/{key}').current() for key in KEYS)
    return [Score('raw', runner.epoch, '', round(val, 5), round(test, 5))]


def _fetch_backbone(path: Path) -> None:
    if not path.is_file():
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file

        weights = load_file(hf_hub_download('timm/resnet18.a1_in1k', 'model.safetensors'))
        with atomic_write(path) as stream:
            torch.save(weights, stream)


def _decay(run: Run, data: Path) -> Config:
    """Make the config of a run without averaging, which is scored once, on both splits."""
    task, epochs = TASKS[run.task], run.epochs
    overrides = {
        'train_cfg.max_epochs': epochs,
        'train_cfg.val_interval': epochs,
        'default_hooks.checkpoint.interval': epochs,
        'randomness.seed': run.seed,
        'model.bbox_head.num_classes': len(CLASSES[task.data]),
        'optim_wrapper.optimizer.lr': run.rate,
        'optim_wrapper.optimizer.fused': True,
    }
    cfg = mmavg.load_config(CONFIGS / task.config, overrides)
    if task.uses_sgd:
        # As in MMDetection's FCOS recipe.
        cfg.optim_wrapper.optimizer.update(type='SGD', momentum=0.9, weight_decay=0.0001)
        cfg.optim_wrapper.clip_grad = dict(max_norm=35)
    if run.schedule == 'cosine':
        cfg.param_scheduler = mmavg.load_config(CONFIGS / 'rtmdet_micro.py').param_scheduler
    if 'milestones' in cfg.param_scheduler[1]:
        cfg.param_scheduler[1].milestones = [round(epochs * share) for share in (0.7, 0.9)]
    root = data / task.data
    for split in ('train', 'val', 'test'):
        dataset = cfg[f'{split}_dataloader'].dataset
        dataset.update(data_root=str(root), metainfo=dict(classes=CLASSES[task.data]))
        next(each for each in dataset.pipeline if each.type == 'Resize').scale = SCALES[task.data]
    both = [cfg.val_dataloader.dataset, cfg.test_dataloader.dataset]
    cfg.val_dataloader.dataset = dict(type='ConcatDataset', datasets=both)
    cfg.val_evaluator = [
        dict(type='SplitMetric', ann_file=str(root / f'{split}.json'), prefix=prefix)
        for split, prefix in (('val', 'coco'), ('test', 'test'))
    ]
    return cfg


def _with_hooks(cfg: Config, run: Run) -> Config:
    """Add the averages. They only watch, so one training serves `--average` and all three hooks."""
    is_a_curve = run.epochs == LONGEST_EPOCHS.get(run.task)
    validations = _VALIDATIONS_OF_A_CURVE if is_a_curve else _VALIDATIONS
    cfg.train_cfg.val_interval = run.epochs // validations
    automatic = dict(prefix=AUTOMATIC, eval_hook=dict(save_best=KEYS[0]))
    cfg.default_hooks.swa = dict(type='mmavg.AutoAverageHook', **automatic)
    if run.compares_hooks:
        cfg.custom_hooks = [
            dict(type=f'mmavg.{name}Hook', prefix=f'{name.lower()}_', eval_hook=_AT_THE_END)
            for name in HOOKS
        ]
    return mmavg.hold_lr(cfg) if run.schedule == 'constant' else cfg


def _with_phase(cfg: Config, run: Run) -> Config:
    """What `--swa 12 --resume` trains, and beside its average one with new BatchNorm statistics."""
    cfg = mmavg.add_swa_phase(cfg, PHASE_EPOCHS, lr=run.rate * run.phase_peak)
    cfg.resume, cfg.train_cfg.dynamic_intervals, cfg.train_cfg.val_interval = True, None, 6
    cfg.default_hooks.swa.eval_hook = dict(save_best=KEYS[0])
    if not cfg.model.backbone.get('norm_eval'):
        refreshed = dict(prefix='refreshed_', update_bn=100, eval_hook=_AT_THE_END)
        cfg.custom_hooks = [dict(type='mmavg.SWAHook', **refreshed)]
    return cfg
