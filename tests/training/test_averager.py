"""What is particular to the plain loop. tests/hosts has the promises."""

import cProfile
from contextlib import closing, nullcontext
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import commands, reference
from support.plain import STEPS, Net, averager, batches, loss_of, sgd, snapshot, train_an_epoch
from support.reference import assert_close, assert_same

import mmavg
from mmavg.averaging.isolation import private_random_streams


def train(net, averaging, epochs=2):
    states, optimizer = [], torch.optim.SGD(net.parameters(), lr=0.3)

    def after_step():
        averaging.step()
        states.append(snapshot(net))

    for _ in range(epochs):
        train_an_epoch(net, optimizer, after_step)
        averaging.validate()
    return states


def weights_in(path):
    return torch.load(path, weights_only=True)['state_dict']


def test_the_loop_of_the_manual(tmp_path):
    net = Net()
    averaging = averager(net, tmp_path)
    with pytest.raises(mmavg.InputError, match='Finish the training first'):
        averaging.load_best()
    train(net, averaging)
    net.train().norm.eval()
    assert averaging.validate().keys() == {'loss', 'swa_loss', 'plot'}
    assert net.training and not net.norm.training
    best = averaging.finish()
    averaging.load_best()
    assert loss_of(net) == best.score
    assert torch.load(best.path, weights_only=True).keys() == {'state_dict', 'meta'}


@pytest.mark.parametrize(
    'result, words',
    [
        (0.9, 'returned float, not a dict'),
        ({}, 'the dict is empty'),
        ({'accuracy': 'high'}, 'accuracy is a str'),
        ({'quality': 0.9}, 'Cannot tell whether a greater quality is better. Set rule'),
    ],
)
def test_a_bad_evaluate_is_named_at_its_first_call(tmp_path, result, words):
    averaging = mmavg.Averager(Net(), lambda net: result, tmp_path)
    averaging.step()
    with pytest.raises(mmavg.InputError, match=words):
        averaging.validate()


@pytest.mark.parametrize(
    'settings',
    [
        dict(rule='max'),
        dict(budget=-1),
        dict(prefix='a/b'),
        dict(prefix='raw_'),
        dict(refresh=3),
        dict(method='ema'),
        dict(begin=3),
        dict(begin=0.5, method=mmavg.Uniform()),
        dict(total_steps=0),
    ],
    ids=str,
)
def test_a_bad_argument_is_refused_before_anything_is_written(tmp_path, settings):
    with pytest.raises(mmavg.InputError, match=next(iter(settings))):
        averager(Net(), tmp_path / 'run', **settings)
    assert not (tmp_path / 'run').exists()


def test_frozen_parameters_cost_no_copies_and_are_followed_once_they_thaw(tmp_path):
    net = Net()
    net.stem.requires_grad_(False)
    averaging = averager(net, tmp_path)
    states = train(net, averaging)
    saved = averaging.state_dict()['mmavg'][0]['swa_']
    for average in (saved['average'], *saved['other_widths'].values()):
        assert 'module.head.weight' in average and 'module.stem.weight' not in average
    assert_same(snapshot(net.stem), snapshot(Net().stem))
    net.stem.requires_grad_(True)
    states += train(net, averaging)
    expected = reference.combine(states, reference.power(len(states), 0.05))
    assert_close(weights_in(tmp_path / f'swa_model_{4 * STEPS}.pth'), expected)


def test_a_mask_of_minus_infinity_survives_every_width(tmp_path):
    net, seen = Net(), []
    net.register_buffer('mask', torch.full((3, 3), -torch.inf).triu(1))

    def evaluate(model):
        seen.append(model.mask.clone())
        return {'accuracy': len(seen)}  # The last width to be tried wins.

    averaging = mmavg.Averager(net, evaluate, tmp_path)
    train(net, averaging)
    best = averaging.finish()
    assert len(seen) == 7
    assert all(torch.equal(mask, net.mask) for mask in (*seen, weights_in(best.path)['mask']))


def test_a_refresh_estimates_batchnorm_for_the_average(tmp_path):
    net, batch = Net(), next(iter(batches('train', 32)))

    def distance_from_the_data(model):
        mean = model.stem(batch['x']).mean(0)
        return {'error': (model.norm.running_mean - mean).norm()}

    averaging = mmavg.Averager(net, distance_from_the_data, tmp_path, refresh=lambda m: m(**batch))
    train(net, averaging)
    raw = snapshot(net)
    assert averaging.finish().score < 1e-6
    assert_same(snapshot(net), raw)


def test_scores_of_another_validation_drop_out(tmp_path):
    first = averager(net := Net(), tmp_path)
    train(net, first, epochs=4)
    earlier = first.finish()
    second = mmavg.Averager(net := Net(), lambda m: {'loss': 5 + loss_of(m, 'other')}, tmp_path)
    train(net, second, epochs=1)
    best = second.finish()
    second.load_best()
    assert earlier.score < best.score == 5 + loss_of(net, 'other')


