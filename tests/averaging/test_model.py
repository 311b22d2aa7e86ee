import copy
import pickle
import threading

import pytest
import torch
from support import reference
from support.reference import assert_close, assert_same
from support.toy import Toy, snapshot
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim import swa_utils

from mmavg import AveragedModel, Exponential, Power, Uniform, Window
from mmavg.averaging import live

METHODS = {
    'uniform': (Uniform(), reference.uniform),
    'exponential': (Exponential(0.1), lambda n: reference.exponential(n, 0.1)),
    'power': (Power(0.1), lambda n: reference.power(n, 0.1)),
    'window': (Window(3), lambda n: reference.window(n, 3)),
}
every_method = pytest.mark.parametrize('method, profile', METHODS.values(), ids=METHODS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def network():
    # The last layer is large enough for the path that updates tensors one by one.
    return nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 9), nn.Linear(9, 5000)
    )


@torch.no_grad()
def move(model):
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.add_(torch.rand_like(tensor) if tensor.is_floating_point() else 1)


def feed(averaged, model, samples):
    states = []
    for _ in range(samples):
        move(model)
        averaged.update_parameters(model)
        states.append(snapshot(model))
    return states


def weights(averaged):
    return {k[7:]: v for k, v in averaged.state_dict().items() if k.startswith('module.')}


@every_method
@pytest.mark.parametrize('mode', ['parameters', 'state_dict'])
@pytest.mark.parametrize('make', [network, Toy])
def test_equals_the_closed_form_after_every_sample(method, profile, mode, make):
    model, states = make(), []
    averaged = AveragedModel(model, mode=mode, method=method)
    copied = ('running_mean', 'running_var') if mode == 'parameters' else ()
    for n in range(1, 9):
        states += feed(averaged, model, 1)
        assert averaged.n_averaged == n
        assert_close(weights(averaged), reference.combine(states, profile(n), copied))


@pytest.mark.parametrize('mode', ['parameters', 'state_dict'])
@pytest.mark.parametrize('avg_fn', [None, lambda average, new, n: 0.9 * average + 0.1 * new])
def test_agrees_with_torch(mode, avg_fn):
    model = network()
    ours = AveragedModel(model, avg_fn=avg_fn, mode=mode)
    # Given a function, since torch's batched default fails on integer buffers.
    function = avg_fn or swa_utils.get_swa_avg_fn()
    theirs = swa_utils.AveragedModel(model, avg_fn=function, use_buffers=mode == 'state_dict')
    for _ in range(5):
        feed(ours, model, 1)
        theirs.update_parameters(model)
    counter = 'module.1.num_batches_tracked'  # Torch averages it, and mmavg copies it.
    assert_close(ours.state_dict(), {**theirs.state_dict(), counter: torch.tensor(5)})
    assert_close(dict(ours.named_parameters()), dict(theirs.named_parameters()))
    batches = [torch.randn(4, 2, 4, 4) for _ in range(3)]
    for averaged in (ours, theirs):
        swa_utils.update_bn(batches, averaged)
    torch.testing.assert_close(ours.eval()(batches[0]), theirs.eval()(batches[0]))


def test_exponential_avg_fn_averages_batchnorm_statistics():
    model = network()
    averaged = AveragedModel(model, avg_fn=lambda a, b, n: a.lerp(b, 0.3), mode='state_dict')
    states = feed(averaged, model, 6)
    assert_close(weights(averaged), reference.combine(states, reference.exponential(6, 0.3)))


def step_response(model, method, start, end, updates):
    averaged = AveragedModel(model, mode='state_dict', method=method)
    for value in [start] + [end] * updates:
        for parameter in model.parameters():
            parameter.data.fill_(value)
        averaged.update_parameters(model)
    return next(averaged.parameters()).flatten()[0].item()


def test_a_layer_shared_by_three_heads_is_updated_once():
    heads = nn.ModuleList([nn.Conv2d(1, 1, 1)] * 3)
    assert step_response(heads, Exponential(0.1), 0, 1, 1) == pytest.approx(0.1)


@pytest.mark.parametrize('dtype', [torch.bfloat16, torch.float16])
def test_half_precision_weights_keep_small_steps(dtype):
    result = step_response(nn.Linear(1, 1).to(dtype), Exponential(0.0002), 1, 2, 1000)
    assert result == pytest.approx(1.1813, abs=1e-4)  # 2 - 0.9998^1000


