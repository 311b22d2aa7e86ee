"""Options that several commands share, and the config that they describe."""

from __future__ import annotations

import argparse
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Mapping

import torch
from mmengine.config import Config, DictAction
from mmengine.registry import HOOKS, RUNNERS
from mmengine.runner import Runner

from mmavg.compat import use_torchvision_ops
from mmavg.compat.config_encoding import config_from_file
from mmavg.compat.cpu_distributed import prepare_cpu_ranks
from mmavg.errors import InputError
from mmavg.requirements import require
from mmavg.schedules.phase import hook_configs, is_averaging_hook

CONFIG_HELP = 'config file, or an installed one such as mmdet::rtmdet/rtmdet_s_8xb32-300e_coco.py'


def add_config_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--cfg-options',
        nargs='+',
        action=DictAction,
        metavar='KEY=VALUE',
        help='override config settings; write lists as key="[a,b]" or key=a,b',
    )
    parser.add_argument(
        '--trust-checkpoints',
        action='store_true',
        help='load checkpoints with weights_only off, which runs any code that they hold',
    )


def add_launcher_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--launcher',
        choices=['none', 'pytorch', 'slurm', 'mpi'],
        default='pytorch' if torch.distributed.is_torchelastic_launched() else 'none',
        help='job launcher (default: pytorch under torchrun, else none)',
    )
    parser.add_argument('--local_rank', '--local-rank', type=int, default=0, help='set by torch')


def add_metric_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--metric', default='auto', help='unprefixed key (default: the first that ends in mAP)'
    )
    parser.add_argument(
        '--rule', choices=['greater', 'less'], help='which is better (default: from the name)'
    )


def add_refresh_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--update-bn',
        type=int,
        default=0,
        metavar='N',
        help='estimate BatchNorm statistics anew on N training batches',
    )


def load_config(name: str, overrides: Mapping[str, Any] | None = None) -> Config:
    use_torchvision_ops()  # Before a config's custom_imports can import mmdet.models.
    path = _config_path(name)
    try:
        cfg = config_from_file(str(path))
        cfg.merge_from_dict(overrides or {})
    except Exception as error:  # A config is a program, so it can raise anything.
        if isinstance(error, ModuleNotFoundError) and 'mmdet' in str(error):
            require('mmdet', name)
        raise InputError(f'Cannot load the config {name}: {error!r}') from error
    if cfg.get('default_scope') == 'mmdet':
        require('mmdet', name)
    return cfg


def _config_path(name: str) -> Path:
    package, separator, inner = name.partition('::')
    path = Path(name).expanduser()
    if separator:
        require(package, name)
        spec = find_spec(package)
        assert spec is not None
        path = Path(str(spec.origin)).parent / '.mim' / 'configs' / inner
    if not path.is_file():
        raise InputError(f'The config {name} does not exist. Check the path.')
    return path


def load_run_config(args: argparse.Namespace, work_dir_suffix: str = '') -> Config:
    cfg = load_config(args.config, args.cfg_options)
    apply_launcher(cfg, args)
    default = os.path.join('work_dirs', Path(cfg.filename).stem + work_dir_suffix)
    cfg.work_dir = args.work_dir or cfg.get('work_dir') or default
    return cfg


def apply_launcher(cfg: Config, args: argparse.Namespace) -> None:
    os.environ.setdefault('LOCAL_RANK', str(args.local_rank))
    cfg.launcher = args.launcher
    prepare_cpu_ranks(cfg)


def check_exists(checkpoint: str | None) -> None:
    if checkpoint and '://' not in checkpoint and not Path(checkpoint).expanduser().is_file():
        raise InputError(f'The checkpoint {checkpoint} does not exist. Check the path.')


def build_runner(cfg: Config) -> Runner:
    _check_hooks(cfg)
    if cfg.get('default_scope') == 'mmdet':
        from mmdet.utils import setup_cache_size_limit_of_dynamo

        setup_cache_size_limit_of_dynamo()
    return RUNNERS.build(cfg) if 'runner_type' in cfg else Runner.from_cfg(cfg)


def _check_hooks(cfg: Config) -> None:
    """Fail here, before the runner prints pages of config and builds the model."""
    for hook in hook_configs(cfg):
        kind = hook.get('type')
        if isinstance(kind, str) and kind.startswith('mmavg.') and HOOKS.get(kind) is None:
            raise InputError(f'There is no {kind}. Use mmavg.SWAHook, LAWAHook or EMAHook.')
        if is_averaging_hook(hook):
            HOOKS.build({k: v for k, v in hook.items() if k not in ('priority', '_scope_')})
