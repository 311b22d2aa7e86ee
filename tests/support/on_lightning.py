"""The contract suite's model in Lightning."""

import csv
from pathlib import Path

import lightning.pytorch as pl
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from mmavg.lightning import AutoAverage
from support.hosts import Outcome, column
from support.plain import Net, batches, sgd, snapshot


class Steps:
    """For either package's LightningModule."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.save_hyperparameters()
        self.net = Net(dropout)

    def training_step(self, batch, batch_idx):
        return self.net(**batch).mean()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        errors = self.net(**batch)
        self.log('val_loss', errors.mean(), batch_size=len(errors), sync_dist=True)
        return errors

    def configure_optimizers(self):
        return sgd(self)


class Module(Steps, pl.LightningModule):
    pass


class Scoring(pl.Callback):
    """Computes a score from all batches, as one for COCO's AP does."""

    def on_validation_epoch_start(self, trainer, module):
        self.errors = []

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx, dataloader_idx=0):
        self.errors += outputs.tolist()

    def on_validation_epoch_end(self, trainer, module):
        module.log('val_heard', max(self.errors))


def trainer_in(folder, *callbacks, package=pl, **settings):
    defaults = dict(
        default_root_dir=folder,
        accelerator='cpu',
        max_epochs=4,
        logger=package.loggers.CSVLogger(folder),
        log_every_n_steps=1,
        num_sanity_val_steps=0,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    return package.Trainer(callbacks=list(callbacks), **{**defaults, **settings})


def logged(trainer):
    path = Path(trainer.logger.log_dir, 'metrics.csv')
    return list(csv.DictReader(path.read_text().splitlines())) if path.is_file() else []


class Lightning:
    def train(self, folder, averaged=True, epochs=4, resume=False, noisy=False, **settings):
        pl.seed_everything(0)
        averaging, module = AutoAverage(**settings), Module(0.3 * noisy)
        ranks = dict(devices=2, strategy='ddp') if dist.is_initialized() else {}
        trainer = trainer_in(
            folder,
            ModelCheckpoint(folder),
            *[averaging] * averaged,
            max_epochs=epochs,
            logger=CSVLogger(folder),
            **ranks,
        )
        newest = max(folder.glob('epoch=*.ckpt'), default=None) if resume else None
        size = 4 if ranks else 8
        trainer.fit(
            module, batches('train', size, shuffle=noisy), batches('val', size), ckpt_path=newest
        )
        scores = (column(logged(trainer), key) for key in ('val_loss', 'swa_val_loss'))
        return Outcome(snapshot(module.net), *scores, averaging.best)

    def open(self, path):
        return Module.load_from_checkpoint(path).net