def test_a_loop_that_never_validates_is_scored_at_its_end(tmp_path):
    averaging = averager(net := Net(), tmp_path)
    train_an_epoch(net, sgd(net), averaging.step)
    assert averaging.finish().score <= loss_of(net)


def test_the_commands_print_nothing_and_need_no_mmengine(tmp_path):
    averaging = averager(net := Net(), tmp_path / 'run')
    states = train(net, averaging)
    best = averaging.finish()
    for step in (3, 4):
        torch.save(states[step], tmp_path / f'epoch_{step}.pth')
    script = """
import dataclasses, sys
sys.modules['mmengine'] = None
import mmavg
from mmavg.cli import main
folder = sys.argv[1]
report = mmavg.report(f'{folder}/run')
assert mmavg.export(f'{folder}/run', f'{folder}/model.pth').score == report.deploy.score
assert mmavg.average(folder, last=2, out=f'{folder}/mean.pth').n_averaged == 2
print('silent until here')
main(['report', f'{folder}/run'])
"""
    output = commands.run('python', '-c', script, tmp_path)
    assert output.startswith('silent until here') and f'Use {best.path}: ' in output
    assert_close(torch.load(tmp_path / 'mean.pth'), reference.combine(states[3:5], [0.5, 0.5]))


def test_two_models_cannot_share_a_folder_at_once(tmp_path):
    first = averager(net := Net(), tmp_path)
    train(net, first)
    with pytest.raises(mmavg.InputError, match='a work_dir of its own'):
        train(other := Net(), averager(other, tmp_path))
    assert first.finish().score <= loss_of(net)


def test_an_earlier_fold_still_finds_its_own_file(tmp_path):
    folds = [(net, averager(net, tmp_path)) for net in (Net(), Net())]
    for (net, averaging), epochs in zip(folds, (4, 1)):
        train(net, averaging, epochs)
        averaging.finish()
    for net, averaging in folds:
        averaging.load_best()
        assert loss_of(net) == averaging.best.score


def test_a_best_file_that_became_a_program_is_refused(tmp_path, monkeypatch):
    train(net := Net(), averaging := averager(net, tmp_path))
    torch.jit.trace(net.stem, torch.ones(3)).save(averaging.finish().path)
    monkeypatch.setattr(torch.jit, 'load', pytest.fail)
    with pytest.raises(mmavg.InputError, match='replaced after it was scored'):
        averaging.load_best()


def test_a_method_holds_one_copy_and_is_refreshed_if_there_is_a_function(tmp_path):
    net, batch = Net(), next(iter(batches('train', 32)))
    averaging = averager(net, tmp_path, method=mmavg.Uniform(), refresh=lambda m: m(**batch))
    train(net, averaging)
    assert averaging.state_dict()['mmavg'][0]['swa_']['other_widths'] is None
    net.load_state_dict(weights_in(tmp_path / 'swa_model_8.pth'))
    torch.testing.assert_close(net.norm.running_mean, net.stem(batch['x']).mean(0))


def test_a_decay_is_the_other_side_of_a_momentum(tmp_path, capsys):
    assert mmavg.Exponential(decay=0.999).describe() == mmavg.Exponential(0.001).describe()
    for both_or_none in ({}, dict(momentum=0.1, decay=0.9)):
        with pytest.raises(mmavg.InputError, match='either decay'):
            mmavg.Exponential(**both_or_none)
    averager(Net(), tmp_path, method=mmavg.Exponential(0.999)).step()
    assert 'For a decay of 0.999, set momentum=0.001' in capsys.readouterr().err


def test_a_best_file_whose_record_is_lost_is_still_the_one_to_beat(tmp_path):
    scores = iter([5, 5, 1, 1, 1, 1])

    def averager_of(net):
        return mmavg.Averager(net, lambda _: {'accuracy': next(scores)}, tmp_path, budget=0)

    train(net := Net(), first := averager_of(net), epochs=1)
    state, best = first.state_dict(), first.finish()
    (tmp_path / 'mmavg_record.jsonl').unlink()
    (second := averager_of(net)).load_state_dict(state)
    train(net, second)
    assert second.finish() == best == mmavg.report(tmp_path).deploy


def test_generators_that_the_loaders_share_are_put_back(tmp_path):
    def last_weights(averaged):
        stream, own = torch.Generator().manual_seed(0), np.random.default_rng(0)
        train_data, val_data = (
            batches(s, shuffle=True, generator=stream) for s in ('train', 'val')
        )

        def evaluate(model):
            return {'loss': sum(model(**batch).mean().item() + own.random() for batch in val_data)}

        optimizer = sgd(net := Net())
        averaging = mmavg.Averager(net, evaluate, tmp_path, generators=[val_data, own])
        for _ in range(3):
            for batch in train_data:
                optimizer.zero_grad()
                (net.train()(**batch).mean() * own.random()).backward()
                optimizer.step()
                averaging.step()
            averaging.validate() if averaged else evaluate(net.eval())
        averaging.close()
        return snapshot(net)

    assert_same(last_weights(True), last_weights(False))


