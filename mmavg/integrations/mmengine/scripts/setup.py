"""What `mmavg train` and `mmavg test` share."""

from __future__ import annotations

import argparse
import os
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Iterator

from mmengine.config import Config

from mmavg.integrations.mmengine.annotations import naming_unreadable_files
from mmavg.integrations.mmengine.config import load_config
from mmavg.integrations.mmengine.loading import reading_safely
from mmavg.integrations.mmengine.scripts.quiet import quiet_terminal
from mmavg.utils.errors import InputError


@contextmanager
def running(args: argparse.Namespace, work_dir_suffix: str = '') -> Iterator[Config]:
    """Yield the command's config, with a quiet terminal and safe loading within the block."""
    terminal = nullcontext() if args.verbose else quiet_terminal(args.command == 'test')
    with terminal, reading_safely(args.trust_checkpoints):
        cfg = config_of(args)
        default = os.path.join('work_dirs', Path(cfg.filename).stem + work_dir_suffix)
        cfg.work_dir = args.work_dir or cfg.get('work_dir') or default
        with naming_unreadable_files(cfg):
            yield cfg


def config_of(args: argparse.Namespace) -> Config:
    """Load the config that the command line names, with its overrides and its launcher."""
    cfg = load_config(args.config, args.cfg_options)
    cfg.launcher = args.launcher
    os.environ.setdefault('LOCAL_RANK', str(args.local_rank))
    return cfg


def check_exists(checkpoint: str | None) -> None:
    """Refuse a local checkpoint that does not exist."""
    if checkpoint and '://' not in checkpoint and not Path(checkpoint).expanduser().exists():
        raise InputError(f'The checkpoint {checkpoint} does not exist. Check the path.')
