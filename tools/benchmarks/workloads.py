"""Real MMDetection models, in Runners with made-up data."""

from __future__ import annotations

import itertools
import time
from typing import Any, Callable

import torch
from mmengine.evaluator import BaseMetric
from mmengine.registry import MODELS, init_default_scope
from mmengine.runner import Runner
from mmengine.structures import InstanceData
from torch import nn

from mmavg.integrations.mmengine.config import load_config

DETECTORS = {
    'RTMDet-tiny': 'mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py',
    'RTMDet-L': 'mmdet::rtmdet/rtmdet_l_8xb32-300e_coco.py',
    'Faster R-CNN R50': 'mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py',
}
_RUN_NUMBERS = itertools.count()


def detector(name: str) -> Any:
    cfg = load_config(DETECTORS[name]).model
    init_default_scope('mmdet')
    cfg.backbone.init_cfg = None
    return MODELS.build(cfg)


def float_elements(model: nn.Module) -> int:
    tensors = itertools.chain(model.parameters(), model.buffers())
    return sum(tensor.numel() for tensor in tensors if tensor.is_floating_point())


def images(count: int) -> list[dict[str, Any]]:
    from mmdet.structures import DetDataSample

    shapes = dict(img_shape=(640, 640), ori_shape=(640, 640), scale_factor=(1.0, 1.0))
    boxes = dict(bboxes=torch.tensor([[99.0, 99, 400, 300]]), labels=torch.tensor([0]))
    return [
        dict(
            inputs=torch.randint(256, (3, 640, 640), dtype=torch.uint8),
            data_samples=DetDataSample(metainfo=shapes, gt_instances=InstanceData(**boxes)),
        )
        for _ in range(count)
    ]


class Rising(BaseMetric):
    """Every score is a new best, so every validation writes both files."""

    default_prefix = 'made_up'

    def process(self, data_batch: Any, data_samples: Any) -> None:
        self.results.append(0)

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        return {'mAP': time.monotonic()}


def make_runner(
    model: Any, work_dir: str, train: list[Any], val: list[Any], batch: int, epochs: int
) -> Runner:
    def loader(items: list[Any]) -> dict[str, Any]:
        return dict(dataset=items, batch_size=batch, sampler=dict(type='DefaultSampler'))

    return Runner(
        model,
        work_dir,
        train_dataloader=loader(train),
        val_dataloader=loader(val),
        val_evaluator=[Rising()],
        train_cfg=dict(by_epoch=True, max_epochs=epochs),
        val_cfg={},
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=1e-6)),
        default_hooks=dict(checkpoint=None, logger=None),
        log_level='ERROR',
        experiment_name=f'benchmark_{next(_RUN_NUMBERS)}',
    )


def seconds(action: Callable[[], Any], device: str) -> float:
    wait = torch.cuda.synchronize if device == 'cuda' else lambda: None
    wait()
    start = time.perf_counter()
    action()
    wait()
    return time.perf_counter() - start
