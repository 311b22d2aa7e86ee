from __future__ import annotations

import argparse
from pathlib import Path

from mmavg.errors import check_int, require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--work-dir', type=Path, default=Path('work_dirs/demo'), help='default: work_dirs/demo'
    )
    parser.add_argument('--epochs', type=int, default=24, help='default: 24')


def run(args: argparse.Namespace) -> None:
    for module in ('mmdet', 'mmcv'):
        require(module, 'The demo')
    from mmavg.demo.running import run_demo

    run_demo(args.work_dir, check_int('--epochs', args.epochs, 2))
