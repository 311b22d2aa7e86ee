"""Fine-tune a ResNet-18 in Lightning: lightning_classifier.py DATA WORK_DIR.

It needs timm. Started again, it goes on from its checkpoint.
"""

from __future__ import annotations

import sys
from pathlib import Path

import lightning.pytorch as pl
import torch
from card_crops import classifier, crops
from torch.nn.functional import cross_entropy

from mmavg.lightning import AutoAverage


class Classifier(pl.LightningModule):
    def __init__(self, data: str) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = classifier(Path(data))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        right = self.net(batch[0]).argmax(1) == batch[1]
        self.log('val_accuracy', right.float().mean(), prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=2e-3)


data, work_dir = map(Path, sys.argv[1:])
pl.seed_everything(0)
train, val = crops(data, 'train'), crops(data, 'val')

averaging = AutoAverage(monitor='val_accuracy')
trainer = pl.Trainer(
    max_epochs=6,
    devices=1,
    default_root_dir=work_dir,
    callbacks=[averaging, pl.callbacks.ModelCheckpoint(work_dir)],
)
newest = max(work_dir.glob('epoch=*.ckpt'), default=None)
trainer.fit(Classifier(str(data)), train, val, ckpt_path=newest)

best = averaging.best
assert best is not None
scores = trainer.validate(Classifier.load_from_checkpoint(best.path), val, verbose=False)
print(f'{best.path} was logged with {best.score:.4f}, and gives {scores[0]}.')
