from __future__ import annotations

import argparse
from pathlib import Path

from mmengine.config import Config
from mmengine.device import get_device
from mmengine.logging import print_log

from mmavg.checkpoint.format import averaged_info
from mmavg.checkpoint.reading import read_checkpoint
from mmavg.checkpoint.work_dir import NOT_RESUMABLE, find_resumable
from mmavg.cli import options
from mmavg.compat.checkpoint_loading import guarded_checkpoint_loading
from mmavg.errors import InputError
from mmavg.schedules.phase import add_swa_phase, phase_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('config', help=options.CONFIG_HELP)
    parser.add_argument('--work-dir', help='folder for logs and checkpoints')
    parser.add_argument('--amp', action='store_true', help='train in mixed precision')
    parser.add_argument(
        '--auto-scale-lr', action='store_true', help='scale the learning rate with the batch size'
    )
    parser.add_argument(
        '--resume',
        nargs='?',
        const='auto',
        metavar='CKPT',
        help='resume from CKPT, or from the newest readable checkpoint in the work dir',
    )
    options.add_config_options(parser)
    options.add_launcher_options(parser)
    phase = parser.add_argument_group('SWA phase')
    phase.add_argument('--swa', type=int, metavar='N', help='add N epochs, and average their ends')
    phase.add_argument(
        '--swa-from',
        metavar='CKPT',
        help='run only the added epochs (12 without --swa), from these weights',
    )
    phase.add_argument(
        '--swa-lr', type=float, metavar='LR', help="peak learning rate (default: the optimizer's)"
    )
    phase.add_argument('--swa-policy', choices=['cyclic', 'constant'], help='default: cyclic')


def run(args: argparse.Namespace) -> None:
    cfg = options.load_run_config(args, work_dir_suffix='_swa_from' if args.swa_from else '')
    if args.amp:
        if get_device() == 'cpu':
            raise InputError('--amp needs a GPU, and torch finds none. Leave it out.')
        cfg.optim_wrapper.update(type='AmpOptimWrapper', loss_scale='dynamic')
    if args.auto_scale_lr:
        if 'base_batch_size' not in (cfg.get('auto_scale_lr') or {}):
            raise InputError(
                '--auto-scale-lr needs auto_scale_lr = dict(base_batch_size=...) in the config.'
            )
        cfg.auto_scale_lr.enable = True
    cfg = _apply_phase(cfg, args)
    _apply_resume(cfg, args)
    options.check_exists(cfg.get('load_from'))
    with guarded_checkpoint_loading(args.trust_checkpoints):
        options.build_runner(cfg).train()


def _apply_phase(cfg: Config, args: argparse.Namespace) -> Config:
    settings = phase_settings(cfg)
    flags = {'epochs': args.swa, 'lr': args.swa_lr, 'policy': args.swa_policy}
    flags = {name: value for name, value in flags.items() if value is not None}
    if not flags and not args.swa_from:
        return cfg
    if not settings and args.swa is None and not args.swa_from:
        raise InputError('--swa-lr and --swa-policy need a phase: add --swa N or --swa-from CKPT.')
    if args.swa_from and Path(args.swa_from).resolve().parent == Path(cfg.work_dir).resolve():
        raise InputError(
            f'--swa-from counts epochs from 1, and would overwrite the checkpoints beside '
            f'{args.swa_from}. Choose another --work-dir, or extend that run with --resume --swa N.'
        )
    settings.pop('begin', None)
    return add_swa_phase(cfg, **{**settings, **flags}, load_from=args.swa_from)


def _apply_resume(cfg: Config, args: argparse.Namespace) -> None:
    if args.resume is None and not cfg.get('resume'):
        return
    source = args.resume or cfg.get('load_from') or 'auto'
    if source == 'auto':
        source = find_resumable(cfg.work_dir)
    elif '://' not in source:
        path = Path(source).expanduser()
        if averaged_info(read_checkpoint(path, trust=args.trust_checkpoints, lazy=True)):
            raise InputError(f'{source} {NOT_RESUMABLE}')
    cfg.resume = source is not None
    if source is None:
        print_log(f'{cfg.work_dir} has no checkpoint to resume, so training starts.', 'current')
    else:
        cfg.load_from = str(source)
