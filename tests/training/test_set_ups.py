"""Ordinary variations of a plain loop: its metrics' names, its files and its signals."""

import os
import signal
from pathlib import Path

import pytest
import torch
from support.plain import Net, averager, loss_of, sgd, snapshot, train_an_epoch
from support.reference import assert_same

import mmavg


def trained(averaging, net, epochs=2):
    for _ in range(epochs):
        train_an_epoch(net, sgd(net), averaging.step)
        averaging.validate()
    return averaging


@pytest.mark.parametrize('key', ['dice', 'iou', 'psnr', 'val_Dice', 'val/IOU', 'mDice', 'PSNR'])
def test_a_task_s_score_ranks_before_the_loss_in_any_case(tmp_path, key):
    def evaluate(model):
        return {'loss': loss_of(model), key: loss_of(model)}

    trained(mmavg.Averager(net := Net(), evaluate, tmp_path), net).finish()
    found = mmavg.report(tmp_path)
    assert (found.key, found.rule) == (key, 'greater')


@pytest.mark.parametrize('release', ['this', '0.2'])
def test_a_distributed_checkpoint_resumes_the_average_of_an_unsharded_model(tmp_path, release):
    dcp = pytest.importorskip('torch.distributed.checkpoint')
    if not hasattr(dcp, 'save'):
        pytest.skip('needs torch 2.2')
    first = trained(averager(net := Net(), tmp_path / 'first', method=mmavg.Uniform()), net)
    other = Net()
    second = averager(other, tmp_path / 'second', method=mmavg.Uniform())
    if release == 'this':
        dcp.save({'model': net, 'averager': first}, checkpoint_id=tmp_path / 'saved')
        dcp.load({'model': other, 'averager': second}, checkpoint_id=tmp_path / 'saved')
    else:  # It stored no tuple. The changelog has this upgrade step.
        from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

        state = first.state_dict()
        state['mmavg'] = state['mmavg'][0]
        dcp.save({'model': net, 'averager': state}, checkpoint_id=tmp_path / 'saved')
        dcp_to_torch_save(tmp_path / 'saved', tmp_path / 'whole.pt')
        whole = torch.load(tmp_path / 'whole.pt', weights_only=False)
        other.load_state_dict(whole['model'])
        second.load_state_dict(whole['averager'])
    assert (
        trained(second, other).validate()['swa_loss'] == trained(first, net).validate()['swa_loss']
    )
    for each in (first, second):
        each.finish()


def test_a_signal_in_the_final_search_is_handled_after_that_pass(tmp_path):
    def evaluate(model):
        passes.append(None)
        if is_final and len(passes) == 1:
            os.kill(os.getpid(), signal.SIGUSR1)
        return {'loss': loss_of(model)}

    def handle(*_):
        handled.append((len(passes), snapshot(net)))

    passes, handled, is_final = [], [], False
    averaging = trained(mmavg.Averager(net := Net(), evaluate, tmp_path), net, 6)
    passes, is_final, raw = [], True, snapshot(net)
    before = signal.signal(signal.SIGUSR1, handle)
    try:
        averaging.finish()
    finally:
        signal.signal(signal.SIGUSR1, before)
    ((done, weights),) = handled
    assert done == 1 < len(passes)
    assert_same(weights, raw)


def saved_by_a_loop(folder, name, holder=None):
    """Twelve checkpoints, in which the bias is the epoch's number."""
    folder.mkdir()
    for epoch in range(1, 13):
        (net := Net()).head.bias.data.fill_(epoch)
        content = {holder: net.state_dict(), 'epoch': epoch} if holder else net.state_dict()
        torch.save(content, folder / name.format(epoch, 0.9 - epoch / 100))
    return sorted(folder.iterdir())


@pytest.mark.parametrize('holder', [None, 'model', 'model_state_dict', 'state_dict'])
def test_an_average_has_the_form_of_its_inputs(tmp_path, holder):
    paths = saved_by_a_loop(tmp_path / 'run', 'epoch_{}.pt', holder)
    mean = mmavg.average(*paths, out=tmp_path / 'mean.pt').path
    for path in (mean, mmavg.export(mean, tmp_path / 'model.pt').path):
        content = torch.load(path, weights_only=True)
        (net := Net()).load_state_dict(content[holder] if holder else content)
        assert net.head.bias.item() == pytest.approx(6.5)


@pytest.mark.parametrize('name', ['model_ep{}_acc{:.3f}.pt', 'checkpoint-{}.pth'])
def test_all_commands_see_the_same_checkpoints_in_a_loop_s_folder(tmp_path, name):
    paths = saved_by_a_loop(folder := tmp_path / 'run', name, 'model')
    newest = [str(folder / name.format(epoch, 0.9 - epoch / 100)) for epoch in (11, 12)]
    for given in ([folder], paths):
        assert mmavg.average(*given, last=2, out=tmp_path / 'a.pt', force=True).sources == newest
    assert mmavg.export(folder, tmp_path / 'b.pt').source == newest[-1]
    scorer = mmavg.Scorer(Net(), lambda model: {'loss': abs(model.head.bias.item() - 12)})
    assert Path(mmavg.search(scorer, folder).deploy.path) == Path(newest[-1])


def test_a_loop_s_checkpoints_are_still_its_own_after_a_search(tmp_path):
    averaging = averager(net := Net(), tmp_path)
    for epoch in (1, 2, 3):
        trained(averaging, net, 1)
        torch.save(net.state_dict(), tmp_path / f'epoch_{epoch}.pt')
    averaging.finish()
    mmavg.search(mmavg.Scorer(net, lambda model: {'loss': loss_of(model)}), tmp_path, budget=2)
    assert mmavg.average(tmp_path, last=3, out=tmp_path / 'out/mean.pt').n_averaged == 3


@pytest.mark.parametrize('val, test', [('val/acc', 'test/acc'), ('val_loss', 'test_loss')])
def test_the_test_split_may_have_its_own_name_for_the_metric(tmp_path, val, test):
    saved_by_a_loop(tmp_path / 'run', 'epoch_{}.pt')
    scorer = mmavg.Scorer(Net(), lambda model: {val: 0.5}, lambda model: {test: 0.25})
    found = mmavg.search(scorer, tmp_path / 'run')
    assert 'On the test split it has 0.2500' in str(found) and found.difference['test'] == 0


@pytest.mark.parametrize('prefix', ['raw_', 'stock_ema_', 'swa_search_'])
def test_a_prefix_that_names_other_weights_is_refused(tmp_path, prefix):
    with pytest.raises(mmavg.InputError, match=f'The prefix {prefix} is that of'):
        averager(Net(), tmp_path, prefix=prefix)
