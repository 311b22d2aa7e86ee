from __future__ import annotations

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

from mmavg.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('config', help=options.CONFIG_HELP)
    parser.add_argument(
        'folders', nargs='+', type=Path, metavar='DIR', help='a work dir, or several for a soup'
    )
    parser.add_argument('--out-dir', type=Path, help='folder for the results (default: DIR)')
    parser.add_argument(
        '--budget', type=int, default=40, metavar='N', help='most evaluations (default: 40)'
    )
    options.add_metric_options(parser)
    options.add_refresh_option(parser)
    options.add_mismatch_option(parser)
    options.add_config_options(parser)
    options.add_launcher_options(parser)
    options.add_json_option(parser)


def run(args: argparse.Namespace) -> None:
    from mmavg.offline.search import search

    with redirect_stdout(sys.stderr):
        cfg = options.config_of(args)
    flags = options.keywords(args, 'config', 'cfg_options', 'folders', 'launcher', 'local_rank')
    options.show(search(cfg, *args.folders, **flags), args)
