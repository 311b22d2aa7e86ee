"""The contract suite's model in a Runner."""

import torch
import torch.distributed as dist
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel, MMDistributedDataParallel
from mmengine.registry import DATASETS, METRICS

from support.hosts import Outcome, best_of, column
from support.plain import Net, points, snapshot
from support.runs import build, toy_config

DATASETS.register_module('plain_points', module=lambda split: points(split))


class Model(BaseModel):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.net = Net(dropout)

    def forward(self, x, y, mode='tensor'):
        errors = self.net(x, y)
        return {'loss': errors.mean()} if mode == 'loss' else errors.tolist()


@METRICS.register_module()
class MeanError(BaseMetric):
    default_prefix = 'toy'

    def process(self, data_batch, data_samples):
        self.results.extend(data_samples)

    def compute_metrics(self, results):
        return {'error': sum(results) / len(results)}


def _loader(split, shuffle=False):
    return dict(
        dataset=dict(type='plain_points', split=split),
        batch_size=4 if dist.is_initialized() else 8,
        sampler=dict(type='DefaultSampler', shuffle=shuffle),
        collate_fn=dict(type='default_collate'),
    )


class MMEngine:
    def train(self, folder, averaged=True, epochs=4, resume=False, noisy=False, **settings):
        scoring = dict(interval=settings.pop('eval_interval', 1))
        hook = dict(type='mmavg.AutoAverageHook', eval_hook=scoring)
        if settings:
            method = settings['method'].describe()
            hook.update(settings, type='mmavg.AveragingHook', by_epoch=False, max_keep_ckpts=1)
            hook.update(method=dict(type=method.pop('name'), **method))
        cfg = toy_config(
            folder,
            epochs=epochs,
            resume=resume,
            train_dataloader=_loader('train', noisy),
            val_dataloader=_loader('val'),
            val_evaluator=dict(type='MeanError'),
            optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.3)),
            custom_hooks=[hook] if averaged else [],
            default_hooks__checkpoint__max_keep_ckpts=1,
            launcher='pytorch' if dist.is_initialized() else 'none',
        )
        model = Model(0.3 * noisy)
        wrapped = MMDistributedDataParallel(module=model) if dist.is_initialized() else model
        runner = build(cfg, model=wrapped)
        runner.train()
        scores = (column(runner.recorder.metrics, key) for key in ('toy/error', 'toy/swa_error'))
        return Outcome(snapshot(model.net), *scores, best_of(folder) if averaged else None)

    def open(self, path):
        from mmengine.runner import load_checkpoint

        model = Model()
        with torch.no_grad():
            load_checkpoint(model, str(path), strict=True)
        return model.net
