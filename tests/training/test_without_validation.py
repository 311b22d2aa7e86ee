"""A loop without `evaluate`, the average in the user's hands, and a user's own way to save."""

import random
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import reference
from support.plain import Killed, Net, batches, loss_of, sgd, snapshot, train_an_epoch
from support.reference import assert_close, assert_same

import mmavg
from mmavg import Averager, InputError, Uniform


def train(net, averager, epochs=2, after_step=dict):
    """Return the weights after each step."""
    states = []

    def step():
        averager.step()
        states.append(snapshot(net))
        after_step()

    for _ in range(epochs):
        train_an_epoch(net, sgd(net), step, shuffle=True)
    return states


def mean_of(states):
    return reference.combine(states, reference.uniform(len(states)))


def weights_in(path):
    return torch.load(path, weights_only=True)['state_dict']


def save_a_folder(model, path):
    path.mkdir()
    save_file(model.state_dict(), path / 'model.safetensors')


def test_without_evaluate_the_average_is_the_result(tmp_path):
    averager = Averager(net := Net(), work_dir=tmp_path / 'run', method=Uniform())
    states = train(net, averager)
    with pytest.raises(InputError, match='has no evaluate, so it cannot validate'):
        averager.validate()
    best = averager.finish()
    assert (best.score, best.weights) == (None, 'swa_')
    assert_close(weights_in(best.path), mean_of(states))
    assert mmavg.export(tmp_path / 'run', tmp_path / 'model.pth').source == best.path
    averager.load_best()
    assert_same(snapshot(net), weights_in(best.path))


@pytest.mark.parametrize('method', [None, Uniform()])
def test_a_resumed_run_ends_as_an_unbroken_one_and_has_its_average_at_once(tmp_path, method):
    whole = Averager(net := Net(), work_dir=tmp_path / 'whole', method=method)
    train(net, whole)
    torch.save((net.state_dict(), whole.state_dict()), tmp_path / 'saved.pt')
    with whole.applied():
        average = snapshot(net)

    resumed = Averager(other := Net(), work_dir=tmp_path / 'resumed', method=method)
    for owner, state in zip((other, resumed), torch.load(tmp_path / 'saved.pt')):
        owner.load_state_dict(state)
    with resumed.applied():
        assert_same(snapshot(other), average)
    assert not (tmp_path / 'resumed').exists()
    for each in ((net, whole), (other, resumed)):
        torch.manual_seed(0)
        train(*each)
    assert_same(weights_in(resumed.finish().path), weights_in(whole.finish().path))


def test_the_block_has_the_average_and_the_model_s_modes(tmp_path):
    averager = Averager(net := Net(), work_dir=tmp_path, method=Uniform())
    states = train(net, averager)
    net.eval().dropout.train()
    with averager.applied():
        assert_close(snapshot(net), mean_of(states))
        assert (net.norm.training, net.dropout.training) == (False, True)
        for call in (averager.step, averager.finish, averager.load_average):
            with pytest.raises(InputError, match='after the applied'):
                call()
    assert_same(snapshot(net), states[-1])
    averager.load_average()
    assert_close(snapshot(net), mean_of(states))


@pytest.mark.parametrize('seed', range(5))
def test_whatever_a_block_does_the_training_stays_bit_identical(tmp_path, seed):
    def disturb():
        if draw.random() < 0.5:
            with suppress(Killed), averager.applied():
                net.train(draw.random() < 0.5)(**next(iter(batches('val', shuffle=True))))
                net.head.bias.data += torch.randn(1)
                if draw.random() < 0.5:
                    raise Killed

    draw, ends = random.Random(seed), []
    for after_step in (dict, disturb):
        torch.manual_seed(seed)
        averager = Averager(net := Net(dropout=0.3), work_dir=tmp_path / after_step.__name__)
        ends.append((train(net, averager, 3, after_step)[-1], weights_in(averager.finish().path)))
    for plain, disturbed in zip(*ends):
        assert_same(plain, disturbed)


def test_a_call_before_the_first_sample_is_refused(tmp_path):
    averager = Averager(net := Net(), work_dir=tmp_path, method=Uniform(), begin=6)
    for _ in range(2):
        with pytest.raises(InputError, match='no sample has been taken'), averager.applied():
            pass
        with pytest.raises(InputError, match='no sample has been taken'):
            averager.load_average()
        train(net, averager, 1)


