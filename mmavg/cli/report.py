from __future__ import annotations

import argparse
from pathlib import Path

from mmavg.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('folder', type=Path, metavar='DIR', help='work dir of a run')
    parser.add_argument(
        '-o', '--out', type=Path, help='the plot: .png, .svg or .pdf (default: DIR/swa_report.png)'
    )
    options.add_json_option(parser)
    options.add_metric_options(parser)


def run(args: argparse.Namespace) -> None:
    from mmavg.offline.report import PLOT_NAME, report

    plot = args.out or (None if args.json else args.folder / PLOT_NAME)
    options.show(report(args.folder, out=plot, metric=args.metric, rule=args.rule), args)
