from __future__ import annotations

import argparse
from pathlib import Path

from mmavg.cli import options
from mmavg.errors import check_choice
from mmavg.offline.report import PLOT_NAME, report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('folder', type=Path, metavar='DIR', help='work dir of a run')
    parser.add_argument(
        '-o', '--out', type=Path, help=f'the plot: .png, .svg or .pdf (default: DIR/{PLOT_NAME})'
    )
    options.add_metric_options(parser)


def run(args: argparse.Namespace) -> None:
    plot = args.out or args.folder / PLOT_NAME
    check_choice('The ending of --out', plot.suffix, ('.png', '.svg', '.pdf'))
    print(report(args.folder, plot, args.metric, args.rule))
    print(f'Plot: {plot}')
