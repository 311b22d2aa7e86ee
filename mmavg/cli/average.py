from __future__ import annotations

import argparse
from pathlib import Path

from mmavg.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'sources', nargs='+', type=Path, metavar='DIR | CKPT', help='a work dir, or checkpoints'
    )
    parser.add_argument('-o', '--out', type=Path, required=True, help=options.OUT_HELP)
    parser.add_argument('--force', action='store_true', help='replace OUT if it exists')
    which = parser.add_mutually_exclusive_group()
    which.add_argument('--last', type=int, metavar='K', help='the newest K checkpoints')
    which.add_argument(
        '--range', type=int, nargs=2, metavar=('A', 'B'), help='numbers A to B, both included'
    )
    which.add_argument('--best', type=int, metavar='K', help='the K best by their logged score')
    which.add_argument(
        '--from-state',
        nargs='?',
        const='',
        metavar='PREFIX',
        help="a training checkpoint's running average; `stock` names MMEngine's",
    )
    options.add_metric_options(parser)
    how = parser.add_mutually_exclusive_group()
    how.add_argument(
        '--sigma-rel',
        type=float,
        metavar='S',
        help="a power EMA of this width, as 0.1; from the run's stored averages if it has any",
    )
    how.add_argument(
        '--weights',
        type=float,
        nargs='+',
        metavar='W',
        help='one for each file: in the order given, or else oldest first',
    )
    parser.add_argument(
        '--copy',
        nargs='+',
        default=[],
        metavar='PATTERN',
        help='take these tensors from the newest file',
    )
    parser.add_argument('--config', help=f'for --update-bn: {options.CONFIG_HELP}')
    options.add_refresh_option(parser)
    options.add_mismatch_option(parser)
    options.add_config_options(parser)
    options.add_json_option(parser)


def run(args: argparse.Namespace) -> None:
    from mmavg.offline.average import average

    options.show(average(*args.sources, **options.keywords(args, 'sources')), args)