@every_method
def test_integers_masks_and_constants_stay_exact(method, profile):
    model = nn.Linear(2, 2)
    model.register_buffer('index', torch.tensor([2**53 + 1, 3]))
    model.register_buffer('mask', torch.tensor([True, False]))
    model.register_buffer('causal', torch.tensor([0.0, -torch.inf]))
    model.register_buffer('constant', torch.tensor([0.1, 1 / 3]))
    averaged = AveragedModel(model, mode='state_dict', method=method)
    for _ in range(8):
        model.index.add_(2)
        model.mask.logical_not_()
        averaged.update_parameters(model)
        for name, buffer in model.named_buffers():
            assert torch.equal(weights(averaged)[name], buffer)


def rebind(model):
    model[1].running_mean = model[1].running_mean + 1


def replace_parameter(model):
    model[3].weight = nn.Parameter(model[3].weight + 1)


def replace_data(model):
    model[4].weight.data = model[4].weight.data + 1


def replace_module(model):
    model[3] = nn.Linear(16, 9)


def transpose_in_memory(model):
    model[3].weight.data = model[3].weight.data.t().contiguous().t()


def leave_gaps(model):
    model[3].weight.data = torch.randn(9, 32)[:, ::2]


def regrow_storage(model):
    model[1].running_var.resize_(10**6).resize_(4)  # As quantization observers do.


CHANGES = [
    rebind,
    replace_parameter,
    replace_data,
    replace_module,
    transpose_in_memory,
    leave_gaps,
    regrow_storage,
    nn.Module.double,
    nn.Module.bfloat16,
    nn.Module.share_memory,
    lambda model: model.to(memory_format=torch.channels_last),
    lambda model: model.load_state_dict(network().state_dict(), assign=True),
]


@every_method
@pytest.mark.parametrize('change', CHANGES)
def test_follows_rebound_moved_and_recast_tensors(method, profile, change):
    model = network()
    averaged = AveragedModel(model, mode='state_dict', method=method)
    states = feed(averaged, model, 4)
    change(model)
    states += feed(averaged, model, 1)
    assert_close(weights(averaged), reference.combine(states, profile(5)))
    with averaged.applied_to(model):
        assert_close(model.state_dict(), weights(averaged), tolerance=1e-2)
    assert_same(model.state_dict(), states[-1])


def test_an_update_does_not_walk_the_model(monkeypatch):
    model = network()
    averaged = AveragedModel(model, mode='state_dict')
    states = feed(averaged, model, 2)
    with monkeypatch.context() as patch:
        for name in ('state_dict', 'named_modules', 'named_parameters', 'named_buffers'):
            patch.delattr(nn.Module, name)
        patch.delattr('mmavg.averaging.live.walk')
        averaged.update_parameters(model)
    assert_close(weights(averaged), reference.combine(states, [1 / 3, 2 / 3]))


def test_applied_to_restores_the_model_after_an_exception():
    model = network()
    averaged = AveragedModel(model, mode='state_dict')
    states = feed(averaged, model, 3)
    addresses = [tensor.data_ptr() for tensor in model.state_dict().values()]
    with pytest.raises(KeyError), averaged.applied_to(model):
        assert_same(model.state_dict(), weights(averaged))
        rebind(model)
        raise KeyError
    assert_same(model.state_dict(), states[-1])
    assert addresses == [tensor.data_ptr() for tensor in model.state_dict().values()]


def test_module_shares_the_average_and_not_the_model():
    model = network()
    averaged = AveragedModel(model)
    clone = averaged.module
    states = feed(averaged, model, 3)
    assert averaged.module is clone
    assert_same(clone.state_dict(), weights(averaged))
    assert_same(model.state_dict(), states[-1])


def test_a_model_that_cannot_be_copied_is_averaged():
    model = network()
    model.lock = threading.Lock()
    averaged = AveragedModel(model, mode='state_dict')
    states = feed(averaged, model, 2)
    assert_close(weights(averaged), reference.combine(states, reference.uniform(2)))
    with pytest.raises(ValueError, match='applied_to'):
        averaged(torch.zeros(1))


def test_tensors_pair_by_name_through_wrappers():
    model = network()
    averaged = AveragedModel(nn.DataParallel(model), mode='state_dict')
    states = feed(averaged, model.cpu(), 1)
    move(model)
    averaged.update_parameters(torch.compile(model, backend='eager'))
    expected = reference.combine([*states, snapshot(model)], reference.uniform(2))
    assert_close(weights(averaged), expected)


