"""Checks that run inside each of two ranks. They share one launch, which takes longer than they."""

import itertools
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from mmengine.hooks import Hook
from mmengine.model import MMDistributedDataParallel
from mmengine.runner import FlexibleRunner
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from mmavg import AveragedModel, Averager, Uniform, Window, report
from support import plain as plain_loop
from support import reference
from support.probe import gathered
from support.reference import assert_close, assert_same
from support.runs import Case, averaged, averaging_hook, independent_runners, log_text
from support.toy import Toy


def ddp_runner(case, model, **settings):
    wrapped = MMDistributedDataParallel(module=model, broadcast_buffers=False)
    return case.runner(model=wrapped, launcher='pytorch', **settings)


def whole(state):
    return {
        k: v.full_tensor() if hasattr(v, 'full_tensor') else v.clone() for k, v in state.items()
    }


def dtensors_are_averaged_without_communication(folder):
    x, mesh = torch.ones(4, 3).cumsum(0), init_device_mesh('cpu', (2,))
    for method, profile in ((Uniform(), reference.uniform(4)), (Window(2), reference.window(4, 2))):
        model = Toy(tied=False)
        for part in (model.stem, model):
            fully_shard(part, mesh=mesh)
        optimizer, states = torch.optim.SGD(model.parameters(), lr=0.1), []
        average = AveragedModel(model, mode='state_dict', method=method)
        for _ in range(4):
            model(x, x[:, :1], 'loss')['loss'].backward()
            optimizer.step()
            with torch.profiler.profile() as profiler:
                average.update_parameters(model)
            assert not [event.name for event in profiler.events() if 'c10d' in event.name]
            states.append(whole(model.state_dict()))
        clone = AveragedModel(model, mode='state_dict', method=method)
        clone.load_state_dict(average.state_dict())
        saved = {k[7:]: v for k, v in clone.state_dict().items() if k.startswith('module.')}
        assert saved['stem.weight'].to_local().shape == (2, 3)
        assert_close(whole(saved), reference.combine(states, profile))

        plain = Toy(tied=False).eval()
        plain.load_state_dict(whole(saved))
        raw = model.eval()(x, x[:, :1])  # This leaves the root's weights gathered.
        with average.applied_to(model):
            assert model(x, x[:, :1]) == pytest.approx(plain(x, x[:, :1]))
        assert model(x, x[:, :1]) == raw


def fsdp_runner(case, **settings):
    wrapper = dict(device_id='cpu', auto_wrap_policy=dict(type='size_based', min_num_params=15))
    strategy = dict(type='FSDPStrategy', state_dict_cfg='full', model_wrapper=wrapper)
    cfg = case.config(model__tied=False, train_dataloader__dataset__size=32, **settings)
    return FlexibleRunner(**cfg.to_dict(), launcher='pytorch', strategy=strategy)


def fsdp_only_watches_and_holds_a_share(folder):
    case = Case('swa', 'epoch', folder)
    plain = fsdp_runner(case, hook=None, folder=folder / 'plain', epochs=3)
    watched = fsdp_runner(case, hook=dict(update_bn=2), epochs=3)
    assert_same(gathered(watched.train()), gathered(plain.train()))
    held = sum(each.numel() for each in averaging_hook(watched).averaged_model.parameters())
    assert held == sum(each.numel() for each in watched.model.parameters())
    assert held < sum(each.numel() for each in Toy(tied=False).parameters())


def fsdp_resumes_its_average(folder):
    unbroken, case = (Case('lawa', 'epoch', folder / name) for name in ('whole', 'run'))
    settings = dict(optim_wrapper__optimizer__momentum=0)
    fsdp_runner(unbroken, epochs=4, **settings).train()
    fsdp_runner(case, epochs=3, **settings).train()
    dist.barrier()
    # MMEngine passes FSDP the optimizer's state in the wrong order, and this SGD has none.
    with mock.patch('mmengine._strategy.fsdp.FSDPStrategy.load_optim_state_dict'):
        fsdp_runner(case, epochs=4, resume=True, **settings).train()
    assert_close(averaged(case.file(4))['state_dict'], averaged(unbroken.file(4))['state_dict'])


class FailingOnRankOne(Toy):
    passes = 0

    def forward(self, x, y, mode='tensor'):
        FailingOnRankOne.passes += mode == 'predict'
        if mode == 'predict' and self.passes == 1 and dist.get_rank() == 1:
            raise RuntimeError('CUDA out of memory')
        return super().forward(x, y, mode)


