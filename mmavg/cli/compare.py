from __future__ import annotations

import argparse
import json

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
    options.add_config_options(parser)


def run(args: argparse.Namespace) -> None:
    from mmavg.offline.compare import compare
    from mmavg.record.metrics import Wanted

    with options.notices_off_stdout(args):
        comparison = compare(
            options.config_of(args),
            (args.a, args.b),
            args.split,
            Wanted(args.metric, args.rule),
            args.draws,
            args.trust_checkpoints,
        )
    print(json.dumps(comparison.as_json()) if args.json else comparison.as_text())