def test_an_average_that_is_not_finite_never_overwrites_the_model(tmp_path):
    averager = Averager(net := Net(), work_dir=tmp_path)
    net.head.bias.data.fill_(torch.nan)
    averager.step()
    net.head.bias.data.zero_()
    with pytest.raises(InputError, match='head.bias of the average is not finite'):
        averager.load_average()
    assert net.head.bias.item() == 0


@pytest.mark.parametrize('evaluate', [None, lambda model: {'loss': 1.0}])
def test_after_the_end_it_is_the_best_average_s_file_whatever_has_won(tmp_path, evaluate):
    def refresh(model):
        model(**next(iter(batches('train', 32))))

    averager = Averager(net := Net(), evaluate, tmp_path, refresh=refresh)
    train(net, averager)
    if evaluate:
        averager.validate()
        train(net, averager)
    assert averager.finish().weights == ('raw' if evaluate else 'swa_')
    with averager.applied():
        assert_same(snapshot(net), weights_in(tmp_path / 'swa_best.pth'))
    averager.load_average()
    assert_same(snapshot(net), weights_in(tmp_path / 'swa_best.pth'))


def test_one_function_with_a_value_for_each_example_serves_training_and_search(tmp_path):
    def evaluate(model):
        return {'loss': model(**next(iter(batches('val'))))}

    averager = Averager(net := Net(), evaluate, tmp_path)
    train(net, averager)
    assert averager.validate()['loss'] == pytest.approx(loss_of(net))
    best = averager.finish()
    compared = mmavg.compare(mmavg.Scorer(net, evaluate), tmp_path, tmp_path / 'raw_best.pth')
    assert compared.scores[0] == pytest.approx(best.score)


@pytest.mark.parametrize('form', ['folder', 'file'])
def test_the_files_are_what_save_writes(tmp_path, form):
    def save(model, path):
        save_a_folder(model, path) if form == 'folder' else torch.save(model.state_dict(), path)

    averager = Averager(net := Net(), lambda m: {'loss': loss_of(m)}, tmp_path, save=save)
    for _ in range(3):
        train(net, averager)
        averager.validate()
    best = averager.finish()
    path, opened = Path(best.path), Net()
    opened.load_state_dict(
        load_file(path / 'model.safetensors') if form == 'folder' else torch.load(path)
    )
    averager.load_best()
    assert loss_of(opened) == loss_of(net) == best.score
    assert mmavg.report(tmp_path).deploy == best
    assert mmavg.export(tmp_path, tmp_path / 'out/model.pth').score == best.score


@pytest.mark.parametrize('failure', [Killed, OSError])
def test_a_save_that_is_cut_short_leaves_the_earlier_folder_whole(tmp_path, failure):
    def save(model, path):
        save_a_folder(model, path)
        if is_fatal:
            (path / 'model.safetensors').write_bytes(b'half')
            raise failure

    averager, is_fatal = Averager(net := Net(), work_dir=tmp_path, save=save), False
    train(net, averager)
    best = averager.finish()
    earlier, is_fatal = load_file(f'{best.path}/model.safetensors'), True
    train(net, averager)
    with pytest.raises(failure):
        averager.finish()
    assert averager.best == best
    assert_same(load_file(f'{best.path}/model.safetensors'), earlier)


def test_a_save_that_writes_nothing_is_named_and_loses_no_average(tmp_path):
    averager = Averager(net := Net(), work_dir=tmp_path, method=Uniform(), save=lambda *_: None)
    states = train(net, averager)
    with pytest.raises(OSError, match='save has written nothing'):
        averager.finish()
    averager.load_average()
    assert_close(snapshot(net), mean_of(states))


@pytest.mark.parametrize(
    'arguments, words',
    [(dict(evaluate='run'), "work_dir='run'"), (dict(work_dir='run', save='a'), 'save must be')],
)
def test_an_argument_that_is_no_function_is_refused(arguments, words):
    with pytest.raises(InputError, match=words):
        Averager(Net(), **arguments)