def a_pass_that_fails_on_one_rank_is_given_up_on_all(folder):
    runner = ddp_runner(Case('swa', 'epoch', folder), FailingOnRankOne(), epochs=2)
    runner.train()
    assert ['toy/swa_mAP' in seen for seen in runner.recorder.metrics] == [False, True]
    assert dist.get_rank() or 'out of memory' in log_text(runner)


def a_hook_or_a_refresh_that_fails_on_one_rank_is_given_up_on_all(folder):
    class Preparing(Hook):
        calls = itertools.count()

        def before_val(self, runner):
            if next(self.calls) == 0 and dist.get_rank() == 1:
                raise RuntimeError('no gallery')

    class FailingRefresh(Toy):
        def forward(self, x, y, mode='tensor'):
            if mode == 'loss' and not torch.is_grad_enabled() and dist.get_rank() == 1:
                raise RuntimeError('CUDA out of memory')
            return super().forward(x, y, mode)

    runner = ddp_runner(Case('swa', 'epoch', folder / 'hook'), Toy(), epochs=2)
    runner.register_hook(Preparing())
    runner.train()
    assert ['toy/swa_mAP' in seen for seen in runner.recorder.metrics] == [False, True]
    case = Case('swa', 'epoch', folder / 'refresh')
    runner = ddp_runner(case, FailingRefresh(), epochs=2, hook=dict(update_bn=2))
    runner.train()
    assert len(runner.recorder.metrics) == 2
    assert dist.get_rank() or 'out of memory' in log_text(runner)


def a_sample_that_fails_on_one_rank_is_in_the_report(folder):
    class FailingOnce(Uniform):
        def weight(self, n_averaged):
            if dist.get_rank() == 1 and step == 2:
                raise RuntimeError('CUDA out of memory')
            return super().weight(n_averaged)

    step, model = 0, torch.nn.Linear(1, 1)
    averager = Averager(model, lambda _: {'loss': 1}, folder, method=FailingOnce())
    while step < 4:
        step += 1
        averager.step()
    averager.finish()
    (problem,) = report(folder).problems
    assert 'rank 1' in problem and 'out of memory' in problem


def without_evaluate_one_rank_alone_may_apply_the_average(folder):
    ends = []
    for is_applied in (False, True):
        model = torch.nn.parallel.DistributedDataParallel(net := plain_loop.Net())
        save = lambda inner, path: torch.save(inner.state_dict(), path)  # noqa: E731
        averager = Averager(model, work_dir=folder / str(is_applied), save=save)
        for _ in range(2):
            plain_loop.train_an_epoch(model, plain_loop.sgd(net), averager.step)
            if is_applied and dist.get_rank() == 0:
                with averager.applied():
                    seen = plain_loop.snapshot(net)
        ends.append(plain_loop.snapshot(net))
        best = averager.finish()
    assert_same(*ends)
    if dist.get_rank() == 0:
        assert_same(torch.load(best.path), seen)


def a_checkpoint_that_only_rank_zero_has_stops_all(folder):
    case = Case('swa', 'epoch', folder / str(dist.get_rank()))
    ddp_runner(case, Toy(), epochs=1).train()
    runner = ddp_runner(case, Toy(), resume=True)
    # As on two machines: what rank 0 has written is not there for rank 1.
    missing = mock.patch('os.path.exists', lambda path: dist.get_rank() == 0)
    with missing, pytest.raises(ValueError, match='does not exist on every rank'):
        runner.train()


if __name__ == '__main__':
    dist.init_process_group('gloo')
    for check in (
        dtensors_are_averaged_without_communication,
        fsdp_only_watches_and_holds_a_share,
        fsdp_resumes_its_average,
        a_pass_that_fails_on_one_rank_is_given_up_on_all,
        a_hook_or_a_refresh_that_fails_on_one_rank_is_given_up_on_all,
        a_sample_that_fails_on_one_rank_is_in_the_report,
        without_evaluate_one_rank_alone_may_apply_the_average,
        a_checkpoint_that_only_rank_zero_has_stops_all,
    ):
        with independent_runners():
            check(Path(sys.argv[1]) / check.__name__)
        print(f'passed: {check.__name__}', flush=True)
    dist.barrier()
    # DTensor's caches keep the group for good, and its threads could abort Python's own exit.
    os._exit(0)