@every_method
@pytest.mark.parametrize('how', ['state_dict', 'deepcopy', 'pickle'])
def test_a_saved_or_copied_average_goes_on(method, profile, how):
    model = network()
    averaged = AveragedModel(model, mode='state_dict', method=method)
    states = feed(averaged, model, 4)
    if how == 'state_dict':
        second = AveragedModel(model, mode='state_dict', method=method)
        second.load_state_dict(averaged.state_dict())
    else:
        second = (
            copy.deepcopy(averaged) if how == 'deepcopy' else pickle.loads(pickle.dumps(averaged))
        )
    later = feed(second, model, 1)
    assert_close(weights(second), reference.combine(states + later, profile(5)))
    assert_close(weights(averaged), reference.combine(states, profile(4)))


def test_two_averages_from_one_window_share_nothing():
    window, models = Window(3), [network(), network()]
    averages = [AveragedModel(model, mode='state_dict', method=window) for model in models]
    histories = [feed(averaged, model, 4) for averaged, model in zip(averages, models)]
    for averaged, states in zip(averages, histories):
        assert_close(weights(averaged), reference.combine(states, reference.window(4, 3)))


def test_a_window_slides_over_samples_that_lie_otherwise_in_memory():
    model = nn.Conv2d(16, 16, 3, bias=False)
    averaged = AveragedModel(model, method=Window(4))
    states = feed(averaged, model, 4)
    model.to(memory_format=torch.channels_last)
    for count in range(5, 10):
        states += feed(averaged, model, 1)
        assert_close(weights(averaged), reference.combine(states, reference.window(count, 4)))


@pytest.mark.parametrize('spike', [1e12, torch.inf, torch.nan])
@pytest.mark.parametrize('position', range(5))
def test_a_window_forgets_an_outlier(spike, position):
    model = nn.Linear(3, 3)
    averaged = AveragedModel(model, method=Window(4))
    feed(averaged, model, position)
    model.weight.data[0, 0] = spike
    averaged.update_parameters(model)
    model.weight.data[0, 0] = 1
    states = feed(averaged, model, 4)
    assert_close(weights(averaged), reference.combine(states, reference.uniform(4)))


@pytest.mark.parametrize('sigma_rel, gamma', [(0.05, 16.97), (0.10, 6.94)])
def test_power_exponents_are_the_papers(sigma_rel, gamma):
    assert Power(sigma_rel).gamma == pytest.approx(gamma, abs=0.005)


