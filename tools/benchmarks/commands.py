"""`report` on long logs, and `compare`'s bootstrap on a data set of COCO's size."""

from __future__ import annotations

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
from mmavg.scoring import coco_matches
from mmavg.tables import format_table

from benchmarks.growth import Meter, in_a_new_process
from benchmarks.workloads import seconds
from mmavg.offline.report import Report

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
        duration = seconds(lambda: Report.of(Path(name)).as_text(), 'cpu')
        return [f'{log.stat().st_size / 1e6:.0f}', f'{duration:.1f}', f'{meter.peak() / 1e6:.0f}']


def measure_report(device: str) -> str:
    rows = [[epochs, *in_a_new_process(_report, epochs)] for epochs in (300, 3000)]
    return format_table(['Validations', 'Log, MB', 'Seconds', 'Peak MB'], rows)


def measure_compare(device: str) -> str:
    """7 objects and 100 detections in each of 5,000 images, with 80 classes, for two models."""
    random, images, truths, found = np.random.default_rng(0), 5000, [], []
    for image in range(images):
        boxes, kinds = random.uniform(20, 300, (7, 4)), random.integers(0, 80, 7)
        truths += [
            dict(image_id=image, category_id=kind, bbox=box, iscrowd=0)
            for box, kind in zip(boxes.tolist(), kinds.tolist())
        ]
        near = random.integers(0, 7, 100)
        shapes = boxes[near] + random.normal(size=(100, 4)) * random.uniform(2, 60, (100, 1))
        guesses = np.where(random.random(100) < 0.6, kinds[near], random.integers(0, 80, 100))
        found.append(coco_matches.Detections(image, guesses, random.random(100), shapes.clip(1)))
    coco = SimpleNamespace(imgs=range(images), dataset={'annotations': truths})

    def bootstrap() -> None:
        for _ in 'AB':
            matches = coco_matches.match(coco, found, range(80), np.linspace(0.5, 0.95, 10), False)
            coco_matches.class_precisions(matches, coco_matches.bootstrap_counts(images, 1000))

    return (
        f'Matching two models and 1,000 draws on {images} images: {seconds(bootstrap, "cpu"):.0f} s'
    )
