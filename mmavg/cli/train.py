from __future__ import annotations

import argparse
from pathlib import Path

from mmengine.config import Config

from mmavg.cli import options
from mmavg.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('config', help=options.CONFIG_HELP)
    parser.add_argument('--work-dir', help='folder for logs and checkpoints')
    parser.add_argument(
        '--average',
        action='store_true',
        help='track several weight averages, and keep the one that validates best',
    )
    parser.add_argument(
        '--hold-lr',
        action='store_true',
        help='--average, with the learning rate held after its warm-up instead of decayed',
    )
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
    from mmengine.device import get_device

    from mmavg.building import build_runner
    from mmavg.checkpoint.reading import reading_safely
    from mmavg.hooks.auto import add_auto_average
    from mmavg.hooks.relay import keep_record
    from mmavg.hooks.resuming import resume_newest
    from mmavg.schedules.holding import SameScheduleHook, hold_learning_rate

    cfg = options.run_config_of(args, work_dir_suffix='_swa_from' if args.swa_from else '')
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
    if args.hold_lr:
        hold_learning_rate(cfg)
    if args.average or args.hold_lr:
        add_auto_average(cfg)
    cfg = _apply_phase(cfg, args)
    source = args.resume or (cfg.get('resume') and _configured_source(cfg))
    if source and source != 'auto':
        _check_resumable(source, args.trust_checkpoints)
        cfg.load_from = source
    cfg.resume = bool(source) and (source != 'auto' or not cfg.get('load_from'))
    if source != 'auto':
        options.check_exists(cfg.get('load_from'))
    with reading_safely(args.trust_checkpoints):
        runner = build_runner(cfg)
        keep_record(runner)
        runner.register_hook(SameScheduleHook())
        if source == 'auto':
            resume_newest(runner)
        runner.train()


def _configured_source(cfg: Config) -> str:
    return cfg.resume if isinstance(cfg.resume, str) else cfg.get('load_from') or 'auto'


def _apply_phase(cfg: Config, args: argparse.Namespace) -> Config:
    from mmavg.schedules.phase import add_swa_phase, phase_settings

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


def _check_resumable(source: str, trust: bool) -> None:
    from mmavg.checkpoint.format import averaged_info
    from mmavg.checkpoint.reading import read_checkpoint
    from mmavg.checkpoint.resuming import NOT_RESUMABLE

    path = Path(source).expanduser()
    if path.is_file() and averaged_info(read_checkpoint(path, trust=trust, lazy=True)):
        raise InputError(f'{source} {NOT_RESUMABLE}')
