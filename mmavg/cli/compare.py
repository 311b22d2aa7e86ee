from __future__ import annotations

import argparse

from mmavg.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('config', help=options.CONFIG_HELP)
    parser.add_argument('a', metavar='A', help='a checkpoint, or a work dir for its best file')
    parser.add_argument('b', metavar='B', help='likewise; the difference is B minus A')
    parser.add_argument('--split', choices=['val', 'test'], default='val', help='default: val')
    parser.add_argument(
        '--draws', type=int, default=1000, metavar='N', help='bootstrap draws (default: 1000)'
    )
    options.add_json_option(parser)
    options.add_metric_options(parser)
    options.add_mismatch_option(parser)
    options.add_config_options(parser)


def run(args: argparse.Namespace) -> None:
    from mmavg.offline.compare import compare

    options.show(compare(**options.keywords(args)), args)
