import os
from pathlib import Path

import pytest
import torch
from support import ROOT, detectors
from support.commands import mmavg
from support.reference import assert_close, combine, differs, uniform
from support.runs import averaged
from support.toy import At, Recorder, snapshot

from mmavg import add_swa_phase
from mmavg.integrations.mmengine.config import build_runner, load_config
from mmavg.integrations.mmengine.loading import reading_safely

pytestmark = pytest.mark.det
RECIPES = sorted((ROOT / 'configs/swa').glob('*.py'))
PEAKS = dict(mask=0.02, faster=0.02, retinanet=0.01, fcos=0.01, vfnet=0.01, yolov3=0.001)
BCCD = Path(os.environ.get('BCCD_ROOT', ROOT / 'data/bccd'))


def test_there_is_a_recipe_for_each_model_of_the_paper():
    assert len(RECIPES) == 17


@pytest.mark.parametrize('path', RECIPES, ids=lambda path: path.stem)
def test_a_recipe_adds_12_cycles_at_the_paper_s_rate(path):
    cfg = load_config(str(path))
    base = 273 if 'yolov3' in path.name else 24 if '_2x_' in path.name else 12
    peak = PEAKS[path.name.replace('-', '_').split('_')[0]]
    assert cfg.optim_wrapper.optimizer.lr == cfg.param_scheduler[-1].lr == peak
    assert cfg.model.backbone.depth == int(path.name.split('_')[1][1:])
    assert cfg.train_cfg.max_epochs == base + 12
    assert cfg.default_hooks.swa == dict(type='mmavg.SWAHook')
    assert cfg.param_scheduler[-1].begin == base
    assert cfg.param_scheduler[-2].milestones == {12: [8, 11], 24: [16, 22], 273: [218, 246]}[base]


def train(cfg, *hooks):
    runner, recorder = build_runner(cfg), Recorder()
    for hook in (recorder, *hooks):
        runner.register_hook(hook)
    runner.train()
    return recorder


FAMILIES = [p for p in RECIPES if 'r50' in p.name or '320' in p.name]


@pytest.mark.parametrize('path', FAMILIES, ids=lambda path: path.stem)
@pytest.mark.slow
def test_each_family_trains_averages_and_scores(path, shapes, tmp_path, monkeypatch):
    from mmdet.models import Darknet

    cfg = detectors.shrunk(path, shapes, tmp_path)
    if cfg.model.backbone.type == 'Darknet':  # It has no setting for its size.
        monkeypatch.setitem(Darknet.arch_settings, 53, ((1,) * 5, ((32, 32),) * 5))
        cfg.model.neck.update(in_channels=[32] * 3, out_channels=[32] * 3)
        cfg.model.bbox_head.update(in_channels=[32] * 3, out_channels=[32] * 3)
    cfg.train_cfg.update(max_epochs=3, val_interval=3)
    cfg.default_hooks.swa.begin = cfg.param_scheduler[-1].begin = 1
    cfg.param_scheduler[-1].lr = cfg.optim_wrapper.optimizer.lr
    recorder = train(cfg)
    assert {'coco/bbox_mAP', 'coco/swa_bbox_mAP'} <= set(recorder.metrics[-1])
    assert ('coco/swa_segm_mAP' in recorder.metrics[-1]) == ('mask' in path.name)
    assert [groups[0] for groups in recorder.rates[2:]] == pytest.approx([1e-5, 0.505e-5] * 2)
    expected = combine([recorder.states[4], recorder.states[6]], uniform(2))
    assert_close(averaged(tmp_path / 'swa_best.pth')['state_dict'], expected, 1e-5)


@pytest.mark.parametrize('method, model', [('lawa', 'rtmdet_s'), ('ema', 'yolox_s')])
@pytest.mark.slow
def test_a_refresh_leaves_mosaic_training_bit_identical(method, model, shapes, tmp_path):
    recorders = []
    for name in ('watched', 'plain'):
        path = ROOT / f'configs/{method}/{model}_{method}_coco.py'
        cfg = detectors.shrunk(path, shapes, tmp_path / name)
        stock = [hook for hook in cfg.custom_hooks if hook.type == 'EMAHook']
        assert (len(stock), len(cfg.custom_hooks) > len(stock)) == (method == 'lawa', True)
        cfg.custom_hooks, cfg.train_cfg.val_interval = stock, 1
        cfg.model.backbone.widen_factor = 0.125
        cfg.model.neck.in_channels = [32, 64, 128]
        cfg.default_hooks.swa.update_bn = 2
        if name == 'plain':
            del cfg.default_hooks['swa']
        recorders.append(train(cfg))
    assert averaged(tmp_path / 'watched/swa_model_2.pth')['meta']['mmavg']['update_bn'] == 2
    assert torch.cuda.is_available() or not differs(*(each.states[4] for each in recorders))