def test_a_validation_inside_autocast_scores_each_set_of_weights(tmp_path):
    def scores(context):
        evaluate = torch.autocast('cpu')(lambda model: {'loss': loss_of(model)})
        averaging = mmavg.Averager(net := Net(), evaluate, tmp_path, method=mmavg.Uniform())
        train_an_epoch(net, sgd(net), averaging.step)
        with context, closing(averaging):
            loss_of(net)
            return averaging.validate()

    inside = scores(torch.autocast('cpu'))
    assert inside == scores(nullcontext()) and inside['loss'] != inside['swa_loss']


@pytest.mark.parametrize('puts_back', [True, False])
def test_an_evaluation_that_swaps_in_weights_of_its_own_gives_no_file_its_score(
    tmp_path, puts_back
):
    def evaluate(model):
        own = snapshot(model)
        model.load_state_dict(Net().state_dict())
        loss = loss_of(model)
        if puts_back:
            model.load_state_dict(own)
        return {'loss': loss}

    train(net := Net(), averaging := mmavg.Averager(net, evaluate, tmp_path))
    best = averaging.finish()
    net.load_state_dict(weights_in(best.path))
    assert best.score == (None if puts_back else loss_of(net))
    assert 'no file gets its score' in mmavg.report(tmp_path).problems[0]


def test_a_model_that_constrains_its_weights_in_its_forward_is_scored(tmp_path, monkeypatch):
    monkeypatch.setattr(Net, 'watch', lambda net: net.head.weight.data.renorm_(2, 0, 0.1))
    train(net := Net(), averaging := averager(net, tmp_path))
    assert averaging.finish().score and not mmavg.report(tmp_path).problems


class Late(Net):
    """Its last layer first runs at a later call."""

    def __init__(self, first_call):
        super().__init__()
        self.late, self.calls, self.first_call = torch.nn.LazyLinear(1), 0, first_call

    def forward(self, x, y):
        self.calls += 1
        return super().forward(x, y - self.late(x) if self.calls >= self.first_call else y)


@pytest.mark.parametrize('first_call', [3, STEPS + 1, 99], ids=['training', 'validation', 'never'])
@pytest.mark.parametrize('method', [None, mmavg.Window(3)])
def test_a_lazy_layer_is_followed_once_it_exists(tmp_path, first_call, method):
    def states_of(averaged):
        torch.manual_seed(0)
        optimizer, states = sgd(net := Late(first_call)), []
        averaging = averager(net, tmp_path, method=method)

        def after_step():
            states.append(net.late.weight.detach().clone() if net.calls >= first_call else None)
            averaged and averaging.step()

        for _ in range(3):
            train_an_epoch(net, optimizer, after_step)
            averaging.validate() if averaged else loss_of(net)
        averaged and averaging.finish()
        return [*states, torch.rand(())], snapshot(net.head)

    (states, head), (plain, plain_head) = states_of(True), states_of(False)
    assert_same(head, plain_head)
    assert states[-1] == plain[-1] and not mmavg.report(tmp_path).problems
    if first_call < 99:
        first = next(each for each in states if each is not None)
        samples = [{'late.weight': first if each is None else each} for each in states[:-1]]
        shares = reference.window(12, 3) if method else reference.power(12, 0.05)
        saved = weights_in(tmp_path / 'swa_model_12.pth')['late.weight']
        assert_close({'late.weight': saved}, reference.combine(samples, shares))


def test_a_relative_work_dir_stays_where_it_was(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(net := Net(), averaging := averager(net, 'run'))
    (tmp_path / 'elsewhere').mkdir()
    monkeypatch.chdir('elsewhere')
    train(net, averaging)
    averaging.finish()
    averaging.load_best()
    assert loss_of(net) == averaging.best.score and not any(Path().iterdir())


def test_a_stopped_loop_has_its_best_file_so_far(tmp_path):
    train(net := Net(), averaging := averager(net, tmp_path))
    averaging.load_best()
    assert loss_of(net) == averaging.best.score == mmavg.report(tmp_path).deploy.score


def test_a_late_validation_does_no_more_work_than_an_early_one(tmp_path):
    scores, calls = count(1), []
    averaging = mmavg.Averager(Net(), lambda _: {'accuracy': next(scores)}, tmp_path)
    for validation in range(1, 61):
        averaging.step()
        profile = cProfile.Profile()
        profile.runcall(averaging.validate) if validation % 10 == 0 else averaging.validate()
        calls += [sum(each.callcount for each in profile.getstats())] * (validation % 10 == 0)
    assert calls[-1] < 1.02 * calls[0]


def test_the_generator_of_any_kind_of_device_is_put_back(monkeypatch):
    states = {}
    backend = SimpleNamespace(
        get_rng_state=states.get, set_rng_state=lambda s, d: states.update({d: s})
    )
    monkeypatch.setattr(torch, 'meta', backend, raising=False)
    device = torch.device('meta')
    states[device] = before = torch.tensor([1])
    with private_random_streams(Net().to(device)):
        states[device] = torch.tensor([2])
    assert states[device] is before
