"""Placement, offload, AMP and resume on a GPU, where a Runner puts the model by itself."""

import pytest
import torch
from support import reference
from support.reference import assert_close, assert_same
from support.runs import Case, averaged, averaging_hook
from support.toy import At, Toy, snapshot

from mmavg import AveragedModel, Exponential, Window, report

pytestmark = pytest.mark.cuda


def devices(state):
    return {key: value.device.type for key, value in state.items() if key != 'n_averaged'}


@pytest.mark.parametrize('device', [None, 'cpu'])
@pytest.mark.parametrize('amp', [False, True])
def test_a_resumed_average_is_right_and_lives_where_it_was_asked_to(every_case, device, amp):
    case = every_case
    settings = dict(hook=dict(device=device))
    if amp:
        settings['optim_wrapper__type'] = 'AmpOptimWrapper'
    states = case.train(epochs=3, **settings).recorder.states
    runner = case.train(resume=True, **settings)
    saved = averaged(case.file(6))['state_dict']
    assert_close(saved, case.expected({**states, **runner.recorder.states}))
    assert set(devices(saved).values()) == {'cpu'}
    for key, where in devices(averaging_hook(runner).averaged_model.state_dict()).items():
        assert where == ('cpu' if device or key.startswith('window.') else 'cuda'), key


@pytest.mark.parametrize('kind', ['swa', 'ema', 'auto'])
def test_an_update_does_not_make_the_host_wait(every_case):
    case = every_case

    def mode(name):
        return lambda runner: torch.cuda.set_sync_debug_mode(name if runner.iter > 4 else 'default')

    before = At('after_train_iter', mode('error'), priority='ABOVE_NORMAL')
    after = At('after_train_iter', mode('default'), priority=51)
    try:
        runner = case.train(
            before, after, hook={} if case.kind == 'auto' else dict(by_epoch=False, interval=1)
        )
    finally:
        torch.cuda.set_sync_debug_mode('default')
    assert averaging_hook(runner).n_averaged == 24  # A refused sync would cost a sample.


@pytest.mark.parametrize('method', [Exponential(0.5), Window(2)], ids=str)
def test_mixed_devices_and_a_move_are_followed(method):
    model, states = Toy(), []
    model.head.cuda()
    average = AveragedModel(model, mode='state_dict', method=method)
    for change in (lambda: None, model.cuda):
        change()
        model.head.weight.data += 1
        model.stem.weight.data += 1
        average.update_parameters(model)
        states.append(snapshot(model))
        assert devices(average.module.state_dict()) == devices(model.state_dict())
    assert_close(average.module.state_dict(), reference.combine(states, [0.5, 0.5]))


@pytest.mark.parametrize('method', [Exponential(0.5), Window(3)], ids=str)
def test_an_offloaded_average_leaves_no_copy_on_the_gpu(method):
    model = torch.nn.Linear(2048, 2048).cuda()
    before, raw = torch.cuda.memory_allocated(), snapshot(model)
    average = AveragedModel(model, device='cpu', method=method)
    for _ in range(5):
        average.update_parameters(model)
    with average.applied_to(model):
        assert torch.cuda.memory_allocated() == before
    assert_same(model.state_dict(), raw)


def test_a_training_that_fills_the_gpu_still_fits_with_averaging(tmp_path):
    model = Toy(tied=False)
    model.large = torch.nn.Parameter(torch.ones(2**24))  # 64 MB, of which three will not fit.
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 200e6) / total)
    try:
        runner = Case('auto', 'iter', tmp_path).train(model=model, epochs=2)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    hook = averaging_hook(runner)
    assert hook.n_averaged == 8 and not report(tmp_path).problems
    assert set(devices(hook.averaged_model.state_dict()).values()) == {'cpu'}
