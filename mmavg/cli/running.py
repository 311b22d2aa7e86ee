"""Each command's flags, passed on to its function."""

from __future__ import annotations

import json
import signal
import sys
from argparse import Namespace
from contextlib import ExitStack, redirect_stdout
from dataclasses import asdict
from typing import Any

from mmavg.commands.average import average
from mmavg.commands.compare import compare
from mmavg.commands.export import export
from mmavg.commands.report import PLOT_NAME, report
from mmavg.commands.result import Result
from mmavg.commands.search import search
from mmavg.commands.targets import resolve
from mmavg.utils.errors import check_int, require
from mmavg.utils.ranks import is_rank_zero
from mmavg.utils.text import printing


def run(args: Namespace) -> None:
    """Run a command, and print its result as text or as JSON."""
    if args.command not in ('report', 'export', 'average'):
        require('mmengine', f'mmavg {args.command}')
    is_json = getattr(args, 'json', False)
    with printing(use_stdout=not is_json), ExitStack() as stack:
        if args.command in ('average', 'export'):  # So that they remove what they have begun.
            earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, earlier)
        result = _COMMANDS[args.command](args)
    if result is not None and is_rank_zero():
        print(json.dumps(asdict(result)) if is_json else result)


def _keywords(args: Namespace, *left_out: str) -> dict[str, Any]:
    """Return the flags, which the commands' functions take under the same names."""
    return {k: v for k, v in vars(args).items() if k not in ('command', 'json', *left_out)}


def _train(args: Namespace) -> None:
    from mmavg.integrations.mmengine.scripts.train import train

    train(args)


def _test(args: Namespace) -> None:
    """Test a checkpoint, and keep its scores with its run."""
    from mmavg.integrations.mmengine.scripts.setup import check_exists, running
    from mmavg.integrations.mmengine.scripts.test import test

    check_exists(args.checkpoint)
    with running(args) as cfg:
        target = resolve(args.checkpoint)
        metrics = test(cfg, target.path, args)
    if metrics and is_rank_zero():
        target.note_test('test with TTA' if args.tta else 'test', metrics)


def _report(args: Namespace) -> Result:
    is_plotted = not args.json and len(args.folders) == 1
    plot = args.out or (args.folders[0] / PLOT_NAME if is_plotted else None)
    return report(*args.folders, out=plot, metric=args.metric, rule=args.rule)


def _search(args: Namespace) -> Result:
    """Search with the config that the command line names."""
    from mmavg.integrations.mmengine.scripts.setup import config_of

    with redirect_stdout(sys.stderr):
        cfg = config_of(args)
    flags = _keywords(args, 'config', 'cfg_options', 'folders', 'launcher', 'local_rank')
    return search(cfg, *args.folders, **flags)


def _demo(args: Namespace) -> None:
    """Run the demo."""
    for module in ('mmdet', 'mmcv'):
        require(module, 'The demo')
    from mmavg.demo.running import run_demo

    run_demo(args.work_dir, check_int('--epochs', args.epochs, 2))


_COMMANDS: dict[str, Any] = {
    'train': _train,
    'test': _test,
    'compare': lambda args: compare(**_keywords(args)),
    'export': lambda args: export(**_keywords(args)),
    'report': _report,
    'search': _search,
    'average': lambda args: average(*args.sources, **_keywords(args, 'sources')),
    'demo': _demo,
}
