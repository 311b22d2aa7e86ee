"""Jobs of several ranks, as a user launches them: NCCL, AMP, SyncBN and FSDP2."""

import pytest
import torch
from support import ROOT
from support.commands import as_json, free_port, on_the_gpus, printed, run, saved

from mmavg import report

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.device_count() == 1, reason='needs two cards'),
]


@pytest.mark.det
def test_two_ranks_train_resume_test_and_search_with_nccl_and_syncbn(
    request, tmp_path, capsys, device
):
    """The rehearsal has gloo, and neither AMP nor SyncBN, which need a GPU."""
    from support import detectors
    from support.runs import averaged

    folder, flags, variables = tmp_path / 'run', ['--average'], on_the_gpus(2)
    cfg = detectors.learning_config(request.getfixturevalue('shapes'), folder, epochs=4)
    cfg.custom_hooks = [dict(type='mmavg.SWAHook', prefix='mean_', begin=1, update_bn=4)]
    cfg.train_dataloader.batch_size = 4
    if device == 'cuda':
        cfg.sync_bn, cfg.env_cfg = 'torch', dict(dist_cfg=dict(backend='nccl'))
        flags.append('--amp')
    config = saved(cfg, tmp_path / 'config.py')
    train = (ROOT / 'tools/dist_train.sh', config, 2, *flags)
    run(*train, '--cfg-options', 'train_cfg.max_epochs=2', **variables)
    assert 'resumed an average of 64 samples' in run(*train, '--resume', **variables)
    assert not report(folder).problems

    info = averaged(folder / 'mean_model_4.pth')['meta']['mmavg']
    assert (info['n_averaged'], info['update_bn']) == (3, 4)
    deploy = as_json(capsys, 'report', folder)['deploy']
    test = ROOT / 'tools/dist_test.sh', config, folder, 2, '--work-dir', tmp_path / 'test'
    tested = run(*test, **variables)
    assert list(tmp_path.glob('test/*/*.json'))
    score = float(tested.rpartition('coco/bbox_mAP: ')[2].split()[0])
    assert deploy['score'] > 0.1 and score == pytest.approx(deploy['score'], abs=0.003)
    searched = printed(capsys, 'search', config, folder, '--budget', 4, '--update-bn', 2)
    assert 'scores differently' not in searched
    assert as_json(capsys, 'report', folder)['deploy']['score'] >= deploy['score']


def test_two_ranks_average_their_shards_under_fsdp2(tmp_path):
    if not hasattr(pytest.importorskip('torch.distributed.fsdp'), 'fully_shard'):
        pytest.skip('needs FSDP2')
    ports = '--master-addr', '127.0.0.1', '--master-port', free_port()
    launcher = 'python', '-m', 'torch.distributed.run', '--nproc-per-node', 2, *ports
    output = run(*launcher, '-m', 'support.fsdp2_loop', tmp_path, **on_the_gpus(2))
    assert 'The average is right.' in output and not report(tmp_path).problems
