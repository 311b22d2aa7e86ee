from types import SimpleNamespace

import pytest
import torch
from mmengine.registry import DATASETS
from support.reference import assert_close, assert_same
from support.runs import averaged, load
from support.toy import Points, Toy
from torch import nn

from mmavg import report

STATISTICS = ('norm.running_mean', 'norm.running_var')


class Eventful(Toy):
    """Has a frozen layer, one that no batch reaches, and state that a forward pass changes."""

    def __init__(self):
        super().__init__()
        self.frozen, self.unreached = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
        for layer in (self.frozen, self.unreached):
            layer.running_mean.fill_(0.3)
            layer.running_var.fill_(1.7)
        self.register_buffer('seen', torch.zeros(1))
        self.calls, self.history = 0, []

    def train(self, mode=True):
        super().train(mode)
        self.frozen.eval()
        return self

    def predict(self, x):
        if self.training:
            self.seen += 1
            self.calls += 1
            self.history.append(len(x))
        return super().predict(self.frozen(x))


@pytest.mark.parametrize('amp', [False, True])
def test_statistics_match_a_direct_computation(swa, amp):
    inputs = []

    def record(layer, arguments):
        if layer.training and not torch.is_grad_enabled():
            inputs.append(arguments[0].detach().cpu())

    runner = swa.runner(hook=dict(update_bn=99), train_cfg__val_interval=99)
    runner.model.norm.register_forward_pre_hook(record)
    if amp:  # AmpOptimWrapper refuses a CPU, so its one relevant method is supplied here.
        runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
        device = next(runner.model.parameters()).device.type
        runner.optim_wrapper.optim_context = lambda model: torch.autocast(device, torch.bfloat16)
    runner.train()
    saved = averaged(swa.file(6))['state_dict']
    assert [each.dtype for each in inputs] == [torch.bfloat16 if amp else torch.float32] * 4
    batches = torch.stack(inputs).double()
    direct = dict(zip(STATISTICS, (batches.mean((0, 1)), batches.var(1).mean(0))))
    assert_close(saved, {**swa.expected(runner.recorder.states), **direct}, tolerance=1e-5)
    # One whole epoch passed through the averaged weights.
    mean = Points().x.mean(0) @ saved['stem.weight'].T + saved['stem.bias']
    torch.testing.assert_close(saved[STATISTICS[0]], mean, atol=0.02 if amp else 1e-5, rtol=0)


def test_frozen_and_unreached_layers_and_other_state_are_untouched(swa):
    model = Eventful()
    runner = swa.train(model=model, hook=dict(update_bn=2))
    saved, expected = averaged(swa.file(6))['state_dict'], swa.expected(runner.recorder.states)
    for name, value in Eventful().state_dict().items():
        if name.startswith(('frozen.running', 'unreached.running')):
            assert torch.equal(saved[name], value)
    assert saved['seen'].item() == pytest.approx(expected['seen'].item())
    assert (model.calls, len(model.history), model.seen.item()) == (24, 24, 24)
    assert model.norm.momentum == 0.1


def test_the_refresh_never_enters_the_running_average(case, tmp_path):
    case.train(hook=dict(update_bn=2))
    case.train(folder=tmp_path / 'plain')
    paths = (case.checkpoint(6), tmp_path / 'plain' / case.checkpoint(6).name)
    assert_same(*(load(path)['mmavg']['swa_']['average'] for path in paths))


def test_the_refresh_is_repeatable_across_a_resume(case, tmp_path):
    settings = dict(hook=dict(update_bn=2))
    case.train(folder=tmp_path / 'whole', **settings)
    case.train(epochs=3, **settings)
    case.train(resume=True, **settings)
    whole = averaged(tmp_path / 'whole' / case.file(6).name)
    assert_same(averaged(case.file(6))['state_dict'], whole['state_dict'])


class Caching(Points):
    def __init__(self):
        super().__init__()
        self.cache, self.shift = [], 0

    def __getitem__(self, index):
        self.cache.append(index)
        item = super().__getitem__(index)
        return {**item, 'x': item['x'] + self.shift}


@pytest.mark.parametrize('built', [False, True])
def test_the_refresh_sees_a_switched_pipeline_and_leaves_its_cache(case, built):
    runner = case.runner(hook=dict(update_bn=4), optim_wrapper__optimizer__lr=0.0)
    data = {**runner._train_dataloader, 'dataset': dict(type=Caching)}
    runner._train_dataloader = runner.build_dataloader(data) if built else data
    dataset = runner.train_dataloader.dataset
    runner.model.register_forward_hook(lambda *_: setattr(dataset, 'shift', runner.iter // 16 * 50))
    runner.train()
    assert len(dataset.cache) == 24 * 4
    for epoch, shift in ((2, 0), (6, 50)):
        saved = averaged(case.file(epoch))['state_dict']
        mean = (dataset.x.mean(0) + shift) @ saved['stem.weight'].T + saved['stem.bias']
        torch.testing.assert_close(saved[STATISTICS[0]], mean)


def test_an_assigner_that_the_loss_tunes_is_untouched(swa):
    class Tuning(Toy):
        def predict(self, x):
            self.bbox_assigner.threshold += self.training
            return super().predict(x)

    (model := Tuning()).bbox_assigner = SimpleNamespace(assign=None, threshold=0)
    swa.train(model=model, hook=dict(update_bn=2))
    assert model.bbox_assigner.threshold == 24


def test_a_refresh_that_cannot_run_leaves_the_plain_average_and_its_cause(swa):
    class Preparing(Toy):
        def train_step(self, data, optim_wrapper):
            return super().train_step({**data, 'x': data['x'].float()}, optim_wrapper)

    doubles = dict(type='Doubles')
    runner = swa.train(model=Preparing(), hook=dict(update_bn=2), train_dataloader__dataset=doubles)
    assert_close(averaged(swa.file(6))['state_dict'], swa.expected(runner.recorder.states))
    (problem,) = report(swa.folder).problems
    assert 'train_step of its own' in problem and 'update_bn=0' in problem


@DATASETS.register_module()
class Doubles(Points):
    def __getitem__(self, index):
        item = super().__getitem__(index)
        return {**item, 'x': item['x'].double()}
