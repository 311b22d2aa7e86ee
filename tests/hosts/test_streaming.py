"""`average` on sharded folders."""

import errno
import json
import signal
import sys
import time
from collections import Counter
from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import ROOT, commands
from support.commands import error_of, mmavg

from mmavg.checkpoint import format as file_format
from mmavg.checkpoint import reading

ON_ONE_STACK = pytest.mark.skipif(bool(find_spec('mmengine')), reason='make test-hosts runs it')


def sharded(folder, seed, shards=3, size=300_000, dtype=torch.bfloat16, keys=1):
    folder.mkdir()
    base, own = (torch.Generator().manual_seed(each) for each in (99, seed))
    values, names = torch.randn(size, generator=base) + 0.1 * torch.randn(size, generator=own), {}
    for shard in range(shards):
        name = f'model-{shard:05}-of-{shards:05}.safetensors'
        weights = {
            f'{shard}.{n}.weight': values.roll(shard).view(2, -1).to(dtype) for n in range(keys)
        }
        save_file(weights, folder / name)
        names.update(dict.fromkeys(weights, name))
    (folder / 'model.safetensors.index.json').write_text(json.dumps({'weight_map': names}))
    return folder


def weights_in(folder):
    return {k: v for path in folder.glob('*.safetensors') for k, v in load_file(path).items()}


@pytest.mark.parametrize('dtype', [torch.bfloat16, torch.float16, torch.float32])
def test_the_mean_has_the_inputs_dtype_and_is_rounded_once(tmp_path, dtype):
    folders = [sharded(tmp_path / f'run{seed}', seed, dtype=dtype) for seed in range(7)]
    mmavg('average', *folders, '-o', tmp_path / 'mean')
    inputs = list(map(weights_in, folders))
    for key, mean in weights_in(tmp_path / 'mean').items():
        exact = torch.stack([each[key] for each in inputs]).double().mean(0)
        assert mean.dtype == dtype and len(inputs[0]) == 3
        torch.testing.assert_close(mean.double(), exact, rtol=torch.finfo(dtype).eps / 2, atol=2e-6)


def test_more_shards_open_no_file_more_often(tmp_path, monkeypatch):
    def most_openings(shards):
        opened, read = Counter(), reading.safe_open
        folders = [sharded(tmp_path / f'{shards}_{seed}', seed, shards, 100) for seed in range(2)]
        with monkeypatch.context() as patch:
            patch.setattr(reading, 'safe_open', lambda p, **k: opened.update([p]) or read(p, **k))
            mmavg('average', *folders, '-o', tmp_path / f'mean_{shards}')
        return max(opened.values())

    assert most_openings(8) == most_openings(2)


@pytest.mark.parametrize('form', ['other shards', 'a file', 'a wrapper'])
def test_an_input_need_not_have_the_last_one_s_shards(tmp_path, form):
    last = sharded(tmp_path / 'last', 0, size=100, dtype=torch.float32)
    weights = weights_in(last)
    (first := tmp_path / 'first').mkdir()
    shifted = {'module.' * (form == 'a wrapper') + k: v + 0.25 for k, v in weights.items()}
    save_file(shifted, file := first / 'model.safetensors')
    mmavg('average', file if form == 'a file' else first, last, '-o', tmp_path / 'mean')
    expected = {key: value + 0.125 for key, value in weights.items()}
    torch.testing.assert_close(weights_in(tmp_path / 'mean'), expected)


def test_a_full_disk_leaves_nothing_and_keeps_an_earlier_result(tmp_path, monkeypatch, capsys):
    folders, written = [sharded(tmp_path / f'run{seed}', seed) for seed in range(2)], []
    mmavg('average', *folders, '-o', out := tmp_path / 'out/mean')
    before = {path: path.read_bytes() for path in tmp_path.glob('out/**/*.*')}

    def fill(*arguments):
        if written:
            raise OSError(errno.ENOSPC, 'No space left on device')
        written.append(save_file(*arguments))

    monkeypatch.setattr(file_format, 'save_file', fill)
    assert 'No space left' in error_of(
        capsys, 'average', *folders, '--weights', 1, 9, '-o', out, '--force'
    )
    assert {path: path.read_bytes() for path in tmp_path.glob('out/**/*.*')} == before


@pytest.mark.slow
@ON_ONE_STACK
@pytest.mark.parametrize('number', [signal.SIGTERM, signal.SIGKILL])
def test_a_kill_leaves_no_result_and_the_next_call_no_trace(tmp_path, number):
    folders = [sharded(tmp_path / f'run{seed}', seed) for seed in range(2)]
    script = """
import sys, time, mmavg.cli, mmavg.commands.sources as sources
sources.save_folder_meta = lambda *_: time.sleep(600)
mmavg.cli.main(sys.argv[1:])
"""
    arguments = 'average', *folders, '-o', tmp_path / 'out/mean'
    process = commands.start('python', '-c', script, *arguments)
    while len(list(tmp_path.glob('out/.*/*.safetensors'))) < 3 and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(number)
    process.communicate(timeout=60)
    assert len(list(tmp_path.glob('out/*'))) == (number == signal.SIGKILL)
    mmavg(*arguments)
    assert [path.name for path in tmp_path.glob('out/*')] == ['mean']


@pytest.mark.slow
@ON_ONE_STACK
@pytest.mark.skipif(sys.platform != 'linux', reason='reads /proc')
def test_the_memory_is_that_of_three_shards_at_most(tmp_path):
    folders = [sharded(tmp_path / f'run{seed}', seed, 6, 2**22, keys=4) for seed in range(3)]
    script = """
import sys; sys.path.insert(0, sys.argv.pop())
from mmavg import average
from benchmarks.anonymous import peak_of
print(peak_of(lambda: average(*sys.argv[2:], out=sys.argv[1])))
"""
    output = commands.run('python', '-c', script, tmp_path / 'mean', *folders, ROOT / 'tools')
    shard = 4 * 2**23
    assert shard < int(output.split()[-1]) <= 3 * shard
