from __future__ import annotations

import argparse
import io
import shlex
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, TextIO

from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmavg.checkpoint.work_dir import best_name, peek_info
from mmavg.cli import options
from mmavg.compat import use_torchvision_ops
from mmavg.compat.checkpoint_loading import guarded_checkpoint_loading
from mmavg.demo.config import demo_config
from mmavg.demo.shapes import write_dataset
from mmavg.errors import InputError, check_int
from mmavg.offline.report import PLOT_NAME, report
from mmavg.requirements import require
from mmavg.scoring.metrics import prefixed

_METRIC = 'coco/bbox_mAP'
_PREFIXES = ('swa_', 'lawa_', 'ema_')
_CONFIG_NAME = 'mmavg_demo.py'


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--work-dir', type=Path, default=Path('work_dirs/demo'), help='default: work_dirs/demo'
    )
    parser.add_argument('--epochs', type=int, default=32, help='default: 32')


def run(args: argparse.Namespace) -> None:
    for module in ('mmdet', 'mmcv'):
        require(module, 'The demo')
    check_int('--epochs', args.epochs, 2)
    folder, config = args.work_dir, args.work_dir / _CONFIG_NAME
    if any(folder.glob('*.pth')) and not config.is_file():
        raise InputError(f'{folder} has checkpoints of another run. Choose another --work-dir.')
    use_torchvision_ops()
    print(f'Drawing a data set of shapes in {folder / "data"}', flush=True)
    write_dataset(folder / 'data')
    cfg = demo_config((folder / 'data').resolve(), args.epochs)
    cfg.dump(str(config))
    for earlier in folder.glob('*.pth'):
        earlier.unlink()
    cfg.work_dir = str(folder)

    print(f'Training a small RTMDet for {args.epochs} epochs. Box AP on validation:', flush=True)
    progress = _Progress(sys.stdout)
    with redirect_stdout(io.StringIO()), guarded_checkpoint_loading():  # The log file has it all.
        runner = options.build_runner(cfg)
        runner.register_hook(progress, priority='LOW')
        runner.train()
        best = max((folder / best_name(prefix) for prefix in _PREFIXES), key=_stored_score)
        if not best.is_file():
            raise InputError(f'Nothing was detected after {args.epochs} epochs. Raise --epochs.')
        runner.load_checkpoint(str(best))
        tested = runner.test().get(_METRIC, 0.0)

    print(f'\n{best.name} has the box AP {tested:.3f} on the test split. To repeat that:')
    print(f'  {shlex.join(["mmavg", "test", str(config), str(best)])}\n')
    print(report(folder, folder / PLOT_NAME))
    print(f'Plot: {folder / PLOT_NAME}\nConfig, log and checkpoints: {folder}')


def _stored_score(path: Path) -> float:
    info = peek_info(path)
    return info['metrics'][_METRIC] if info else -1.0


class _Progress(Hook):
    def __init__(self, console: TextIO) -> None:
        self._console = console
        self._start = time.monotonic()

    def after_val_epoch(self, runner: Runner, metrics: dict[str, Any] | None = None) -> None:
        keys = {prefix or 'raw': prefixed(_METRIC, prefix) for prefix in ('', *_PREFIXES)}
        found = metrics or {}
        scores = '  '.join(f'{name} {found[key]:.3f}' for name, key in keys.items() if key in found)
        elapsed = time.monotonic() - self._start
        line = f'  epoch {runner.epoch:2}/{runner.max_epochs} {elapsed:4.0f} s  {scores}'
        print(line, file=self._console, flush=True)
