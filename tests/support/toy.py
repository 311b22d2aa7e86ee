"""A regression model with BatchNorm and a tied layer, whose training uses no randomness."""

import os
import random
import re
import signal

import numpy as np
import torch
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, HOOKS, METRICS, MODELS
from torch import nn

from mmavg.workdir import validation_id

# A script stands in for the weights' scores, so another script is not another evaluator.
validation_id._HOW_NOT_WHAT = re.compile(f'{validation_id._HOW_NOT_WHAT.pattern}|script')


@MODELS.register_module()
class Toy(BaseModel):
    def __init__(self, outputs=1, dropout=0.0, tied=True):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            self.stem = nn.Linear(3, 4)
            self.norm = nn.BatchNorm1d(4)
            self.dropout = nn.Dropout(dropout)
            self.shared = nn.Linear(4, 4)
            self.again = self.shared if tied else nn.Identity()
            self.head = nn.Linear(4, outputs)

    def predict(self, x):
        return self.head(self.again(self.shared(self.dropout(self.norm(self.stem(x)))).tanh()))

    def forward(self, x, y, mode='tensor'):
        errors = (self.predict(x) - y).square().mean(1)
        return {'loss': errors.mean()} if mode == 'loss' else errors.cpu().tolist()


@DATASETS.register_module()
class Points(torch.utils.data.Dataset):
    metainfo = {'classes': ('point',), 'palette': np.array([[1, 2, 3]])}

    def __init__(self, size=16, seed=0, noise=0.0):
        self.x = torch.randn(size, 3, generator=torch.Generator().manual_seed(seed))
        self.noise = noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = self.x[index]
        if self.noise:
            x = x + self.noise * (random.random() + np.random.rand() + torch.rand(()))
        return {'x': x, 'y': x.sum().sin()[None]}


@METRICS.register_module()
class Fit(BaseMetric):
    """`script` lists what the evaluations return in place of the real score."""

    default_prefix = 'toy'

    def __init__(self, script=None, prefix=None):
        super().__init__(prefix=prefix)
        self.script = script and list(script)

    def process(self, data_batch, data_samples):
        self.results.extend(data_samples)

    def compute_metrics(self, results):
        if self.script is not None:
            entry = self.script.pop(0)
            return dict(entry) if isinstance(entry, dict) else {'mAP': entry}
        return {'mAP': 1 / (1 + sum(results) / len(results))}


def scripted(raw, average):
    """An evaluator with these scores at each validation, for a run with one average."""
    return dict(type='Fit', script=[entry for pair in zip(average, raw) for entry in pair])


def snapshot(model):
    return {name: value.detach().cpu().clone() for name, value in model.state_dict().items()}


@HOOKS.register_module()
class Recorder(Hook):
    """The raw weights after each iteration, the rates before it, and what later hooks see."""

    priority = 'ABOVE_NORMAL'

    def __init__(self):
        self.states, self.rates, self.metrics = {}, [], []

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.rates.append([group['lr'] for group in runner.optim_wrapper.optimizer.param_groups])

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.states[runner.iter + 1] = snapshot(getattr(runner.model, 'module', runner.model))

    def after_val_epoch(self, runner, metrics=None):
        self.metrics.append(metrics)


@HOOKS.register_module()
class Wobble(Hook):
    """Ends the epochs on alternate sides of the optimum, so that an average wins."""

    priority = 'HIGH'

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if runner.iter % 4 == 3:
            getattr(runner.model, 'module', runner.model).head.bias.data += (-1) ** (
                runner.iter // 4
            )


@HOOKS.register_module()
class Kill(Hook):
    def __init__(self, iteration):
        self.iteration = iteration

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter == self.iteration:
            os.kill(os.getpid(), signal.SIGKILL)


class At(Hook):
    """Calls `action(runner)` at a stage, at every iteration count or at one."""

    def __init__(self, stage, action, iteration=None, priority='HIGH'):
        self.priority = priority

        def act(runner, **kwargs):
            if iteration is None or runner.iter + (stage == 'after_train_iter') == iteration:
                action(runner)

        setattr(self, stage, act)


class Stop(Exception):
    pass


def stop(runner):
    raise Stop
