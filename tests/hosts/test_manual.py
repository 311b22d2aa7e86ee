"""The manual's examples for the other trainers."""

import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from support import ROOT
from support.manual import blocks, executed
from support.plain import batches, loss_of

import mmavg

LOOP, LIGHTNING, TRAINER, ACCELERATE, METHODS = blocks('docs/trainers.md', 'python')


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_your_own_loop():
    names = executed(LOOP)
    assert loss_of(names['model']) == names['best'].score == mmavg.report('run').deploy.score


def test_lightning():
    pl = pytest.importorskip('lightning.pytorch')
    from support.on_lightning import Module

    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            return batches('train')

        def val_dataloader(self):
            return batches('val')

    trainer = partial(pl.Trainer, accelerator='cpu')
    names = executed(LIGHTNING, Trainer=trainer, Module=Module, module=Module(), data=Data())
    scores = [loss_of(names[name].net) for name in ('best', 'module')]
    assert scores == pytest.approx([names['averaging'].best.score] * 2)


def test_the_trainer_and_a_method_of_your_choice():
    pytest.importorskip('transformers')
    pytest.importorskip('lightning')
    from support.on_transformers import Model, trainer_in

    from mmavg.lightning import AutoAverage

    names = executed(TRAINER, trainer=trainer_in(Path('out')), AutoModelForCausalLM=Model)
    assert loss_of(names['best'].net) == pytest.approx(names['averaging'].best.score)
    trainer, auto_average = trainer_in(Path('ema')), names['auto_average']
    executed(METHODS, trainer=trainer, auto_average=auto_average, AutoAverage=AutoAverage)
    trainer.train()
    assert any('EMA' in (each['method'] or '') for each in mmavg.report('ema').validations)


def test_accelerate():
    accelerate = pytest.importorskip('accelerate')
    accelerate.state.AcceleratorState._reset_state(True)
    accelerator = accelerate.Accelerator(gradient_accumulation_steps=2, cpu=True)
    names = executed(ACCELERATE, accelerator=accelerator)
    averager = names['averager']
    averager.load_best()
    assert loss_of(names['model']) == names['best'].score and Path('run/swa_model_6.pth').is_file()
    averager.step()
    accelerator.load_state('run/last')
    assert averager.state_dict()['mmavg'][0]['swa_']['n_averaged'] == 6


def test_a_new_trainer(monkeypatch):
    example = ROOT / 'examples/new_trainer.py'
    assert blocks('docs/architecture.md', 'python')[1] in example.read_text()
    monkeypatch.setattr(sys, 'argv', ['new_trainer.py', 'run'])
    torch.manual_seed(0)
    names = runpy.run_path(str(example), run_name='__main__')
    averager, trainer = names['averaging'].averager, names['trainer']
    raw = trainer.evaluate()['val_loss']
    averager.load_best()
    assert averager.best.path == str(Path('run/swa_best.pt').absolute())
    assert trainer.evaluate()['val_loss'] == averager.best.score < raw
