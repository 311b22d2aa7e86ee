"""The contract under FSDP2 and DeepSpeed ZeRO. support/sharded_launch.py makes the runs."""

import os
import pickle
import shutil
from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import load_file
from support import commands, reference
from support.commands import error_of
from support.hosts import host_named
from support.plain import Net, loss_of, snapshot
from support.reference import assert_close, assert_same

import mmavg

if not all(map(find_spec, ('deepspeed', 'lightning', 'transformers'))):
    pytest.skip('needs DeepSpeed and both trainers', allow_module_level=True)
from support import sharded
from support.sharded_launch import METHODS, methods_of

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group('sharded')]
RUNS = [(*case, method) for case in sharded.CASES for method in methods_of(*case)]


def launch(ranks, *arguments):
    ports = '--master-addr', '127.0.0.1', '--master-port', commands.free_port()
    launcher = 'python', '-m', 'torch.distributed.run', '--nproc-per-node', ranks, *ports
    return commands.run(*launcher, '-m', 'support.sharded_launch', *arguments, DS_ACCELERATOR='cpu')


@pytest.fixture(scope='module')
def root(tmp_path_factory):
    launch(2, folder := tmp_path_factory.mktemp('sharded'))
    return folder


@pytest.fixture(autouse=True)
def without_batchnorm():
    with sharded.without_batchnorm():
        yield


def outcome_of(root, *case):
    return torch.load(f'{sharded.folder_of(root, *case)}.outcome', weights_only=False)


def weights_of(trainer, path):
    return snapshot(host_named(trainer.replace('accelerate', 'loop')).open(path))


@pytest.mark.parametrize('trainer, sharding, method', RUNS)
def test_the_promises_hold_and_the_results_are_an_unsharded_run_s(root, trainer, sharding, method):
    names = 'plain', method, f'{method} resumed'
    plain, watched, resumed = (outcome_of(root, trainer, sharding, name) for name in names)
    whole = outcome_of(root, trainer.replace('accelerate', 'loop'), None, method)
    assert_same(watched.raw, plain.raw)
    assert watched.raw_scores == plain.raw_scores == pytest.approx(whole.raw_scores, rel=1e-5)
    assert watched.averaged_scores == pytest.approx(whole.averaged_scores, rel=1e-5)
    assert len(watched.averaged_scores) == 3 and watched.averaged_scores != watched.raw_scores
    assert resumed.averaged_scores[-2:] == watched.averaged_scores[-2:]

    folders = [sharded.folder_of(root, trainer, sharding, name) for name in names[1:]]
    for folder, outcome in zip(folders, (watched, resumed)):
        found, best = mmavg.report(folder), outcome.best
        assert (found.problems, found.deploy) == ([], best)
        assert (best.weights, best.step) == (whole.best.weights, whole.best.step)
        assert_close(weights_of(trainer, best.path), weights_of(trainer, whole.best.path), 1e-5)
        (net := Net()).load_state_dict(weights_of(trainer, best.path))
        assert loss_of(net) == pytest.approx(best.score, rel=1e-5)
    assert_same(*(weights_of(trainer, next(each.rglob('swa_model_12*'))) for each in folders))


def test_three_ranks_resume_what_two_have_saved(root):
    launch(3, root)
    for method in METHODS:
        loaded, state, scores = torch.load(root / f'{method} on three.outcome', weights_only=False)
        (ours,), (theirs,) = (each['mmavg'] for each in (state, loaded))
        for part in ('average', 'other_widths'):
            torch.testing.assert_close(ours['swa_'][part], theirs['swa_'][part], rtol=0, atol=0)
        expected = outcome_of(root, 'loop', 'FSDP2', method).averaged_scores[1]
        assert scores['swa_loss'] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize('trainer', ['loop', 'accelerate', 'transformers', 'lightning'])
def test_distributed_checkpoints_are_averaged_and_exported_in_one_process(root, tmp_path, trainer):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    folder, states = sharded.folder_of(root, trainer, 'FSDP2', 'plain'), []
    *_, previous, last = sorted(
        {p.parent for p in folder.rglob('.metadata') if 'optimizer' not in str(p.parent.name)},
        key=lambda p: (len(str(p)), p),
    )
    for each in (previous, last):
        dcp_to_torch_save(each, tmp_path / 'whole.pt')
        saved = torch.load(tmp_path / 'whole.pt', weights_only=False)
        states.append(saved.get('model') or saved['state_dict'])
    mmavg.average(folder, last=2, out=tmp_path / 'mean')
    expected = reference.combine(states, [0.5, 0.5])
    torch.testing.assert_close(
        load_file(tmp_path / 'mean/model.safetensors'), expected, check_dtype=False
    )
    shipped = mmavg.export(last, tmp_path / 'last.ckpt').path
    torch.testing.assert_close(
        dict(torch.load(shipped)['state_dict']), dict(states[1]), rtol=0, atol=0
    )
    if trainer == 'lightning':
        assert_same(weights_of(trainer, shipped), outcome_of(root, trainer, 'FSDP2', 'plain').raw)


def test_a_large_result_is_written_in_shards(root, tmp_path, monkeypatch):
    monkeypatch.setattr('mmavg.checkpoint.model_folders.SHARD_BYTES', 100)
    mmavg.export(sharded.folder_of(root, 'loop', 'FSDP2', 'plain') / 'epoch_3', tmp_path / 'shards')
    mmavg.export(tmp_path / 'shards', tmp_path / 'model.pth')
    assert len(list(tmp_path.glob('shards/*.safetensors'))) > 1
    expected = outcome_of(root, 'loop', 'FSDP2', 'plain').raw
    torch.testing.assert_close(
        dict(torch.load(tmp_path / 'model.pth')['state_dict']), dict(expected)
    )


@pytest.mark.parametrize('damaged', ['.metadata', '__1_0.distcp'])
def test_a_folder_runs_no_code_and_a_damaged_one_is_named(root, tmp_path, capsys, damaged):
    class Program:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / 'ran'),)

    folder = shutil.copytree(
        sharded.folder_of(root, 'loop', 'FSDP2', 'plain') / 'epoch_3', tmp_path / 'a'
    )
    (folder / damaged).write_bytes(pickle.dumps(Program()))
    assert damaged in error_of(capsys, 'export', folder, '-o', tmp_path / 'model.pth')
    assert [path.name for path in tmp_path.iterdir()] == ['a']


def test_a_deepspeed_without_the_needed_names_and_fsdp1_are_refused(tmp_path):
    (net := Net()).head.weight.ds_id = 0
    with pytest.raises(mmavg.InputError, match='DeepSpeed lacks a part that mmavg needs'):
        mmavg.Averager(net, dict, tmp_path)
    with pytest.raises(mmavg.InputError, match='Use FSDP2'):
        mmavg.Averager(type('FullyShardedDataParallel', (Net,), {})(), dict, tmp_path)
