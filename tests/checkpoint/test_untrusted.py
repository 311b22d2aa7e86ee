"""What a file could have run without being a forbidden object: its texts, and TorchScript."""

import os

import pytest
import torch
from support.commands import error_of, mmavg, saved
from support.runs import averaged, load
from support.toy import Toy

from mmavg import InputError, WeightMemory, build_runner, export, load_config
from mmavg.cli import main


def rewrite_meta(path, **entries):
    checkpoint = load(path)
    checkpoint['meta'].update(entries)
    torch.save(checkpoint, path)


def write_a_program(path):
    torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)).save(str(path))


@pytest.mark.parametrize('how', ['the command', 'the command without a hook', 'a runner'])
def test_a_resume_runs_no_config_text(swa, tmp_path, how):
    swa.train(epochs=1)
    marker = tmp_path / 'ran'
    rewrite_meta(swa.checkpoint(1), config=f'x = open({str(marker)!r}, "w").close()\n')
    if how == 'a runner':
        swa.train(epochs=2, resume=True)
    else:
        cfg = swa.config(epochs=2, hook=None if 'without' in how else ())
        mmavg('train', saved(cfg, tmp_path / 'config.py'), '--resume', swa.checkpoint(1))
    assert swa.checkpoint(2).is_file() and not marker.exists()


@pytest.mark.parametrize('argument', ['method', 'eval_hook'])
@pytest.mark.parametrize('scope', ['', 'mmavg.'])
def test_a_hook_that_a_resume_restores_builds_only_mmavg_s_parts(swa, tmp_path, argument, scope):
    config, marker = (
        saved(swa.config(hook=None, epochs=1), tmp_path / 'config.py'),
        tmp_path / 'ran',
    )
    mmavg('train', config, '--average')
    call = {argument: dict(type=f'{scope}os.mkdir', path=str(marker))}
    hook = dict(type='mmavg.AveragingHook', **call)
    rewrite_meta(swa.checkpoint(1), cfg=f'custom_hooks = [{hook!r}]\n')
    longer = ['--resume', '--cfg-options', 'train_cfg.max_epochs=2']
    assert main(['train', str(config), *longer]) == 1 and not marker.exists()


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.makedirs, (self.path, 0o777, True)


@pytest.mark.parametrize('how', ['resume=True', 'a call', 'FlexibleRunner'])
def test_a_script_s_resume_unpickles_no_code_unless_torch_is_told_to(
    swa, tmp_path, monkeypatch, how
):
    settings = dict(runner_type=how, env_cfg={}) if how == 'FlexibleRunner' else {}
    build_runner(swa.config(epochs=1, **settings)).train()
    rewrite_meta(path := str(swa.checkpoint(1)), note=MakesAFolder(marker := tmp_path / 'ran'))

    def resume():
        runner = build_runner(swa.config(epochs=2, resume=True, load_from=path, **settings))
        runner.resume(path) if how == 'a call' else runner.train()

    with pytest.raises(InputError, match='makedirs'):
        resume()
    assert not marker.exists()
    monkeypatch.setenv('TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD', '1')
    resume()
    assert marker.exists()


def test_no_command_opens_torchscript(swa, tmp_path, capsys, monkeypatch):
    swa.train(epochs=1)
    write_a_program(program := tmp_path / 'program.pth')
    monkeypatch.setattr(torch.jit, 'load', pytest.fail)
    config, out = saved(swa.config(), tmp_path / 'config.py'), ('-o', tmp_path / 'out.pth')
    for command in (
        ('test', config, program),
        ('train', config, '--resume', program),
        ('train', config, '--cfg-options', f'load_from={program}'),
        ('train', config, '--swa-from', program, '--work-dir', tmp_path / 'phase'),
        ('compare', config, swa.best, program),
        ('average', swa.best, program, *out),
        ('export', program, *out),
    ):
        assert 'is a TorchScript program' in error_of(capsys, *command)


def test_a_saved_memory_is_no_torchscript(tmp_path, monkeypatch):
    write_a_program(tmp_path / 'weight_memory.pth')
    monkeypatch.setattr(torch.jit, 'load', pytest.fail)
    with pytest.raises(InputError, match='TorchScript'):
        WeightMemory(2).load(tmp_path)


def test_an_export_has_no_tracker_s_settings(tmp_path):
    text = """
model = dict(type='Toy')
server = 'https://ann:hunter2@tracker.example/x'
vis_backends = [
    dict(type='LocalVisBackend'),
    dict(type='MLflowVisBackend', tracking_uri='https://ann:hunter2@tracker.example/x'),
]
visualizer = dict(
    type='Visualizer',
    vis_backends=[
        dict(type='NeptuneVisBackend', init_kwargs=dict(api_token='hunter3')),
        dict(type='LocalVisBackend'),
    ],
)
custom_hooks = [dict(type='MMDetWandbHook', init_kwargs=dict(entity='hunter5'))]
data_root = 's3://ann:hunter4@bucket/data'
"""
    torch.save(dict(state_dict=Toy().state_dict(), meta=dict(cfg=text)), tmp_path / 'in.pth')
    shipped = export(tmp_path / 'in.pth', tmp_path / 'out.pth').path
    settings = {}
    exec(text := averaged(shipped)['meta']['cfg'], settings)
    assert 'hunter' not in text and 'tracker.example' not in text
    assert settings['model'] == dict(type='Toy') and settings['visualizer']['type'] == 'Visualizer'


@pytest.mark.det
@pytest.mark.parametrize(
    'name', ['rtmdet/rtmdet_s_8xb32-300e_coco.py', 'mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py']
)
def test_an_export_keeps_all_else_of_a_real_config(tmp_path, name):
    cfg = load_config(f'mmdet::{name}')
    text = ''.join(f'{key} = {value!r}\n' for key, value in cfg.to_dict().items())
    torch.save(dict(state_dict=Toy().state_dict(), meta=dict(cfg=text)), tmp_path / 'in.pth')
    shipped, expected = {}, cfg.to_dict()
    exec(
        averaged(export(tmp_path / 'in.pth', tmp_path / 'out.pth').path)['meta']['cfg'], {}, shipped
    )
    del expected['vis_backends'], expected['visualizer']['vis_backends']
    del expected['resume'], expected['load_from']
    assert shipped == expected
