"""A DETR fine-tune in the Hugging Face Trainer, ranked by mAP: trainer_detector.py DATA WORK_DIR.

DATA is in COCO's format, with train.json, val.json and images/. It needs pycocotools, scipy and
timm. Started again, it goes on from its checkpoint.
"""

from __future__ import annotations

import io
import sys
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from transformers import (
    AutoImageProcessor,
    AutoModelForObjectDetection,
    Trainer,
    TrainingArguments,
    set_seed,
)

from mmavg.huggingface import auto_average

BASE, SIZE = 'facebook/detr-resnet-50', {'height': 192, 'width': 256}
data, work_dir = Path(sys.argv[1]), Path(sys.argv[2])
set_seed(0)
processor = AutoImageProcessor.from_pretrained(BASE, size=SIZE, do_pad=False)
train, val = COCO(data / 'train.json'), COCO(data / 'val.json')
categories = sorted(train.cats)  # The model numbers them from 0.


def examples(coco: COCO) -> list[dict[str, Any]]:
    rows = []
    for image_id, info in coco.imgs.items():
        boxes = [
            dict(box, category_id=categories.index(box['category_id']))
            for box in coco.imgToAnns[image_id]
        ]
        image = Image.open(data / 'images' / info['file_name']).convert('RGB')
        found = processor(image, dict(image_id=image_id, annotations=boxes), return_tensors='pt')
        rows.append(dict(pixel_values=found['pixel_values'][0], labels=dict(found['labels'][0])))
    return rows


def collate(rows: list[dict[str, Any]]) -> dict[str, Any]:
    images = torch.stack([row['pixel_values'] for row in rows])
    return dict(pixel_values=images, labels=[row['labels'] for row in rows])


def mean_ap(evaluated: Any) -> dict[str, float]:
    logits, boxes = map(torch.from_numpy, evaluated.predictions)
    sizes = [(info['height'], info['width']) for info in val.imgs.values()]
    outputs = SimpleNamespace(logits=logits, pred_boxes=boxes)
    detections = [
        dict(image_id=image_id, category_id=categories[label], score=score, bbox=box)
        for image_id, found in zip(
            val.imgs, processor.post_process_object_detection(outputs, 0, sizes)
        )
        for score, label, box in zip(
            found['scores'].tolist(), found['labels'].tolist(), with_sizes(found['boxes'])
        )
    ]
    with redirect_stdout(io.StringIO()):
        scorer = COCOeval(val, val.loadRes(detections), 'bbox')
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
    return {'map': scorer.stats[0], 'map_50': scorer.stats[1]}


def with_sizes(corners: torch.Tensor) -> list[list[float]]:
    return torch.cat([corners[:, :2], corners[:, 2:] - corners[:, :2]], 1).tolist()


class DetectorTrainer(Trainer):
    def prediction_step(self, *arguments: Any, **keywords: Any) -> Any:
        """The labels are read from the annotation file, so the Trainer need not join them."""
        loss, outputs, _ = super().prediction_step(*arguments, **keywords)
        logits, boxes = outputs[1:3]  # After the parts of the loss.
        return loss, (logits, boxes), torch.zeros(len(logits), device=logits.device)


settings = TrainingArguments(
    str(work_dir),
    num_train_epochs=8,
    per_device_train_batch_size=4,
    learning_rate=1e-4,
    max_grad_norm=0.1,
    warmup_steps=20,
    eval_strategy='epoch',
    save_strategy='epoch',
    save_total_limit=1,
    metric_for_best_model='map',
    load_best_model_at_end=True,
    remove_unused_columns=False,
    report_to='none',
)
names = {label: train.cats[category]['name'] for label, category in enumerate(categories)}
model = AutoModelForObjectDetection.from_pretrained(
    BASE, id2label=names, ignore_mismatched_sizes=True
)
model.model.backbone.requires_grad_(False)  # It trains faster, and mmavg keeps no copy of it.
parts = dict(data_collator=collate, eval_dataset=examples(val), compute_metrics=mean_ap)
trainer = DetectorTrainer(
    model, settings, train_dataset=examples(train), processing_class=processor, **parts
)

averaging = auto_average(trainer, hold_lr=True)
trainer.train(resume_from_checkpoint=any(work_dir.glob('checkpoint-*')))

best = averaging.best
assert best is not None
opened = AutoModelForObjectDetection.from_pretrained(best.path)
score = DetectorTrainer(opened, settings, **parts).evaluate()['eval_map']
print(f'{best.path} was logged with {best.score:.4f}, and gives {score:.4f}.')
