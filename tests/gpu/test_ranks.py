"""The main job on GPUs, as a user runs it: NCCL, AMP, SyncBN, a refresh, a resume, the commands."""

import os

import pytest
import torch
from support import ROOT, detectors
from support.commands import as_json, printed, run, saved
from support.runs import averaged

pytestmark = pytest.mark.det


@pytest.mark.parametrize('device', ['cpu', pytest.param('cuda', marks=pytest.mark.cuda)])
def test_train_resume_test_and_search(shapes, tmp_path, capsys, device):
    """On the CPU, with one rank and no AMP, it shows that the test itself is sound."""
    folder, on_gpu = tmp_path / 'run', device == 'cuda'
    if not on_gpu and not os.environ.get('MMAVG_REHEARSE_CUDA'):
        pytest.skip('set MMAVG_REHEARSE_CUDA to rehearse the CUDA test on the CPU')
    cfg = detectors.learning_config(shapes, folder, epochs=4)
    cfg.custom_hooks = [dict(type='mmavg.SWAHook', prefix='mean_', begin=1, update_bn=4)]
    ranks, flags, variables = 1, ['--average'], {}
    if on_gpu:
        cfg.sync_bn, cfg.env_cfg = 'torch', dict(dist_cfg=dict(backend='nccl'))
        ranks, flags = min(2, torch.cuda.device_count()), ['--average', '--amp']
        every = ','.join(map(str, range(ranks)))
        variables = dict(CUDA_VISIBLE_DEVICES=os.environ.get('CUDA_VISIBLE_DEVICES', every))
    cfg.train_dataloader.batch_size = 8 // ranks
    config = saved(cfg, tmp_path / 'config.py')
    train = (ROOT / 'tools/dist_train.sh', config, ranks, *flags)
    run(*train, '--cfg-options', 'train_cfg.max_epochs=2', **variables)
    output = run(*train, '--resume', **variables)
    assert 'resumed an average of 64 samples' in output and 'the raw run is untouched' not in output

    info = averaged(folder / 'mean_model_4.pth')['meta']['mmavg']
    assert (info['n_averaged'], info['update_bn']) == (3, 4)
    deploy = as_json(capsys, 'report', folder)['deploy']
    tested = run(ROOT / 'tools/dist_test.sh', config, folder, ranks, **variables)
    score = float(tested.rpartition('coco/bbox_mAP: ')[2].split()[0])
    assert deploy['score'] > 0.1 and score == pytest.approx(deploy['score'], abs=0.003)
    searched = printed(capsys, 'search', config, folder, '--budget', 4, '--update-bn', 2)
    assert 'scores differently' not in searched
    assert as_json(capsys, 'report', folder)['deploy']['score'] >= deploy['score']
