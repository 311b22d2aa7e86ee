"""A whole Runner on tensors that say cuda:0."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from support.pretended_gpu import pretended_gpu
from support.reference import assert_close
from support.runs import Case, averaged, averaging_hook, build, interrupt, log_text, toy_config
from support.toy import At, Toy

from mmavg import Averager, Power, report
from mmavg.utils import ranks


class Drifting(Toy):
    """It moves its weights without a backward pass. One of them is too large to be joined."""

    def __init__(self):
        super().__init__(tied=False)
        self.large = torch.nn.Parameter(torch.ones(600))

    @torch.no_grad()
    def train_step(self, data, optim_wrapper):
        data = self.data_preprocessor(data, True)
        losses = self(**data, mode='loss')
        for parameter in self.parameters():
            parameter.add_((parameter * 9 + data['x'].sum()).sin(), alpha=0.1)
        return losses


@contextmanager
def on_the_gpu():
    with pretended_gpu() as gpu, mock.patch('mmengine.runner.runner.get_device', lambda: 'cuda:0'):
        yield gpu


@pytest.fixture
def gpu():
    with on_the_gpu() as pretended:
        yield pretended


def costs_of_a_sample(gpu, case, **hook):
    """What the averaging hook's call at iteration 7 adds to the counts."""
    counts = []
    before = At('after_train_iter', lambda _: counts.append(gpu.count.copy()), 7, 'NORMAL')
    after = At('after_train_iter', lambda _: counts.append(gpu.count.copy()), 7, 51)
    runner = case.train(before, after, model=Drifting(), epochs=2, hook=hook)
    assert runner.model.large.is_cuda and not report(case.folder).problems
    size = sum(each.numel() * each.element_size() for each in runner.model.state_dict().values())
    return counts[1] - counts[0], size


@pytest.mark.parametrize('kind, averages', [('ema', 1), ('auto', 3)])
def test_a_sample_never_waits_and_takes_the_fused_kernel(gpu, tmp_path, kind, averages):
    costs, _ = costs_of_a_sample(gpu, Case(kind, 'iter', tmp_path))
    assert (costs['waits'], costs['slow_foreach'], costs['_foreach_lerp_']) == (0, 0, averages)


def test_weights_cross_the_bus_once_for_all_widths(gpu, tmp_path):
    costs, size = costs_of_a_sample(gpu, Case('auto', 'iter', tmp_path), device='cpu')
    assert costs['bytes'] == size


@pytest.mark.parametrize(
    'kind, hook', [('auto', {}), ('auto', dict(device='cpu')), ('lawa', dict(update_bn=2))], ids=str
)
def test_a_resume_a_refresh_and_the_final_evaluations_give_the_cpu_s_values(tmp_path, kind, hook):
    expected, case = (Case(kind, 'epoch', tmp_path / name) for name in ('cpu', 'gpu'))
    expected.train(model=Drifting(), epochs=3, hook=hook)
    with on_the_gpu():
        interrupt(case, 'after_train_iter', 10, model=Drifting(), epochs=3, hook=hook)
        case.train(model=Drifting(), epochs=3, hook=hook, resume=True)
    found, wanted = report(case.folder), report(expected.folder)
    assert not found.problems and any(
        'refreshed' in str(row['method']) for row in found.validations
    )
    assert [row['score'] for row in found.validations] == pytest.approx(
        [row['score'] for row in wanted.validations]
    )
    assert_close(averaged(case.best)['state_dict'], averaged(expected.best)['state_dict'])


