"""`report` on long logs, and `compare`'s bootstrap on a data set of COCO's size."""

from __future__ import annotations

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.growth import Meter, in_a_new_process
from benchmarks.workloads import seconds
from mmavg import report
from mmavg.commands.coco_matches import ClassMatches, Matches
from mmavg.commands.compare import paired_interval
from mmavg.utils.text import format_table

_LOSSES = ('loss', 'loss_cls', 'loss_bbox', 'loss_rpn_cls', 'loss_rpn_bbox', 'time', 'data_time')


def _report(epochs: int) -> list[str]:
    """A run without a record, with 300 logged rows in each epoch."""
    with TemporaryDirectory() as name:
        log = Path(name, '20250101_000000/vis_data/scalars.json')
        log.parent.mkdir(parents=True)
        with log.open('w') as stream:
            for step in range(1, 300 * epochs + 1):
                epoch = (step + 299) // 300
                row = dict(
                    dict.fromkeys(_LOSSES, 1 / 3), lr=0.01, epoch=epoch, iter=step, step=step
                )
                print(json.dumps(row), file=stream)
                if step % 300 == 0:
                    print(json.dumps({'coco/bbox_mAP': 0.3, 'time': 1, 'step': epoch}), file=stream)
        meter = Meter('cpu')
        duration = seconds(lambda: report(name), 'cpu')
        return [f'{log.stat().st_size / 1e6:.0f}', f'{duration:.1f}', f'{meter.peak() / 1e6:.0f}']


def measure_report(device: str) -> str:
    rows = [[epochs, *in_a_new_process(_report, epochs)] for epochs in (300, 3000)]
    return format_table(['Validations', 'Log, MB', 'Seconds', 'Peak MB'], rows)


def measure_compare(device: str) -> str:
    """Two models' matches on 5,000 images, each with 7 objects and 100 detections of 80 classes."""
    torch.manual_seed(0)
    images, classes = 5000, 80
    count = 100 * images // classes

    def matches() -> Matches:
        of_classes = [
            ClassMatches(
                torch.randint(images, (count,)),
                (torch.rand(10, count) < 0.04).to(torch.int8),
                (torch.rand(images) < 7 / classes).int(),
            )
            for _ in range(classes)
        ]
        return Matches(list(map(str, range(classes))), of_classes, False)

    both = matches(), matches()
    duration = seconds(lambda: paired_interval(*both, 1000), 'cpu')
    return f'1,000 paired draws on {images} images: {duration:.0f} s'
