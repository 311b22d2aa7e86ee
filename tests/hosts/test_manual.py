"""The manual's examples for the other trainers."""

import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from support import ROOT
from support.manual import blocks, check_docstring, executed
from support.plain import Net, batches, loss_of, snapshot
from support.reference import assert_same

import mmavg

LOOP, LIGHTNING, LIGHTNING_AVERAGE, TRAINER, ACCELERATE, METHODS = blocks(
    'docs/trainers.md', 'python'
)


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
    executed(LIGHTNING_AVERAGE, **names)
    average = Module.load_from_checkpoint(next(Path().rglob('swa_best.ckpt')))
    assert_same(snapshot(names['module']), snapshot(average))

    example = next(each for each in blocks('docs/finished-runs.md', 'python') if 'Trainer' in each)
    found = executed(example, Trainer=trainer, module=Module(), data=Data())['result']
    assert loss_of(Module.load_from_checkpoint(found.deploy.path).net) == pytest.approx(
        found.deploy.score
    )

    quiet = partial(trainer, enable_model_summary=False, enable_progress_bar=False)
    check_docstring(names['AutoAverage'], Trainer=quiet, module=Module(), data=Data())


def test_the_trainer_and_a_method_of_your_choice():
    pytest.importorskip('transformers')
    pytest.importorskip('lightning')
    from support.on_transformers import Model, trainer_in

    from mmavg.lightning import AutoAverage

    names = executed(TRAINER, trainer=trainer_in(Path('out')), AutoModelForCausalLM=Model)
    assert loss_of(names['best'].net) == pytest.approx(names['averaging'].best.score)
    assert_same(*(snapshot(Model.from_pretrained(p)) for p in ('model', 'out/_mmavg/swa_best')))
    trainer, auto_average = trainer_in(Path('ema')), names['auto_average']
    executed(METHODS, trainer=trainer, auto_average=auto_average, AutoAverage=AutoAverage)
    trainer.train()
    assert any('EMA' in (each['method'] or '') for each in mmavg.report('ema').validations)
    check_docstring(auto_average, trainer=trainer_in(Path('example')))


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


def test_without_a_validation_set():
    loop, saving = blocks('docs/without-validation.md', 'python')
    names = executed(loop, sample=snapshot)
    assert_same(names['pictures'], torch.load(names['result'].path)['state_dict'])
    assert_same(snapshot(names['model']), names['pictures'])

    (net := Net()).save_pretrained = lambda path: torch.save(net.state_dict(), path)
    averager = executed(saving, model=net)['averager']
    averager.step()
    assert averager.finish().path == str(Path('run/swa_best').absolute())
    assert_same(torch.load('run/swa_best'), snapshot(net))


@pytest.mark.parametrize('use_warmup', [False, True])
def test_the_equivalents_of_timm_s_and_diffusers_emas(use_warmup):
    timm_utils = pytest.importorskip('timm.utils')
    diffusers_utils = pytest.importorskip('diffusers.training_utils')
    warm_up = executed(blocks('docs/migration.md', 'python')[-1])['PowerWarmUp']
    method = warm_up(0.8) if use_warmup else mmavg.Exponential(decay=0.8)
    ours = mmavg.Averager(layer := torch.nn.Linear(2, 2), work_dir='run', method=method)
    of_timm = timm_utils.ModelEmaV3(layer, decay=0.8, use_warmup=use_warmup)
    of_diffusers = diffusers_utils.EMAModel(layer.parameters(), decay=0.8, use_ema_warmup=True)
    for step in range(1, 30):
        layer.weight.data += step
        ours.step()
        of_timm.update(layer, step)
        of_diffusers.step(layer.parameters())
        with ours.applied():
            torch.testing.assert_close(layer.weight, of_timm.module.weight)
            if use_warmup:
                torch.testing.assert_close(layer.weight, of_diffusers.shadow_params[0])
