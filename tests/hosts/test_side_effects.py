"""What the extra pass and the files must not do, in every host."""

import errno
import gc
import os
import shutil
import signal
import tempfile
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.hosts import every_host
from support.plain import STEPS, Killed, loss_of, snapshot
from support.reference import assert_same, differs

import mmavg

pytestmark = every_host


def test_a_mapped_corpus_is_not_written_to(host, tmp_path, watch):
    path = tmp_path / 'corpus'
    np.arange(4096.0).tofile(path)
    corpus = np.memmap(path, float, 'r+')
    os.utime(path, ns=(0, 0))
    held = dict(corpus=corpus, rows=torch.from_numpy(corpus), data=SimpleNamespace(part=corpus))
    watch(lambda net: vars(net).update(held))
    host.train(tmp_path / 'run', epochs=2)
    corpus.flush()
    assert path.stat().st_mtime_ns == 0


def test_all_passes_draw_what_the_raw_one_does_and_that_comes_last(host, tmp_path, watch):
    passes = []
    watch(lambda net: net.training or passes.append((torch.rand(()).item(), snapshot(net))))
    outcome = host.train(tmp_path, epochs=2)
    draws, weights = zip(*passes)
    assert draws[0] == draws[1] != draws[2] and len(set(draws[2:])) == 1 and len(draws) > 6
    assert differs(weights[2], outcome.raw)
    for raw in (weights[3], weights[-1]):
        assert_same(raw, outcome.raw)


@pytest.mark.parametrize('in_pass', [2, 5], ids=['an average', 'a final evaluation'])
def test_a_signal_s_handler_meets_the_raw_weights_and_can_stop_the_run(
    host, tmp_path, watch, in_pass
):
    raw, passes, nets, met = host.train(tmp_path / 'whole', epochs=2).raw, count(), [], []

    def save_and_stop(*_):
        met.append(snapshot(nets[0]))
        raise TimeoutError

    def send(net):
        if not net.training and next(passes) == in_pass:
            nets.append(net)
            signal.raise_signal(signal.SIGUSR2)

    watch(send)
    earlier = signal.signal(signal.SIGUSR2, save_and_stop)
    try:
        with pytest.raises(TimeoutError):
            host.train(tmp_path / 'run', epochs=2)
        assert signal.getsignal(signal.SIGUSR2) is save_and_stop
    finally:
        signal.signal(signal.SIGUSR2, earlier)
    assert_same(*met, raw)


def test_a_resume_holds_no_more_copies_than_a_fresh_run(host, tmp_path, watch):
    def copies_at(step):
        steps, found = count(1), []

        def note(net):
            if torch.is_grad_enabled() and net.training and next(steps) == step:
                gc.collect()
                tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor)
                found.append(sum(each.shape == (8, 3) for each in tensors))

        watch(note)
        return found

    fresh = copies_at(2 * STEPS + 2)
    host.train(tmp_path / 'whole', epochs=3)
    host.train(tmp_path / 'run', epochs=2)
    resumed = copies_at(2)
    host.train(tmp_path / 'run', epochs=3, resume=True)
    assert resumed[0] <= fresh[0] + 1  # A trainer may keep the raw weights that it has read.


def test_a_folder_that_takes_no_file_is_refused_at_the_start(host, tmp_path, watch, monkeypatch):
    def refuse(**_):
        raise OSError(errno.EROFS, 'Read-only file system')

    monkeypatch.setattr(tempfile, 'TemporaryFile', refuse)
    steps = []
    watch(steps.append)
    with pytest.raises(mmavg.InputError, match='Cannot write in .*Read-only'):
        host.train(tmp_path)
    assert len(steps) <= 1


def test_a_resume_removes_what_a_kill_left_of_a_replaced_file(host, tmp_path, monkeypatch):
    def killing(remove):
        def remove_or_die(path, *arguments, **keywords):
            # The Trainer's best folder steps aside for the next one. A file needs no such step.
            is_replaced = 'swa_best' in str(path) or Path(path).name.startswith('swa_model')
            if is_replaced and Path(path).exists():
                raise Killed
            remove(path, *arguments, **keywords)

        return remove_or_die

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr('shutil.rmtree', killing(shutil.rmtree))
        patch.setattr(Path, 'unlink', killing(Path.unlink))
        host.train(tmp_path)
    best = host.train(tmp_path, resume=True).best
    assert not list(tmp_path.rglob('.*partial'))
    assert loss_of(host.open(best.path)) == pytest.approx(best.score)
