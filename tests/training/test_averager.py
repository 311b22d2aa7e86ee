"""What is particular to the plain loop. tests/hosts has the promises."""

import re

import pytest
import torch
from support import ROOT, commands, reference
from support.plain import STEPS, Net, averager, batches, loss_of, sgd, snapshot, train_an_epoch
from support.reference import assert_close, assert_same

import mmavg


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
    assert averaging.validate().keys() == {'loss', 'swa_loss'}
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
    saved = averaging.state_dict()['mmavg']['swa_']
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
    assert len(seen) > 7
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
    assert_close(weights_in(tmp_path / 'mean.pth'), reference.combine(states[3:5], [0.5, 0.5]))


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
    assert averaging.state_dict()['mmavg']['swa_']['other_widths'] is None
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


def test_the_new_trainer_of_the_architecture_page(tmp_path, monkeypatch):
    page = (ROOT / 'docs/architecture.md').read_text(encoding='utf-8').partition('a method\n')[0]
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    exec('\n'.join(re.findall(r'```python\n(.*?)```', page, re.S)), names := {})
    averaging, trainer = names['averaging'].averager, names['trainer']
    raw = trainer.evaluate()['val_loss']
    averaging.load_best()
    assert averaging.best.path == 'run/swa_best.pt'
    assert trainer.evaluate()['val_loss'] == averaging.best.score < raw
