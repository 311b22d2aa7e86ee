"""`mmavg train`, with the arguments of MMDetection's tools/train.py."""

from __future__ import annotations

import argparse
import os
from contextlib import nullcontext
from pathlib import Path

from mmengine.config import Config
from mmengine.device import get_device

from mmavg.checkpoint.config_text import hook_configs, is_averaging_hook
from mmavg.checkpoint.headers import header_of
from mmavg.checkpoint.reading import read_checkpoint
from mmavg.integrations.mmengine.annotations import Annotations
from mmavg.integrations.mmengine.assignments import refuse_dropped_hooks
from mmavg.integrations.mmengine.config import (
    add_auto_average,
    build_runner,
    check_hooks,
    check_safe_loading,
    require_settings,
)
from mmavg.integrations.mmengine.driver import keep_record
from mmavg.integrations.mmengine.resumable import NOT_RESUMABLE
from mmavg.integrations.mmengine.resuming import resume_newest
from mmavg.integrations.mmengine.schedules.constant_lr import hold_lr
from mmavg.integrations.mmengine.schedules.phase import add_swa_phase, phase_settings
from mmavg.integrations.mmengine.schedules.phase_hook import SamePhaseHook
from mmavg.integrations.mmengine.scripts.setup import check_exists, running
from mmavg.utils.errors import InputError, check_int
from mmavg.utils.locks import locked


def train(args: argparse.Namespace) -> None:
    """Train as the command line says."""
    with running(args, '_swa_from' if args.swa_from else '') as cfg:
        require_settings(cfg, args.config, 'model', 'train_dataloader', 'train_cfg')
        refuse_dropped_hooks(cfg)
        cfg = _with_flags(cfg, args)
        source = _source(cfg, args)
        if source and source != 'auto':
            _check_resumable(source, args.trust_checkpoints)
            cfg.load_from = source
        cfg.resume = bool(source) and (source != 'auto' or not cfg.get('load_from'))
        if source != 'auto':
            check_exists(cfg.get('load_from'))
        check_hooks(cfg)
        if source or cfg.get('load_from'):
            check_safe_loading(cfg, args.trust_checkpoints)
        # Before the runner is built, since that writes into the folder.
        lock = locked(Path(cfg.work_dir)) if _is_first_rank(args) else nullcontext()
        annotations = Annotations(cfg, 'val')
        with lock:
            runner = build_runner(cfg)
            keep_record(runner)
            runner.register_hook(SamePhaseHook())
            if source == 'auto':
                resume_newest(runner)
            runner.train_loop  # noqa: B018 - MMEngine builds it before the validation's data set.
            with annotations.checked_against(runner):
                runner.train()


def _is_first_rank(args: argparse.Namespace) -> bool:
    variable = {'pytorch': 'RANK', 'slurm': 'SLURM_PROCID', 'mpi': 'OMPI_COMM_WORLD_RANK'}
    return args.launcher == 'none' or os.environ.get(variable[args.launcher]) == '0'


def _with_flags(cfg: Config, args: argparse.Namespace) -> Config:
    """Apply the command line's flags to the config."""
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
    if args.hold_lr or args.hold_fraction is not None:
        cfg = hold_lr(cfg, args.hold_fraction)
    if args.average:
        add_auto_average(cfg)
    cfg = _apply_phase(cfg, args)
    if args.eval_interval is not None:
        _score_less_often(cfg, check_int('--eval-interval', args.eval_interval, 1))
    return cfg


def _score_less_often(cfg: Config, interval: int) -> None:
    """Have every averaging hook score only at each such validation."""
    hooks = [hook for hook in hook_configs(cfg) if is_averaging_hook(hook)]
    if not hooks:
        raise InputError('--eval-interval needs an average to score. Add --average.')
    for hook in hooks:
        if hook.get('eval_hook', {}) is not None and hook.pop('swa_eval', True) is not False:
            hook['eval_hook'] = {**hook.get('eval_hook', {}), 'interval': interval}
        else:
            hook['eval_hook'] = None


def _source(cfg: Config, args: argparse.Namespace) -> str | None:
    """Find what to resume: a checkpoint, 'auto' for the newest one, or None."""
    if args.resume or not cfg.get('resume'):
        return args.resume
    return cfg.resume if isinstance(cfg.resume, str) else cfg.get('load_from') or 'auto'


def _apply_phase(cfg: Config, args: argparse.Namespace) -> Config:
    """Add or change the SWA phase as the `--swa` flags say."""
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
    path = Path(source).expanduser()
    if path.is_file() and header_of(read_checkpoint(path, trust=trust, lazy=True)).is_result:
        raise InputError(f'{source} {NOT_RESUMABLE}')
