"""A whole Runner on tensors that say cuda:0."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from support.pretended_gpu import pretended_gpu
from support.reference import assert_close
from support.runs import Case, averaged, averaging_hook, interrupt, log_text
from support.toy import At, Toy

from mmavg import Averager, report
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
@pytest.mark.parametrize('free, where', [(2**30, 'cuda'), (2**12, 'cpu')])
def test_averages_go_to_the_cpu_where_the_gpu_is_full(gpu, tmp_path, free, where, resumed):
    case = Case('auto', 'iter', tmp_path)
    memory = dict(mem_get_info=lambda _: (free, free), memory_reserved=lambda _: 0)
    memory.update(memory_allocated=lambda _: 0, max_memory_allocated=lambda _: 0)
    memory.update(get_per_process_memory_fraction=lambda _: 1)
    with mock.patch.multiple(torch.cuda, **memory):
        if resumed:
            case.train(model=Drifting(), epochs=1)
        runner = case.train(model=Drifting(), epochs=2, resume=resumed)
    hook = averaging_hook(runner)
    assert hook.n_averaged == 8 and not report(tmp_path).problems
    assert hook.averaged_model.state_dict()['module.large'].device.type == where
    assert ('the GPU has no room' in log_text(runner)) == (where == 'cpu')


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