@pytest.mark.parametrize(
    'make, message',
    [
        (lambda: AveragedModel(network(), mode='all'), "'parameters' or 'state_dict'"),
        (lambda: AveragedModel(network(), avg_fn=max, method=Uniform()), 'not both'),
        (lambda: AveragedModel(network(), method='ema'), 'method must be'),
        (lambda: AveragedModel(network(), device='cuda:99'), 'device'),
        (lambda: AveragedModel(network()).update_parameters(Toy()), 'being averaged'),
        (lambda: AveragedModel(Toy()).update_parameters(Toy(outputs=2)), 'head.weight'),
        (lambda: Exponential(1), 'momentum'),
        (lambda: Power(0.3), 'sigma_rel'),
        (lambda: Window(0), 'k must'),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize('use_buffers', [False, True])
def test_code_written_for_torch_runs_unchanged(use_buffers):
    model = network()
    arguments = dict(multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9), use_buffers=use_buffers)
    ours, theirs = (kind(model, **arguments) for kind in (AveragedModel, swa_utils.AveragedModel))
    for step in range(6):
        move(model)
        for averaged in (ours, theirs):
            averaged.update_parameters(model)
            if step < 2:
                averaged.n_averaged.fill_(0)  # torchvision's warm-up.
    counter = 'module.1.num_batches_tracked'
    assert_close(ours.state_dict(), {**theirs.state_dict(), counter: torch.tensor(6)})
    assert ours.n_averaged == 4


@every_method
def test_a_view_that_changes_in_place_is_followed(method, profile):
    model = nn.Linear(3, 3)
    model.register_buffer('queue', torch.zeros(4))
    averaged = AveragedModel(model, mode='state_dict', method=method)
    states = feed(averaged, model, 2)
    model.weight.data = model.weight.data.t()
    model.queue.resize_(2)
    states += feed(averaged, model, 2)
    assert_close(weights(averaged), reference.combine(states, profile(4), copied=['queue']))


@pytest.mark.parametrize('normalise', [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_unit_vectors_masks_and_named_tensors_are_copied(normalise):
    model = nn.Sequential(normalise(nn.Linear(4, 4)), nn.Linear(4, 4), nn.Linear(4, 4))
    prune.random_unstructured(model[1], 'weight', 0.5)
    averaged = AveragedModel(model, mode='state_dict', copy=['2.b*'])
    states = feed(averaged, model, 3)
    copied = ('_u', '_v', 'weight_mask', '2.bias')
    assert_close(weights(averaged), reference.combine(states, reference.uniform(3), copied))


@every_method
def test_a_parameter_that_pruning_renames_keeps_its_average(method, profile):
    model = nn.Linear(4, 4)
    averaged = AveragedModel(model, mode='state_dict', method=method)
    history = [state['weight'] for state in feed(averaged, model, 3)]
    prune.l1_unstructured(model, 'weight', 0.5)
    history += [state['weight_orig'] for state in feed(averaged, model, 3)]
    expected = sum(share * weight for share, weight in zip(profile(6), history))
    torch.testing.assert_close(weights(averaged)['weight_orig'], expected)
    assert torch.equal(weights(averaged)['weight_mask'], model.weight_mask)


@every_method
@pytest.mark.parametrize('mode', ['parameters', 'state_dict'])
def test_a_statistic_that_is_not_finite_is_left_out(method, profile, mode):
    model = nn.BatchNorm1d(3)
    averaged = AveragedModel(model, mode=mode, method=method)
    states = feed(averaged, model, 4)
    before = weights(averaged)['running_var'].clone()
    model.running_var[0], model.running_mean[1] = torch.inf, torch.nan
    states += feed(averaged, model, 1)
    found = weights(averaged)
    assert averaged.first_non_finite() is None
    shares = profile(5) if mode == 'state_dict' else [0, 0, 0, 0, 1]
    history = [state['running_var'].clone() for state in states]
    history[-1][0] = before[0]
    torch.testing.assert_close(found['running_var'], sum(s * v for s, v in zip(shares, history)))


def test_an_unchanged_model_is_not_walked_again_even_with_tied_weights(monkeypatch):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    model[2].weight = model[0].weight
    average, walks = AveragedModel(model), []
    walk = live.walk
    monkeypatch.setattr(live, 'walk', lambda model: walks.append(model) or walk(model))
    for _ in range(3):
        model(torch.randn(4, 2)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        average.update_parameters(model)
    assert not walks
    model[0].weight.data = model[0].weight.data.t()
    average.update_parameters(model)
    assert walks == [model]


def test_a_scalar_is_followed_to_new_memory():
    model = nn.BatchNorm1d(2)
    model.scale = nn.Parameter(torch.tensor(1.0))
    average = AveragedModel(model)
    for value in (1, 2, 6):
        model.scale.data = torch.tensor(float(value))
        model.num_batches_tracked.data = torch.tensor(value)
        average.update_parameters(model)
    assert (average.module.scale.item(), average.module.num_batches_tracked.item()) == (3, 6)


class Caching(nn.Linear):
    """As LeViT's attention, it derives something from its weights in `eval()`."""

    def train(self, mode=True):
        self.doubled = None if mode else 2 * self.weight.detach()
        return super().train(mode)

    def forward(self, x):
        return x @ self.doubled.T


def test_a_cache_made_in_eval_mode_follows_the_average():
    model = Caching(1, 1, bias=False)
    average = AveragedModel(model).eval()
    for value, mean in ((1, 1), (3, 2), (8, 4)):
        model.weight.data.fill_(value)
        average.update_parameters(model)
        assert average(torch.ones(1, 1)).item() == 2 * mean


def test_no_private_guard_of_torch_is_needed(monkeypatch):
    monkeypatch.delattr(torch._C._dynamo.guards, 'TensorGuards', raising=False)
    average = AveragedModel(model := Toy())
    average.update_parameters(model)
    assert_same(average.module.state_dict(), model.state_dict())


def test_the_module_follows_the_average_after_it_changed_its_memory_format():
    model = torch.nn.Conv2d(2, 2, 2)
    ours, theirs = AveragedModel(model), torch.optim.swa_utils.AveragedModel(model)
    modules = [each.module.to(memory_format=torch.channels_last) for each in (ours, theirs)]
    for _ in range(3):
        model.weight.data += 1
        ours.update_parameters(model)
        theirs.update_parameters(model)
    torch.testing.assert_close(modules[0].weight, modules[1].weight)
    torch.testing.assert_close(ours.state_dict()['module.weight'], modules[1].weight)


@pytest.mark.slow
def test_a_long_equal_mean_follows_a_weight_that_drifts_by_less_than_float32_resolves():
    steps, drift = 200_000, 0.003
    model = torch.nn.Linear(1, 1, bias=False)
    average, weight = AveragedModel(model, method=Uniform()), model.weight.detach().numpy()
    for step in range(steps):
        weight[0, 0] = 1 + drift * step / steps
        average.update_parameters(model)
    assert average.module.weight.item() - 1 == pytest.approx(drift / 2, rel=0.05)
