"""Two real processes, on gloo and loopback. tests/gpu/test_ranks.py runs the launch scripts."""

import json

import pytest
import torch
from support import ROOT, detectors
from support.commands import free_port, mmavg, saved
from support.forking import forked, on_two_ranks
from support.reference import assert_same, differs
from support.runs import Case, averaged, toy_config

pytestmark = pytest.mark.slow
KINDS = ('swa', 'lawa', 'ema')


def probes(folder):
    return [torch.load(folder / f'rank_{rank}.probe', weights_only=True) for rank in (0, 1)]


def assert_ranks_agree(folder, step):
    first, second = probes(folder)
    assert differs(first['raw'], second['raw'])  # In their BatchNorm statistics.
    for kind in KINDS:
        assert_same(first['scored'][f'{kind}_'], second['scored'][f'{kind}_'])
        file = averaged(folder / f'{kind}_model_{step}.pth')
        assert_same(file['state_dict'], second['scored'][f'{kind}_'])
    assert f'swa_model_{step}.pth' in first['written'] and not second['written']


def three_hooks(folder, loop, **settings):
    hooks = [Case(kind, loop, folder).hook(prefix=f'{kind}_') for kind in KINDS]
    hooks[0]['update_bn'] = 2
    return toy_config(folder, loop, custom_hooks=[*hooks, dict(type='RankProbe')], **settings)


def scores_in(folder):
    return json.loads(max(folder.glob('*/*.json')).read_text())


@pytest.mark.det
def test_a_detector_trains_on_two_ranks_and_goes_on_with_one(shapes, tmp_path):
    folder = tmp_path / 'run'
    cfg = detectors.learning_config(shapes, folder, epochs=2)
    cfg.train_dataloader.batch_size = 4
    cfg.val_dataloader.dataset.indices = cfg.test_dataloader.dataset.indices = 16
    cfg.default_hooks.update(
        swa=dict(type='mmavg.SWAHook', begin=0, update_bn=4),
        lawa=dict(type='mmavg.LAWAHook', prefix='lawa_', k=4),
        ema=dict(type='mmavg.EMAHook', prefix='ema_', sigma_rel=0.05, mode='state_dict'),
    )
    config = saved(cfg, tmp_path / 'config.py')
    cfg.custom_hooks = [dict(type='RankProbe')]
    on_two_ranks(ROOT / 'tools/train.py', saved(cfg, tmp_path / 'probed.py'))
    assert_ranks_agree(folder, 2)

    last_line = max(folder.glob('*/vis_data/scalars.json')).read_text().splitlines()[-1]
    logged = json.loads(last_line)
    for kind in ('swa', 'ema'):
        mmavg('test', config, folder / f'{kind}_model_2.pth', '--work-dir', tmp_path / kind)
        margin = 0.003 * torch.cuda.is_available()  # The ranks scored on the CPU.
        tested = scores_in(tmp_path / kind)['coco/bbox_mAP']
        assert tested > 0 and abs(tested - logged[f'coco/{kind}_bbox_mAP']) <= margin

    longer = 'train_cfg.max_epochs=3', 'train_dataloader.dataset.indices=32'
    mmavg('train', config, '--resume', '--cfg-options', *longer)
    counts = [averaged(folder / f'{k}_model_3.pth')['meta']['mmavg']['n_averaged'] for k in KINDS]
    assert counts == [3, 3, 2 * 32 + 8]


def test_the_slurm_launcher_resumes_a_one_process_run(tmp_path):
    settings = dict(train_dataloader__dataset__size=32)
    first = three_hooks(tmp_path, 'epoch', epochs=2, **settings)
    first.custom_hooks.pop()
    mmavg('train', saved(first, tmp_path / 'first.py'))
    config = saved(three_hooks(tmp_path, 'epoch', **settings), tmp_path / 'config.py')
    job = dict(SLURM_NTASKS='2', SLURM_NODELIST='localhost', MASTER_PORT=free_port())
    ranks = [dict(job, SLURM_PROCID=rank, SLURM_LOCALID=rank) for rank in '01']
    forked(ROOT / 'tools/train.py', config, '--resume', '--launcher', 'slurm', each=ranks)
    assert_ranks_agree(tmp_path, 6)
    infos = [averaged(tmp_path / f'{kind}_model_6.pth')['meta']['mmavg'] for kind in KINDS]
    assert [info['n_averaged'] for info in infos] == [6, 6, 32]


def test_a_write_error_on_rank_zero_ends_every_rank(tmp_path):
    for blocked in ('swa_model_2.pth', 'swa_model_6.pth'):
        (tmp_path / blocked).mkdir()
    config = saved(three_hooks(tmp_path, 'epoch'), tmp_path / 'config.py')
    for output in on_two_ranks(ROOT / 'tools/train.py', config, succeeds=False):
        assert f'error: Could not write {tmp_path}/swa_model_6.pth' in output
    assert (tmp_path / 'swa_model_5.pth').is_file() and (tmp_path / 'ema_model_6.pth').is_file()


def test_search_and_test_on_two_ranks_agree_with_one(swa, tmp_path):
    swa.train()
    config = saved(swa.config(), tmp_path / 'config.py')
    mmavg('search', config, swa.folder, '--out-dir', tmp_path / 'one')
    search = ROOT / 'tools/search.py', config, swa.folder, '--out-dir', tmp_path / 'two'
    assert [output.count('Winner:') for output in on_two_ranks(*search)] == [1, 0]
    one, two = (averaged(tmp_path / name / 'swa_search_best.pth') for name in ('one', 'two'))
    # Their refreshes see other batches.
    weights = ({k: v for k, v in f['state_dict'].items() if 'running' not in k} for f in (one, two))
    assert_same(*weights)

    best = tmp_path / 'two/swa_search_best.pth'
    on_two_ranks(ROOT / 'tools/test.py', config, best, '--work-dir', tmp_path / 'test')
    score = two['meta']['mmavg']['metrics']['toy/mAP']
    assert scores_in(tmp_path / 'test')['toy/mAP'] == pytest.approx(score)