@pytest.mark.parametrize(
    'name',
    ['faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py', 'dino/dino-4scale_r50_8xb2-12e_coco.py'],
)
@pytest.mark.slow
def test_a_refresh_reaches_only_the_layers_that_train(name, shapes, tmp_path):
    cfg = detectors.shrunk(f'mmdet::{name}', shapes, tmp_path)
    cfg.model.backbone.update(norm_eval=False, frozen_stages=1)
    if 'dino' in name:
        cfg.model.num_queries = 20
        cfg.model.encoder.num_layers = cfg.model.decoder.num_layers = 1
    cfg.default_hooks.swa = dict(type='mmavg.SWAHook', update_bn=2)
    means, initial = [], {}

    def watch(runner):
        def record(layer, inputs):
            if layer.training and not torch.is_grad_enabled():
                means.append(inputs[0].mean((0, 2, 3)).cpu())

        runner.model.backbone.bn1.running_var.fill_(1.5)
        runner.model.backbone.layer2[0].bn1.register_forward_pre_hook(record)
        initial.update(snapshot(runner.model))

    train(cfg, At('before_train', watch))
    saved = averaged(tmp_path / 'swa_model_2.pth')['state_dict']
    assert len(means) == 2
    torch.testing.assert_close(saved['backbone.layer2.0.bn1.running_mean'], sum(means) / 2)
    assert torch.equal(saved['backbone.bn1.running_var'], initial['backbone.bn1.running_var'])


@pytest.mark.parametrize('load_from, switch', [(None, 280), ('zoo.pth', 0)])
def test_a_phase_keeps_the_switch_away_from_mosaic_where_it_was(load_from, switch):
    rtmdet, yolox = (
        add_swa_phase(load_config(f'mmdet::{name}'), 12, load_from=load_from)
        for name in ('rtmdet/rtmdet_s_8xb32-300e_coco.py', 'yolox/yolox_s_8xb8-300e_coco.py')
    )
    assert rtmdet.custom_hooks[1].switch_epoch == switch
    assert yolox.custom_hooks[0].num_last_epochs == 15 + 12


@pytest.mark.skipif(not BCCD.is_dir(), reason='needs BCCD at BCCD_ROOT')
@pytest.mark.parametrize('name', ['swa', 'lawa', 'ema'])
@pytest.mark.slow
def test_the_bccd_configs_train_and_test(name, tmp_path, monkeypatch):
    monkeypatch.setenv('BCCD_ROOT', str(BCCD))
    few = {f'{split}_dataloader.dataset.indices': 8 for split in ('train', 'val', 'test')}
    settings = {**few, 'train_cfg.max_epochs': 2, 'model.test_cfg.score_thr': 0.0}
    cfg = load_config(str(ROOT / f'configs/bccd/rtmdet_micro_{name}.py'), settings)
    cfg.work_dir, cfg.default_hooks.swa.begin = str(tmp_path), 0
    if name == 'swa':
        with pytest.raises(ValueError, match='Lower begin'):
            train(cfg)
        cfg.param_scheduler[-1].begin = 1
    assert 'coco/swa_bbox_mAP' in train(cfg).metrics[-1]
    cfg.load_from = str(tmp_path / 'swa_best.pth')
    with reading_safely():
        assert 'coco/bbox_mAP' in build_runner(cfg).test()
    assert cfg.test_dataloader.dataset.ann_file == 'test.json'


@pytest.mark.slow
def test_the_config_for_own_data_trains_and_scores(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path('data').mkdir()
    Path('data/mine').symlink_to(shapes)
    text = (ROOT / 'configs/own_data/rtmdet_tiny.py').read_text()
    cards = "('nine', 'ten', 'jack', 'queen', 'king', 'ace')"
    Path('mine.py').write_text(text.replace(cards, "('circle', 'square', 'triangle')"))
    shorter = [f'{split}_dataloader.dataset.indices=16' for split in ('train', 'val')]
    shorter += [
        'train_cfg.max_epochs=2',
        'model.test_cfg.score_thr=0',
        'default_hooks.swa.budget=0',
    ]
    mmavg('train', 'mine.py', '--average', '--work-dir', 'run', '--cfg-options', *shorter)
    assert 'coco/bbox_mAP' in averaged('run/swa_best.pth')['meta']['mmavg']['metrics']
