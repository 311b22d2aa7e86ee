from __future__ import annotations

import argparse
import json
from pathlib import Path

from mmavg.cli import options
from mmavg.errors import check_choice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('folder', type=Path, metavar='DIR', help='work dir of a run')
    parser.add_argument(
        '-o', '--out', type=Path, help='the plot: .png, .svg or .pdf (default: DIR/swa_report.png)'
    )
    options.add_json_option(parser)
    options.add_metric_options(parser)


def run(args: argparse.Namespace) -> None:
    from mmavg.offline.report import PLOT_NAME, Report
    from mmavg.record.metrics import Wanted

    plot = args.out or args.folder / PLOT_NAME
    check_choice('The ending of --out', plot.suffix, ('.png', '.svg', '.pdf'))
    with options.notices_off_stdout(args):
        report = Report.of(args.folder, Wanted(args.metric, args.rule))
    print(json.dumps(report.as_json()) if args.json else report.as_text())
    if (args.out or not args.json) and report.plot(plot) and not args.json:
        print(f'Plot: {plot}')
