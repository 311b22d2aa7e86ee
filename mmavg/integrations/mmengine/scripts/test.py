"""`mmavg test`, with the arguments of MMDetection's tools/test.py."""

from __future__ import annotations

import argparse
import copy
import os
from contextlib import nullcontext

from mmengine.config import Config
from mmengine.logging import print_log
from mmengine.runner import Runner

from mmavg.integrations.mmengine.annotations import Annotations
from mmavg.integrations.mmengine.config import (
    build_runner,
    check_safe_loading,
    require_settings,
    without_strategy,
)
from mmavg.integrations.mmengine.driver import keep_record
from mmavg.utils.errors import InputError, require
from mmavg.utils.patching import replaced
from mmavg.workdir.checkpoints import RECORD_NAME
from mmavg.workdir.metrics import Metrics, scalars


def test(cfg: Config, checkpoint: str, args: argparse.Namespace) -> Metrics:
    """Score a checkpoint on the config's test split, and return the numbers."""
    if args.out and not args.out.endswith(('.pkl', '.pickle')):
        raise InputError(f'--out must end in .pkl or .pickle, not {args.out}.')
    require_settings(cfg, args.config, 'model')
    if not cfg.get('test_dataloader'):
        raise InputError(f'{args.config} has no test_dataloader. Add one, with test_evaluator.')
    cfg.load_from, cfg.resume = checkpoint, False
    if not os.path.isdir(cfg.load_from):  # Only a folder of shards needs its strategy.
        cfg = without_strategy(cfg)
    check_safe_loading(cfg, args.trust_checkpoints)
    if args.out or args.show or args.show_dir or args.tta:
        require('mmdet', 'Each of --out, --show, --show-dir and --tta')
    if args.show or args.show_dir:
        from mmdet.engine.hooks.utils import trigger_visualization_hook

        cfg = trigger_visualization_hook(cfg, args)
    if args.tta:
        _enable_tta(cfg)
    annotations = Annotations(cfg, 'test')
    # The config that a training has dumped is the one to resume it from.
    is_a_run = os.path.isfile(os.path.join(cfg.work_dir, RECORD_NAME))
    with replaced(Runner, 'dump_config', lambda _: None) if is_a_run else nullcontext():
        runner = build_runner(cfg)
    keep_record(runner)  # In a test it only logs which weights are scored.
    if args.out:
        from mmdet.evaluation import DumpDetResults

        runner.test_evaluator.metrics.append(DumpDetResults(out_file_path=args.out))
    with annotations.checked_against(runner):
        return scalars(runner.test() or {})


def _enable_tta(cfg: Config) -> None:
    """Wrap the config's model and test pipeline for test-time augmentation."""
    dataset = cfg.test_dataloader.dataset
    while 'dataset' in dataset:
        dataset = dataset.dataset
    if 'tta_pipeline' in cfg:
        dataset.pipeline = cfg.tta_pipeline
    else:
        print_log('The config has no tta_pipeline, so --tta uses a horizontal flip.', 'current')
        flips = [dict(type='RandomFlip', prob=prob) for prob in (1.0, 0.0)]
        keys = ('img_id', 'img_path', 'ori_shape', 'img_shape', 'scale_factor', 'flip')
        pack = dict(type='PackDetInputs', meta_keys=(*keys, 'flip_direction'))
        augment = dict(type='TestTimeAug', transforms=[flips, [pack]])
        dataset.pipeline = [*copy.deepcopy(dataset.pipeline[:-1]), augment]
    merging = dict(nms=dict(type='nms', iou_threshold=0.5), max_per_img=100)
    cfg.model = {
        **cfg.get('tta_model', dict(type='DetTTAModel', tta_cfg=merging)),
        'module': cfg.model,
    }
