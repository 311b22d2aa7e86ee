"""mmavg beside diffusers' `EMAModel`, on diffusers' folders, and in the example."""

import json
import runpy
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from support import ROOT, reference
from support.plain import Killed, snapshot
from support.reference import assert_close, assert_same

import mmavg

diffusers = pytest.importorskip('diffusers')
accelerate = pytest.importorskip('accelerate')
from diffusers import UNet2DModel  # noqa: E402
from diffusers.training_utils import EMAModel  # noqa: E402


@pytest.fixture(autouse=True)
def new_accelerator():
    accelerate.state.AcceleratorState._reset_state(True)
    torch.manual_seed(0)


def tiny_unet():
    blocks = dict(down_block_types=['DownBlock2D'], up_block_types=['UpBlock2D'])
    return UNet2DModel(4, block_out_channels=[4], norm_num_groups=2, add_attention=False, **blocks)


def opened(folder, subfolder='unet'):
    return snapshot(UNet2DModel.from_pretrained(folder, subfolder=subfolder))


def wander(unet):
    for parameter in unet.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)


@pytest.mark.parametrize('decay', [0.8, 0.9999])
def test_the_warm_up_is_that_of_ema_model(tmp_path, decay):
    unet, method = tiny_unet(), mmavg.Exponential(decay=decay, warmup=True)
    ours = mmavg.Averager(unet, work_dir=tmp_path, method=method)
    theirs = EMAModel(unet.parameters(), decay=decay)
    for _ in range(60):
        wander(unet)
        ours.step()
        theirs.step(unet.parameters())
        with ours.applied():
            torch.testing.assert_close(list(unet.parameters()), theirs.shadow_params)


def diffusers_run(folder, has_ema=False, has_averager=False):
    """Four checkpoints, as diffusers' training scripts save them. Returns their raw weights."""
    accelerator, unet, states = accelerate.Accelerator(cpu=True), tiny_unet(), []
    accelerator.prepare(unet)
    ema = EMAModel(unet.parameters(), model_cls=UNet2DModel, model_config=unet.config)
    averager = mmavg.Averager(unet, work_dir=folder, save=UNet2DModel.save_pretrained)
    if has_averager:
        accelerator.register_for_checkpointing(averager)

    def save(models, weights, path):
        weights.clear()
        unet.save_pretrained(f'{path}/unet')
        if has_ema:
            ema.save_pretrained(f'{path}/unet_ema')

    accelerator.register_save_state_pre_hook(save)
    for step in range(1, 41):
        wander(unet)
        ema.step(unet.parameters())
        if has_averager:
            averager.step()
        if step % 10 == 0:
            accelerator.save_state(f'{folder}/checkpoint-{step}')
            states.append(snapshot(unet))
    if has_averager:
        averager.finish()
    return states


def scorer_of_distance_from(target):
    def evaluate(unet):
        return {'loss': sum((v - target[k]).square().sum() for k, v in unet.state_dict().items())}

    return mmavg.Scorer(tiny_unet(), evaluate)


def test_a_run_s_own_ema_competes_and_is_exported(tmp_path):
    states = diffusers_run(folder := tmp_path / 'run', has_ema=True)
    ema = opened(folder / 'checkpoint-40', 'unet_ema')
    found = mmavg.search(scorer_of_distance_from(ema), folder)
    assert (found.deploy.score, found.deploy.weights) == (0, 'stock EMA')
    assert "diffusers' EMAModel" in str(found)
    assert_same(opened(mmavg.export(folder, tmp_path / 'shipped').path), ema)
    assert_same(opened(mmavg.average(folder, from_state='stock', out=tmp_path / 'ema').path), ema)
    mean = mmavg.average(folder, last=2, out=tmp_path / 'mean').path
    assert_close(opened(mean), reference.combine(states[2:], [0.5, 0.5]))
    assert not (tmp_path / 'mean/unet_ema').exists()


