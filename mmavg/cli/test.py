from __future__ import annotations

import argparse
import copy
import os
from contextlib import nullcontext

from mmengine.config import Config
from mmengine.logging import print_log

from mmavg.cli import options
from mmavg.errors import InputError, require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('config', help=options.CONFIG_HELP)
    parser.add_argument('checkpoint', help='a checkpoint, or a work dir for its best file')
    parser.add_argument('--work-dir', help='folder for the log and the metrics')
    parser.add_argument('--out', metavar='FILE.pkl', help='dump the predictions')
    parser.add_argument('--show', action='store_true', help='show the predictions')
    parser.add_argument('--show-dir', help='save painted images here, under the log folder')
    parser.add_argument('--wait-time', type=float, default=2, help='seconds to show each image')
    parser.add_argument('--tta', action='store_true', help='use test-time augmentation')
    options.add_config_options(parser)
    options.add_launcher_options(parser)
    options.add_verbose_option(parser)


def run(args: argparse.Namespace) -> None:
    with options.running(args):
        _test(args)


def _test(args: argparse.Namespace) -> None:
    from mmengine.runner import Runner

    from mmavg.building import build_runner, check_safe_loading, without_strategy
    from mmavg.checkpoint.work_dir import RECORD_NAME
    from mmavg.coco_checks import Annotations
    from mmavg.compat.patching import replaced
    from mmavg.hooks.driver import keep_record
    from mmavg.offline.targets import resolve
    from mmavg.ranks import is_rank_zero
    from mmavg.record.metrics import scalars

    if args.out and not args.out.endswith(('.pkl', '.pickle')):
        raise InputError(f'--out must end in .pkl or .pickle, not {args.out}.')
    options.check_exists(args.checkpoint)
    cfg = options.run_config_of(args)
    if not cfg.get('test_dataloader'):
        raise InputError(f'{args.config} has no test_dataloader. Add one, with test_evaluator.')
    target = resolve(args.checkpoint)
    cfg.load_from, cfg.resume = target.path, False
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
        metrics = scalars(runner.test() or {})
    if metrics and is_rank_zero():
        target.note_test('test with TTA' if args.tta else 'test', metrics)


def _enable_tta(cfg: Config) -> None:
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
