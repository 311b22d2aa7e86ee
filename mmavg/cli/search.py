from __future__ import annotations

import argparse
from pathlib import Path

from mmengine.dist import master_only

from mmavg.cli import options
from mmavg.offline.search import Search


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('config', help=options.CONFIG_HELP)
    parser.add_argument('folder', type=Path, metavar='DIR', help='work dir with the checkpoints')
    parser.add_argument('--out-dir', type=Path, help='folder for the results (default: DIR)')
    parser.add_argument(
        '--budget', type=int, default=40, metavar='N', help='most evaluations (default: 40)'
    )
    options.add_metric_options(parser)
    options.add_refresh_option(parser)
    options.add_config_options(parser)
    options.add_launcher_options(parser)


def run(args: argparse.Namespace) -> None:
    cfg = options.load_config(args.config, args.cfg_options)
    options.apply_launcher(cfg, args)
    search = Search(
        cfg,
        args.folder,
        args.out_dir or args.folder,
        args.budget,
        args.metric,
        args.rule,
        args.update_bn,
        args.trust_checkpoints,
        say=_say,
    )
    _say(search.run())


@master_only
def _say(text: str) -> None:
    print(text, flush=True)
