"""The hooks in a Runner on a GPU: precisions, layouts, compilation, placement, waits and a kill."""

from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from support import ROOT, reference
from support.commands import on_the_gpus, run, saved
from support.pretended_gpu import waits_forbidden
from support.reference import assert_close, assert_same
from support.sized import drift

from mmavg import AveragedModel, Exponential, Window, report

pytest.importorskip('mmengine')
from support.runs import Case, averaged, averaging_hook
from support.toy import At, Toy, snapshot


class Convolving(Toy):
    """Its kernel is large enough for the batched update, and has a layout to change."""

    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(12, 12, 2)
        torch.nn.init.constant_(self.conv.weight, 0.01)

    def predict(self, x):
        x = x.to(self.conv.weight.dtype)
        mixed = self.conv(x.repeat(1, 16).view(-1, 12, 2, 2)).mean((1, 2))
        return (super().predict(x) + mixed).float()


def devices(state):
    return {key: value.device.type for key, value in state.items() if key != 'n_averaged'}


@pytest.mark.parametrize('variant', ['amp', 'bfloat16', 'channels_last', 'compile'])
def test_each_hook_resumes_its_average_with_amp_bfloat16_channels_last_and_compile(
    tmp_path, device, kind, variant
):
    def model():
        layout = torch.channels_last if variant == 'channels_last' else torch.contiguous_format
        dtype = torch.bfloat16 if variant == 'bfloat16' else torch.float32
        return Convolving().to(dtype=dtype, memory_format=layout)

    def train(**more):
        runner = case.runner(model=model(), **settings, **more)
        if variant == 'compile':
            runner.cfg.compile = dict(backend='inductor' if device == 'cuda' else 'eager')
        runner.train()
        return runner

    case, settings = Case(kind, 'epoch', tmp_path), {}
    if variant == 'compile':  # Torch 2.1 cannot trace the momentum of SGD.
        settings['optim_wrapper__optimizer__momentum'] = 0
    with ExitStack() as stack:
        if variant == 'amp':
            settings['optim_wrapper__type'] = 'AmpOptimWrapper'
            if device == 'cpu':  # MMEngine asks for a GPU, though torch has bfloat16 here too.
                settings['optim_wrapper__dtype'] = 'bfloat16'
                target = 'mmengine.optim.optimizer.amp_optimizer_wrapper.is_cuda_available'
                stack.enter_context(mock.patch(target, lambda: True))
        states = train(epochs=3).recorder.states
        runner = train(resume=True)
    written, expected = (
        averaged(case.file(6))['state_dict'],
        case.expected({**states, **runner.recorder.states}),
    )
    assert_close(written, expected, 2**-7 if variant == 'bfloat16' else 1e-5)
    assert set(devices(written).values()) == {'cpu'} and not report(tmp_path).problems
    for key, where in devices(averaging_hook(runner).averaged_model.state_dict()).items():
        assert where == ('cpu' if key.startswith('window.') else device), key


@pytest.mark.parametrize('kind', ['swa', 'ema', 'auto'])
def test_an_update_does_not_make_the_host_wait(tmp_path, card, kind):
    class Drifting(Convolving):
        def train_step(self, data, optim_wrapper):
            drift(self)
            return {'loss': torch.zeros(())}

    def forbid(runner):
        if runner.iter > 4:
            watch.enter_context(waits_forbidden())

    hook = {} if kind == 'auto' else dict(by_epoch=False, interval=1)
    with ExitStack() as watch:
        before = At('after_train_iter', forbid, priority='NORMAL')
        after = At('after_train_iter', lambda _: watch.close(), priority=51)
        runner = Case(kind, 'iter', tmp_path).train(before, after, model=Drifting(), hook=hook)
    assert averaging_hook(runner).n_averaged == 24 and not report(tmp_path).problems


@pytest.mark.parametrize('method', [Exponential(0.5), Window(2)], ids=str)
def test_mixed_devices_and_a_move_are_followed(card, method):
    model, states = Toy(tied=False), []
    model.head.to(card)
    average = AveragedModel(model, mode='state_dict', method=method)
    for moved in (model.head, model):
        moved.to(card)
        drift(model)
        average.update_parameters(model)
        states.append(snapshot(model))
        held = {key: average.state_dict()[f'module.{key}'] for key in model.state_dict()}
        assert devices(held) == devices(model.state_dict())
    assert_close({k: v.cpu() for k, v in held.items()}, reference.combine(states, [0.5, 0.5]))


@pytest.mark.parametrize('method', [Exponential(0.5), Window(3)], ids=str)
def test_an_average_on_the_host_leaves_no_copy_on_the_gpu(card, method):
    model = torch.nn.Linear(1024, 1024, bias=False).to(card)
    before, raw = torch.cuda.memory_allocated(), snapshot(model)
    average = AveragedModel(model, device='cpu', method=method)
    for _ in range(5):
        average.update_parameters(model)
    with average.applied_to(model):
        assert torch.cuda.memory_allocated() == before
    assert_same(snapshot(model), raw)


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_unbroken_one_s_average(tmp_path):
    whole, case = (Case('auto', 'epoch', tmp_path / name) for name in ('whole', 'run'))
    whole.train()
    killing = [dict(type='Kill', iteration=10)]
    config = saved(case.config(custom_hooks=killing), tmp_path / 'killed.py')
    run('python', ROOT / 'tools/train.py', config, succeeds=False, **on_the_gpus(1))
    assert report(case.folder).status == 'stopped'
    runner = case.train(resume=True)
    assert min(runner.recorder.states) == 9 and not report(case.folder).problems
    assert_close(averaged(case.file(6))['state_dict'], averaged(whole.file(6))['state_dict'], 1e-5)
