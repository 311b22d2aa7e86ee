"""Real Runners on the toy model: 6 epochs of 4 iterations, in either loop."""

import itertools
import json
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import torch
from mmengine.config import Config
from mmengine.logging import MMLogger
from mmengine.registry import DefaultScope
from mmengine.runner import Runner
from mmengine.visualization import Visualizer

from mmavg.checkpoint.reading import read_checkpoint
from support import reference
from support.toy import At, Recorder, Stop, stop

# A day ahead, so that its order with the real clock of a subprocess never depends on speed.
_CLOCK = itertools.count(int(time.time()) + 24 * 3600)
EPOCH = 4


def ticking_clock():
    return mock.Mock(wraps=time, time=lambda: next(_CLOCK))


@contextmanager
def independent_runners():
    """MMEngine names a run, and its process-wide logger and message hub, by the second."""
    loggers = set(MMLogger._instance_dict)
    with mock.patch.multiple(  # get_git_hash starts git for each checkpoint.
        'mmengine.runner.runner', time=ticking_clock(), collect_env=dict, get_git_hash=str
    ), mock.patch.multiple('mmengine._strategy.base', time=ticking_clock(), collect_env=dict):
        yield
    DefaultScope._instance_dict.clear()
    Visualizer._instance_dict.clear()  # Hooks take the newest, and MMDetection's all have one name.
    for name in set(MMLogger._instance_dict) - loggers:
        for handler in MMLogger._instance_dict.pop(name).handlers:
            handler.close()


def loader(sampler='DefaultSampler', shuffle=False, **dataset):
    return dict(
        dataset=dict(type='Points', **dataset),
        batch_size=4,
        sampler=dict(type=sampler, shuffle=shuffle),
        collate_fn=dict(type='default_collate'),
    )


NOISY = dict(default_hooks__wobble=dict(type='Wobble'))


def toy_config(work_dir, loop='epoch', epochs=6, **overrides):
    by_epoch = loop == 'epoch'
    length = {'max_epochs': epochs} if by_epoch else {'max_iters': epochs * EPOCH}
    interval = 1 if by_epoch else EPOCH
    cfg = Config(
        dict(
            work_dir=str(work_dir),
            model=dict(type='Toy'),
            train_dataloader=loader('DefaultSampler' if by_epoch else 'InfiniteSampler'),
            val_dataloader=loader(seed=1, size=8),
            test_dataloader=loader(seed=1, size=8),
            val_evaluator=dict(type='Fit'),
            test_evaluator=dict(type='Fit'),
            train_cfg=dict(by_epoch=by_epoch, val_interval=interval, **length),
            val_cfg={},
            test_cfg={},
            optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1, momentum=0.5)),
            default_hooks=dict(
                checkpoint=dict(type='CheckpointHook', by_epoch=by_epoch, interval=interval),
                logger=dict(type='LoggerHook', interval=2, log_metric_by_epoch=by_epoch),
            ),
            log_processor=dict(by_epoch=by_epoch),
            randomness=dict(seed=0),
        )
    )
    for key, value in overrides.items():  # `a__b` reaches into a section; `a` replaces it.
        if '__' in key:
            cfg.merge_from_dict({key.replace('__', '.'): value})
        else:
            cfg[key] = value
    return cfg


def build(cfg, *hooks, model=None):
    """A runner with a `recorder`. Its config is not dumped, which takes longer than the run."""
    names = set(Runner.__init__.__code__.co_varnames)
    arguments = {key: value for key, value in cfg.copy().items() if key in names}
    runner = Runner(**{**arguments, 'model': cfg.model if model is None else model})
    runner.recorder = Recorder()
    for hook in (runner.recorder, *hooks):
        runner.register_hook(hook)
    return runner


def load(path):
    return read_checkpoint(path)


def averaged(path):
    """An averaged file, read as a program without mmavg would."""
    return torch.load(path, weights_only=True)


def log_text(runner):
    return ''.join(path.read_text() for path in Path(runner.log_dir).glob('*.log'))


def logged_validations(runner):
    lines = (Path(runner.log_dir) / 'vis_data/scalars.json').read_text().splitlines()
    return {row['step']: row for row in map(json.loads, lines) if 'iter' not in row}


def deployed(runner):
    """The file that the closing table names."""
    return Path(log_text(runner).rpartition('\nUse ')[2].partition(': ')[0])


def interrupt(case, stage, iteration, *hooks, priority='HIGH', **settings):
    runner = case.runner(At(stage, stop, iteration, priority), *hooks, **settings)
    with pytest.raises(Stop):
        runner.train()
    return runner


def averaging_hook(runner, prefix='swa_'):
    return next(hook for hook in runner.hooks if getattr(hook, 'prefix', None) == prefix)


@dataclass
class Case:
    """One hook in one loop. Methods count in epochs for both loops."""

    kind: str
    loop: str
    folder: Path

    @property
    def by_epoch(self):
        return self.loop == 'epoch' and self.kind in ('swa', 'lawa')

    def hook(self, begin=0, **arguments):
        if self.kind == 'auto':
            return dict(type='mmavg.AutoAverageHook', **arguments)
        own = {
            'swa': dict(type='mmavg.SWAHook'),
            'lawa': dict(type='mmavg.LAWAHook', k=3),
            'ema': dict(type='mmavg.EMAHook', momentum=0.2, mode='state_dict'),
        }[self.kind]
        if not self.by_epoch:
            own.update(by_epoch=False, interval=1 if self.kind == 'ema' else EPOCH)
        return {**own, 'begin': begin if self.by_epoch else begin * EPOCH, **arguments}

    def config(self, hook=(), folder=None, **overrides):
        """`hook` holds arguments for the hook, or is None for a run without it."""
        cfg = toy_config(folder or self.folder, self.loop, **overrides)
        if hook is not None:
            cfg.default_hooks.swa = self.hook(**dict(hook))
        return cfg

    def runner(self, *hooks, model=None, **settings):
        return build(self.config(**settings), *hooks, model=model)

    def train(self, *hooks, **settings):
        runner = self.runner(*hooks, **settings)
        runner.train()
        return runner

    def step(self, epoch):
        return epoch if self.loop == 'epoch' else epoch * EPOCH

    def checkpoint(self, epoch):
        return self.folder / f'{self.loop}_{self.step(epoch)}.pth'

    def file(self, epoch, prefix='swa_'):
        return self.folder / f'{prefix}model_{self.step(epoch)}.pth'

    @property
    def best(self):
        return self.folder / 'swa_best.pth'

    def sampled(self, epoch=6, begin=0):
        every = 1 if self.kind == 'ema' else EPOCH
        return range(begin * EPOCH + every, epoch * EPOCH + 1, every)

    def expected(self, states, epoch=6, begin=0):
        samples = [states[iteration] for iteration in self.sampled(epoch, begin)]
        profile = {
            'swa': reference.uniform(len(samples)),
            'lawa': reference.window(len(samples), 3),
            'ema': reference.exponential(len(samples), 0.2),
        }[self.kind]
        return reference.combine(samples, profile)
