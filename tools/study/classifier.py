"""A pretrained ResNet-18 in Lightning, on crops of the playing cards."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from torch.nn.functional import cross_entropy
from torchvision.transforms import RandomResizedCrop

from mmavg.lightning import AutoAverage
from study.design import TASKS, Run
from study.precision import HAS_BFLOAT16
from study.results import AUTOMATIC, Score, recorded_scores

sys.path.append(str(Path(__file__).resolve().parents[2] / 'examples'))

from card_crops import SIDE, classifier, crops

KEYS = 'val_accuracy', 'test_accuracy'


class Classifier(pl.LightningModule):
    def __init__(self, data: Path, rate: float) -> None:
        super().__init__()
        self.net, self.rate = classifier(data), rate
        self.crop = RandomResizedCrop(SIDE, scale=(0.4, 1))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images = torch.stack([self.crop(image) for image in batch[0]])
        return cross_entropy(self.net(images), batch[1])

    def validation_step(self, batch: list[torch.Tensor], index: int, dataloader_idx: int) -> None:
        right = self.net(batch[0]).argmax(1) == batch[1]
        self.log(KEYS[dataloader_idx], right.float().mean(), add_dataloader_idx=False)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), self.rate, weight_decay=0.05, fused=True)
        steps = int(self.trainer.estimated_stepping_batches)
        cosine = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, self.rate, steps, pct_start=0.1, cycle_momentum=False
        )
        return [optimizer], [dict(scheduler=cosine, interval='step')]


def train(run: Run, data: Path, folder: Path) -> list[Score]:
    task = TASKS[run.task]
    root, is_constant = data / task.data, run.schedule == 'constant'
    pl.seed_everything(run.seed)
    averaging = AutoAverage(KEYS[0], work_dir=folder, hold_lr=is_constant, prefix=AUTOMATIC)
    trainer = pl.Trainer(
        max_epochs=run.epochs,
        check_val_every_n_epoch=2,
        accelerator='cpu',
        precision='bf16-mixed' if HAS_BFLOAT16 else '32-true',
        callbacks=[averaging] if run.is_averaged else [],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    splits = [crops(root, 'val'), crops(root, 'test')]
    trainer.fit(Classifier(root, run.rate), crops(root, 'train'), splits)
    if run.is_averaged:
        return recorded_scores(folder, KEYS, 100)
    val, test = (round(100 * float(trainer.callback_metrics[key]), 5) for key in KEYS)
    return [Score('raw', trainer.global_step, '', val, test)]
