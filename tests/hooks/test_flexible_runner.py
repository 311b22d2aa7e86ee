"""FlexibleRunner in one process, and with DDP and FSDP on two ranks."""

import pytest
import torch
from support import ROOT, reference
from support.commands import as_json, error_of, mmavg, printed, saved
from support.forking import on_two_ranks
from support.reference import assert_close
from support.runs import NOISY, Case, averaged

NEEDS_CPU_SHARDING = pytest.mark.skipif(torch.__version__ < '2.6', reason='cannot shard on a CPU')


def flexible(case, tmp_path, name='config.py', **settings):
    cfg = case.config(runner_type='FlexibleRunner', env_cfg={}, model__tied=False, **settings)
    cfg.custom_hooks = [*cfg.get('custom_hooks', []), dict(type='WholeRecorder')]
    return saved(cfg, tmp_path / name)


def states_in(folder):
    return {int(path.stem): torch.load(path) for path in folder.glob('*.state')}


def assert_commands_work(case, config, capsys):
    """All on one device."""
    deploy = as_json(capsys, 'report', case.folder)['deploy']
    assert f'toy/mAP: {deploy["score"]:.4f}' in printed(capsys, 'test', config, case.folder)
    logged = averaged(case.file(6))['meta']['mmavg']['metrics']['toy/mAP']
    assert f'toy/mAP: {logged:.4f}' in printed(capsys, 'test', config, case.file(6))


def assert_checkpoints_average(case, config, capsys):
    for index, options in enumerate((['--last', 6], ['--from-state', 'swa_'])):
        out = case.folder.parent / f'{index}.pth'
        mmavg('average', case.folder, *options, '-o', out)
        assert_close(averaged(out)['state_dict'], averaged(case.file(6))['state_dict'])
    assert 'scores differently' not in printed(capsys, 'search', config, case.folder, '--budget', 3)


def test_one_process_trains_and_resumes(case, tmp_path, capsys):
    mmavg('train', flexible(case, tmp_path, epochs=3))
    config = flexible(case, tmp_path)
    mmavg('train', config, '--resume')
    assert_close(averaged(case.file(6))['state_dict'], case.expected(states_in(case.folder)))
    assert_commands_work(case, config, capsys)


@pytest.mark.slow
def test_ddp_goes_on_from_a_checkpoint(swa, tmp_path, capsys):
    settings = dict(train_dataloader__dataset__size=32, hook=dict(max_keep_ckpts=1), **NOISY)
    mmavg('train', flexible(swa, tmp_path, epochs=2, train_dataloader__batch_size=8, **settings))
    config = flexible(swa, tmp_path, **settings)
    on_two_ranks(ROOT / 'tools/train.py', config, '--resume')
    assert_close(averaged(swa.file(6))['state_dict'], swa.expected(states_in(swa.folder)))
    assert_commands_work(swa, config, capsys)
    assert_checkpoints_average(swa, config, capsys)


@NEEDS_CPU_SHARDING
@pytest.mark.parametrize('state_dict_cfg', ['full', 'local'])
@pytest.mark.slow
def test_fsdp_writes_whole_files(swa, tmp_path, capsys, state_dict_cfg):
    policy = dict(type='size_based', min_num_params=15)
    strategy = dict(type='FSDPStrategy', state_dict_cfg=state_dict_cfg)
    strategy['model_wrapper'] = dict(auto_wrap_policy=policy)
    lawa = Case('lawa', 'epoch', swa.folder)
    hooks = [lawa.hook(prefix='lawa_'), dict(type='mmavg.AutoAverageHook', prefix='auto_')]
    settings = dict(strategy=strategy, custom_hooks=hooks, train_dataloader__dataset__size=32)
    config = flexible(swa, tmp_path, **settings)
    output = ''.join(on_two_ranks(ROOT / 'tools/train.py', config))
    assert 'ERROR' not in output and 'BatchNorm refreshed' in output
    states = states_in(swa.folder)
    assert_close(averaged(swa.file(6))['state_dict'], swa.expected(states))
    assert_close(averaged(swa.file(6, 'lawa_'))['state_dict'], lawa.expected(states))
    expected = reference.combine([states[t] for t in range(1, 25)], reference.power(24, 0.05))
    assert_close(averaged(swa.file(6, 'auto_'))['state_dict'], expected)
    assert_commands_work(swa, config, capsys)
    if state_dict_cfg == 'full':
        assert_checkpoints_average(swa, config, capsys)
    else:
        assert "state_dict_cfg='full'" in error_of(capsys, 'search', config, swa.folder)


@NEEDS_CPU_SHARDING
@pytest.mark.slow
def test_shards_are_averaged_and_failures_shared_on_two_ranks(tmp_path):
    output = ''.join(on_two_ranks(ROOT / 'tests/support/two_ranks.py', tmp_path))
    assert output.count('passed: ') == 2 * 8
