from __future__ import annotations

import argparse
from pathlib import Path

from mmavg.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'source', metavar='DIR | CKPT', help='a work dir for its best file, or a checkpoint'
    )
    parser.add_argument('-o', '--out', type=Path, required=True, help=options.OUT_HELP)
    parser.add_argument('--force', action='store_true', help='replace OUT if it exists')
    options.add_metric_options(parser)
    options.add_trust_option(parser)
    options.add_json_option(parser)


def run(args: argparse.Namespace) -> None:
    from mmavg.offline.export import export

    options.show(export(**options.keywords(args)), args)
