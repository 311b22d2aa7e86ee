from __future__ import annotations

import argparse
from pathlib import Path

from mmavg.cli import options
from mmavg.errors import InputError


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
    options.add_config_options(parser)
    options.add_launcher_options(parser)


def run(args: argparse.Namespace) -> None:
    from mmavg.building import join_ranks
    from mmavg.offline.progress import say
    from mmavg.offline.search import SearchSettings, search
    from mmavg.offline.soup import soup
    from mmavg.record.metrics import Wanted

    first, *others = args.folders
    if others and args.out_dir is None:
        raise InputError('A soup belongs to none of its runs. Say where it goes with --out-dir.')
    settings = SearchSettings(
        options.config_of(args),
        args.out_dir or first,
        args.budget,
        Wanted(args.metric, args.rule),
        args.update_bn,
        args.trust_checkpoints,
    )
    join_ranks(settings.cfg)
    say(soup(settings, args.folders) if others else search(settings, first))
