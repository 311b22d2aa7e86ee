"""Frozen tensors that support few operations are left alone, in a training and in the commands."""

import pytest
import torch
from support import reference
from support.packed import Packed
from support.plain import Net, loss_of, sgd, snapshot, train_an_epoch
from support.reference import assert_close

import mmavg


def float8(value=1):
    return torch.full((4,), value).to(torch.float8_e4m3fn)


@pytest.mark.parametrize('is_a_buffer', [False, True])
@pytest.mark.parametrize('make', [float8, lambda: Packed(torch.ones(4, dtype=torch.int8))])
def test_a_training_and_a_search_leave_a_quantised_base_alone(tmp_path, make, is_a_buffer):
    def trained_weights(model):
        return {key: value for key, value in model.state_dict().items() if key != 'base.packed'}

    def evaluate(model):
        return {'loss': loss_of(model)}

    def step():
        averager.step()
        states.append({key: value.clone() for key, value in trained_weights(net).items()})

    net, states = Net(), []
    net.base = torch.nn.Module()
    if is_a_buffer:
        net.base.register_buffer('packed', make())
    else:
        net.base.packed = torch.nn.Parameter(make(), requires_grad=False)
    base = net.base.packed
    averager = mmavg.Averager(
        net,
        evaluate,
        tmp_path,
        method=mmavg.Uniform(),
        save=lambda model, path: torch.save(trained_weights(model), path),
    )
    for epoch in (1, 2):
        train_an_epoch(net, sgd(net), step)
        averager.validate()
        torch.save(trained_weights(net), tmp_path / f'epoch_{epoch}.pt')
    best = averager.finish()
    assert_close(torch.load(tmp_path / 'swa_model_8'), reference.combine(states, [1 / 8] * 8))
    assert 'base.packed' not in str(averager.state_dict())
    averager.load_best()
    assert loss_of(net) == best.score and not mmavg.report(tmp_path).problems
    assert mmavg.search(mmavg.Scorer(net, evaluate), tmp_path).deploy.score <= best.score
    assert net.base.packed is base


def test_the_best_file_loads_although_it_holds_such_a_base(tmp_path):
    (net := Net()).packed = torch.nn.Parameter(Packed(torch.ones(4)), requires_grad=False)
    averager = mmavg.Averager(net, lambda model: {'loss': loss_of(model)}, tmp_path)
    for _ in range(3):
        train_an_epoch(net, sgd(net), averager.step)
        averager.validate()
    best = averager.finish()
    net.head.bias.data += 1
    averager.load_best()
    assert loss_of(net) == best.score and not mmavg.report(tmp_path).problems


@pytest.mark.skipif(torch.__version__ < '2.2', reason='torch 2.1 cannot save float8')
def test_average_passes_on_a_float8_base_that_all_files_share(tmp_path):
    paths = [tmp_path / f'epoch_{epoch}.pt' for epoch in (1, 2, 3)]
    for path, base in zip(paths, (1, 1, 2)):
        torch.save({**snapshot(Net()), 'base.weight': float8(base)}, path)
    mean = torch.load(mmavg.average(*paths[:2], out=tmp_path / 'mean.pt').path)
    assert mean['base.weight'].dtype == torch.float8_e4m3fn
    assert mean['base.weight'].float().tolist() == [1] * 4
    with pytest.raises(mmavg.InputError, match='base.weight is quantised, and differs'):
        mmavg.average(*paths, out=tmp_path / 'other.pt')
