"""Options that several commands share, and the config that they describe."""

from __future__ import annotations

import argparse
import json
import os
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterator

from mmavg.errors import InputError, require

if TYPE_CHECKING:
    from mmengine.config import Config

    from mmavg.offline.result import Result

OUT_HELP = 'a .pth, .ckpt or .safetensors file, or a folder for from_pretrained'
CONFIG_HELP = 'config file, or an installed one: mmdet::FOLDER/NAME.py or mmavg::FOLDER/NAME.py'


class _ConfigOptions(argparse.Action):
    """MMEngine's `DictAction`, which is imported only if the option is given."""

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        require('mmengine', '--cfg-options')
        from mmengine.config import DictAction

        DictAction(self.option_strings, self.dest)(*arguments, **keywords)


def add_config_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--cfg-options',
        nargs='+',
        action=_ConfigOptions,
        metavar='KEY=VALUE',
        help='override config settings; write lists as key="[a,b]" or key=a,b',
    )
    add_trust_option(parser)


def add_trust_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--trust-checkpoints',
        action='store_true',
        help='load checkpoints with weights_only off, which runs any code that they hold',
    )


def add_mismatch_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--allow-mismatch',
        action='store_true',
        help='go on although the files differ in their classes or settings, or look unrelated',
    )


def add_launcher_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--launcher',
        choices=['none', 'pytorch', 'slurm', 'mpi'],
        default='pytorch' if 'TORCHELASTIC_RUN_ID' in os.environ else 'none',
        help='job launcher (default: pytorch under torchrun, else none)',
    )
    parser.add_argument('--local_rank', '--local-rank', type=int, default=0, help='set by torch')


def add_metric_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--metric',
        default='auto',
        help="unprefixed key (default: the config's save_best, else the headline key, as mAP)",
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


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--json', action='store_true', help='print one JSON object and nothing else'
    )


def add_verbose_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--verbose',
        action='store_true',
        help="also print the environment, the config and the hooks' order, as in the log file",
    )


def show(result: Result, args: argparse.Namespace) -> None:
    from mmavg.ranks import is_rank_zero

    if is_rank_zero():
        print(json.dumps(asdict(result)) if args.json else result)


def keywords(args: argparse.Namespace, *left_out: str) -> dict[str, Any]:
    """The flags, which the commands' functions take under the same names."""
    return {name: value for name, value in vars(args).items() if name not in ('json', *left_out)}


@contextmanager
def running(args: argparse.Namespace) -> Iterator[None]:
    """Around all that `train` and `test` do."""
    from mmavg.checkpoint.reading import reading_safely
    from mmavg.compat.annotations import naming_annotation_files
    from mmavg.compat.quiet import quiet_terminal

    terminal = nullcontext() if args.verbose else quiet_terminal()
    with terminal, reading_safely(args.trust_checkpoints), naming_annotation_files():
        yield


def config_of(args: argparse.Namespace) -> Config:
    from mmavg.building import load_config

    cfg = load_config(args.config, args.cfg_options)
    cfg.launcher = getattr(args, 'launcher', 'none')
    os.environ.setdefault('LOCAL_RANK', str(getattr(args, 'local_rank', 0)))
    return cfg


def run_config_of(args: argparse.Namespace, work_dir_suffix: str = '') -> Config:
    cfg = config_of(args)
    default = os.path.join('work_dirs', Path(cfg.filename).stem + work_dir_suffix)
    cfg.work_dir = args.work_dir or cfg.get('work_dir') or default
    return cfg


def check_exists(checkpoint: str | None) -> None:
    if checkpoint and '://' not in checkpoint and not Path(checkpoint).expanduser().exists():
        raise InputError(f'The checkpoint {checkpoint} does not exist. Check the path.')