def test_raw_weights_that_beat_the_run_s_ema_are_exported_raw(tmp_path):
    states = diffusers_run(folder := tmp_path / 'run', has_ema=True)
    assert mmavg.search(scorer_of_distance_from(states[-1]), folder).deploy.score == 0
    assert_same(opened(mmavg.export(folder, tmp_path / 'shipped').path), states[-1])


def test_the_commands_use_an_averager_inside_the_checkpoints(tmp_path):
    diffusers_run(folder := tmp_path / 'run', has_averager=True)
    average = opened(folder / 'swa_best', None)
    assert_same(opened(mmavg.average(folder, from_state=True, out=tmp_path / 'a').path), average)
    assert_close(
        opened(mmavg.average(folder, sigma_rel=0.05, out=tmp_path / 'b').path), average, 1e-4
    )
    wide = opened(mmavg.average(folder, sigma_rel=0.125, out=tmp_path / 'c').path)
    found = mmavg.search(scorer_of_distance_from(wide), folder)
    assert 'sigma_rel 0.125, from the stored averages' in found.winner['name']
    assert_close(opened(mmavg.export(folder, tmp_path / 'shipped').path), wide)


def test_a_lora_loop_saves_its_adapter_alone(tmp_path):
    peft = pytest.importorskip('peft')
    from support.tiny_transformers import gpt2

    lora = peft.LoraConfig(target_modules=['c_attn'], fan_in_fan_out=True)
    model, tokens = peft.get_peft_model(gpt2(), lora), torch.arange(4, 10)[None]

    def evaluate(model):
        return {'loss': model.eval()(tokens, labels=tokens).loss.item()}

    averager = mmavg.Averager(model, evaluate, tmp_path, save=peft.PeftModel.save_pretrained)
    for _ in range(8):
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.data += torch.randn_like(parameter)
        averager.step()
        averager.validate()
    best = averager.finish()
    assert [each.name for each in tmp_path.glob('swa_best/*.safetensors')] == [
        'adapter_model.safetensors'
    ]
    assert evaluate(peft.PeftModel.from_pretrained(gpt2(), best.path))['loss'] == best.score
    averager.load_average()
    assert evaluate(model) == evaluate(
        peft.PeftModel.from_pretrained(gpt2(), tmp_path / 'swa_best')
    )


@pytest.mark.slow
def test_the_example_resumes_after_a_kill_and_rebuilds_another_length(tmp_path, monkeypatch):
    def run_example(name):
        accelerate.state.AcceleratorState._reset_state(True)
        monkeypatch.setattr(sys, 'argv', ['diffusion.py', str(tmp_path), str(tmp_path / name), '8'])
        runpy.run_path(str(ROOT / 'examples/diffusion.py'), run_name='__main__')

    (tmp_path / 'images').mkdir()
    pixels = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / 'images/a.png')
    boxes = [dict(image_id=1, bbox=[corner, corner, 16, 16]) for corner in range(4)]
    coco = dict(images=[dict(id=1, file_name='a.png')], annotations=boxes)
    (tmp_path / 'train.json').write_text(json.dumps(coco))
    monkeypatch.syspath_prepend(ROOT / 'examples')
    import card_pictures

    monkeypatch.setattr(card_pictures, 'SAMPLING_STEPS', 1)
    run_example('whole')
    loss, steps = card_pictures.denoising_loss, iter(range(5))

    def dying_loss(*arguments):
        if next(steps, None) is None:
            raise Killed
        return loss(*arguments)

    with mock.patch('card_pictures.denoising_loss', dying_loss), pytest.raises(Killed):
        run_example('resumed')
    for _ in range(2):  # The second start finds a finished run.
        run_example('resumed')
    whole, resumed = tmp_path / 'whole', tmp_path / 'resumed'
    assert_same(opened(resumed / 'swa_best', None), opened(whole / 'swa_best', None))
    assert_same(opened(resumed / 'longer'), opened(whole / 'longer'))
    assert (resumed / 'pictures-8.png').read_bytes() == (resumed / 'pictures.png').read_bytes()
    longer, default = opened(whole / 'longer'), opened(whole / 'swa_best', None)
    assert not torch.equal(longer['conv_in.weight'], default['conv_in.weight'])