@pytest.mark.parametrize('resumed', [False, True])
@pytest.mark.parametrize(
    'total, free, hook, where, words',
    [
        (10**6, 10**6, {}, 'cuda', 'It stays on the GPU'),
        (10**5, 10**5, {}, 'cpu', 'more than a tenth of the 100kB of cuda:0'),
        (10**6, 5000, {}, 'cpu', 'and cuda:0 has 5.00kB free'),
        (10**5, 10**5, dict(device='cuda:0'), 'cuda', ' on cuda:0, and'),
    ],
)
def test_averages_stay_on_a_gpu_of_which_they_need_a_tenth(
    gpu, tmp_path, total, free, hook, where, words, resumed
):
    case = Case('auto', 'iter', tmp_path)
    with mock.patch('torch.cuda.mem_get_info', lambda _: (free, total)):
        if resumed:
            case.train(model=Drifting(), epochs=1, hook=hook)
        runner = case.train(model=Drifting(), epochs=2, resume=resumed, hook=hook)
    hook = averaging_hook(runner)
    assert hook.n_averaged == 8 and not report(tmp_path).problems
    assert hook.averaged_model.state_dict()['module.large'].device.type == where
    (first_line,) = (each for each in log_text(runner).splitlines() if 'Averaging takes' in each)
    assert words in first_line


def test_the_tenth_is_for_all_hooks_together(gpu, tmp_path):
    gpu.total = 70_000  # A tenth is two and a half copies.
    second = dict(type='mmavg.EMAHook', prefix='second_')
    runner = Case('ema', 'iter', tmp_path).train(model=Drifting(), epochs=1, custom_hooks=[second])
    averages = (averaging_hook(runner, each).averaged_model for each in ('swa_', 'second_'))
    assert [each.state_dict()['module.large'].device.type for each in averages] == ['cuda', 'cpu']


@pytest.mark.parametrize('resumes_with_room', [False, True])
def test_on_the_host_an_ema_without_arguments_samples_seldom_and_keeps_its_window(
    gpu, tmp_path, resumes_with_room
):
    class Rising(Toy):
        def train_step(self, data, optim_wrapper):
            self.head.bias.detach().add_(1)
            return {'loss': torch.zeros(())}

    def train(epochs):
        cfg = toy_config(tmp_path, 'iter', epochs, resume=True, train_cfg__val_interval=800)
        cfg.default_hooks.update(swa=dict(type='mmavg.EMAHook'), logger=None)
        cfg.default_hooks.checkpoint.interval = 800
        runner = build(cfg, model=Rising())
        runner.hooks.remove(runner.recorder)
        runner.train()
        return averaging_hook(runner)

    gpu.total = 1000
    assert train(200).n_averaged == 320 + 160 + 40  # Of 800 steps.
    gpu.total = 10**6 if resumes_with_room else 1000
    hook, first = train(210), Toy().head.bias.item()
    assert hook.n_averaged == 520 + (40 if resumes_with_room else 10)
    gamma = Power(0.05).gamma
    mean_step = hook.averaged_model.state_dict()['module.head.bias'].item() - first
    assert mean_step == pytest.approx(840 * (gamma + 1) / (gamma + 2), abs=2.5)


def test_a_validation_that_draws_nothing_does_not_set_the_gpu_s_generator(gpu, tmp_path):
    def evaluate(model):
        if draws:
            torch.cuda.default_generators[0].seed()
        return {'loss': 1}

    averager = Averager(torch.nn.Linear(2, 1).to('cuda:0'), evaluate, tmp_path)
    for draws in (False, True):
        averager.step()
        before = torch.cuda.get_rng_state(0)
        averager.before_validation()
        assert torch.equal(torch.cuda.get_rng_state(0), before)
        assert (gpu.count['set_rng_state'] > 0) == draws


def test_ranks_talk_through_the_model_s_gpu_and_not_the_current_one(tmp_path, monkeypatch):
    current, used = [None], set()

    @contextmanager
    def on(device):
        current.append(device)
        yield
        current.pop()

    def gather(values, *own):
        used.add(current[-1])

    monkeypatch.setattr(torch.cuda, 'device', on)
    monkeypatch.setattr(ranks, '_gpus', [])
    two = dict(is_initialized=lambda: True, get_world_size=lambda: 2, get_rank=lambda: 0)
    collectives = dict(broadcast_object_list=gather, all_gather_object=gather)
    with pretended_gpu(), mock.patch.multiple(torch.distributed, **two, **collectives):
        averager = Averager(torch.nn.Linear(2, 1).to('cuda:0'), lambda _: {'loss': 1}, tmp_path)
        averager.step()
        averager.finish()
    assert used == {torch.device('cuda:0')}
