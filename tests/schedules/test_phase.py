import math

import pytest
from mmengine.config import Config
from support import FIXTURES, reference
from support.reference import assert_close
from support.runs import averaged, build, toy_config
from support.toy import At, Stop, stop

from mmavg import add_swa_phase, load_config
from mmavg.integrations.mmengine import phase_lr
from mmavg.integrations.mmengine.loading import reading_safely

BASES = {
    'none': None,
    'multistep': [
        dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=5),
        dict(type='MultiStepLR', end=3, milestones=[1, 2]),
    ],
    'long warm-up': dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=500),
    'open cosine': dict(type='CosineAnnealingLR', convert_to_iter_based=True),
    'open by epoch': dict(type='ExponentialLR', gamma=0.5),
    'open by iteration': dict(type='PolyLR', by_epoch=False, eta_min=0.001),
    'one cycle': dict(type='OneCycleLR', eta_max=0.2, by_epoch=False),
    'plateau': dict(type='ReduceOnPlateauLR', monitor='toy/mAP', rule='less', patience=0),
}


def base_config(folder, name='multistep', **settings):
    groups = dict(custom_keys=dict(stem=dict(lr_mult=0.25)), bypass_duplicate=True)
    settings = dict(optim_wrapper__paramwise_cfg=groups, train_cfg__val_interval=3, **settings)
    return toy_config(folder, epochs=3, param_scheduler=BASES[name], **settings)


def train(cfg, *hooks):
    runner = build(cfg, *hooks)
    runner.train()
    return runner.recorder


def cyclic(lr, epochs):
    low = lr / 100
    return [low + (lr - low) * (1 + math.cos(math.pi * t / 4)) / 2 for t in range(4)] * epochs


def assert_rates(rates, expected):
    """The stem is the first group and has a quarter of the head's rate."""
    assert [groups[-1] for groups in rates] == pytest.approx(expected, rel=1e-9)
    assert [groups[0] * 4 for groups in rates] == pytest.approx(expected, rel=1e-9)


def assert_averages_ends(folder, states, ends):
    expected = reference.combine([states[4 * e] for e in ends], reference.uniform(len(ends)))
    assert_close(averaged(folder / f'swa_model_{ends[-1]}.pth')['state_dict'], expected)


@pytest.mark.parametrize('name', BASES)
def test_the_base_schedule_is_kept_and_cycles_follow(tmp_path, name):
    cfg = base_config(tmp_path, name)
    before = cfg.to_dict()
    longer = add_swa_phase(cfg, epochs=2)
    assert cfg.to_dict() == before
    longer.dump(str(tmp_path / 'plain.py'))
    base, extended = train(cfg), train(Config.fromfile(str(tmp_path / 'plain.py')))
    assert extended.rates[:12] == base.rates
    rates = extended.rates[12:]
    if name == 'one cycle':  # It gives every group the same rate.
        rates = [[groups[0] / 4, groups[-1]] for groups in rates]
    assert_rates(rates, cyclic(0.1, 2))
    assert ['toy/swa_mAP' in seen for seen in extended.metrics] == [False, True, True]
    assert_averages_ends(tmp_path, extended.states, [4, 5])


@pytest.mark.parametrize('name', [name for name in BASES if name != 'one cycle'])
def test_a_finished_run_is_extended_by_resuming(tmp_path, name):
    train(base_config(tmp_path, name))
    extended = train(add_swa_phase(base_config(tmp_path, name, resume=True), 2, lr=0.05))
    assert_rates(extended.rates, cyclic(0.05, 2))
    assert_averages_ends(tmp_path, extended.states, [4, 5])


def test_the_constant_policy_anneals_for_one_epoch(tmp_path):
    rates = train(add_swa_phase(base_config(tmp_path), 3, 0.05, 'constant')).rates
    start = rates[11][-1]
    annealing = [0.05 + (start - 0.05) * (1 + math.cos(math.pi * t / 4)) / 2 for t in range(4)]
    assert_rates(rates[12:], annealing + [0.05] * 8)


@pytest.mark.parametrize('policy', ['cyclic', 'constant'])
@pytest.mark.parametrize('iteration', [6, 14])
def test_a_resume_before_or_within_the_phase_keeps_every_rate(tmp_path, policy, iteration):
    def config(folder):
        return add_swa_phase(base_config(folder, resume=True), 3, 0.05, policy)

    whole = train(config(tmp_path / 'whole'))
    with pytest.raises(Stop):
        train(config(tmp_path / 'run'), At('after_train_iter', stop, iteration))
    resumed = train(config(tmp_path / 'run'))
    assert_rates(resumed.rates, [groups[-1] for groups in whole.rates[iteration // 4 * 4 :]])


@pytest.mark.parametrize('optimizer, peak', [('SGD', 0.1), ('AdamW', 0.1 / 8)])
def test_the_default_peak_depends_on_the_optimizer(tmp_path, optimizer, peak):
    cfg = base_config(tmp_path)
    cfg.optim_wrapper.optimizer = dict(type=optimizer, lr=0.1)
    assert_rates(train(add_swa_phase(cfg, 1)).rates[12:], cyclic(peak, 1))


def test_a_phase_that_began_with_release_0_2_s_default_keeps_it(tmp_path, monkeypatch):
    cfg = add_swa_phase(base_config(tmp_path, resume=True), 2)
    with monkeypatch.context() as patch, pytest.raises(Stop):
        patch.setattr(phase_lr, 'default_share', lambda optimizer: 1 / 8)
        train(cfg, At('after_train_iter', stop, 18))
    assert_rates(train(cfg).rates, cyclic(0.1 / 8, 1))


def test_a_phase_that_release_0_1_began_goes_on_at_the_optimizer_s_rate(tmp_path, monkeypatch):
    monkeypatch.setattr(phase_lr, 'default_share', lambda optimizer: 1 / 8)  # As without SGD.
    released = str(FIXTURES / 'format_1/first_defaults/cyclic_epoch_3.pth')
    cfg = add_swa_phase(toy_config(tmp_path, epochs=2, resume=True, load_from=released), 3)
    with reading_safely(), pytest.raises(Stop):
        train(cfg, At('after_train_iter', stop, 18))
    cfg.load_from = None  # Its own next checkpoint must hand that rate on.
    assert [groups[0] for groups in train(cfg).rates] == pytest.approx(cyclic(0.1, 1))


@pytest.mark.parametrize('lr, peak', [(None, 0.05), (0.02, 0.01)])
def test_auto_scale_lr_scales_the_phase(tmp_path, lr, peak):
    cfg = base_config(tmp_path, auto_scale_lr=dict(enable=True, base_batch_size=8))
    assert_rates(train(add_swa_phase(cfg, 1, lr)).rates[12:], cyclic(peak, 1))


def test_load_from_runs_only_the_phase(tmp_path):
    train(base_config(tmp_path / 'zoo'))
    cfg = add_swa_phase(base_config(tmp_path), 2, load_from=str(tmp_path / 'zoo/epoch_3.pth'))
    recorder = train(cfg)
    assert_rates(recorder.rates, cyclic(0.1, 2))
    assert recorder.states[1]['norm.num_batches_tracked'] == 13
    assert_averages_ends(tmp_path, recorder.states, [1, 2])


def test_a_config_s_own_average_keeps_its_prefix_and_begin(tmp_path):
    cfg = base_config(tmp_path, default_hooks__swa=dict(type='mmavg.LAWAHook', begin=0.5))
    train(add_swa_phase(cfg, 3))
    files = (averaged(tmp_path / f'{prefix}model_6.pth') for prefix in ('swa_', 'swa_phase_'))
    assert [file['meta']['mmavg']['sampled'] for file in files] == [[2, 6], [4, 6]]


def test_a_second_phase_replaces_the_first(tmp_path):
    cfg = base_config(tmp_path)
    assert add_swa_phase(add_swa_phase(cfg, 5), 2).to_dict() == add_swa_phase(cfg, 2).to_dict()


def test_an_iteration_based_config_is_shown_a_hook_line_that_works(tmp_path):
    cfg = toy_config(tmp_path, 'iter')
    with pytest.raises(ValueError, match='epoch-based') as caught:
        add_swa_phase(cfg)
    cfg.merge_from_dict(
        Config.fromstring(str(caught.value).partition('child config: ')[2], '.py').to_dict()
    )
    train(cfg)
    assert averaged(tmp_path / 'swa_model_24.pth')['meta']['mmavg']['sampled'] == [19, 24]


@pytest.mark.parametrize(
    'arguments, message',
    [(dict(epochs=0), 'epochs'), (dict(lr=-1), 'learning rate'), (dict(policy='x'), 'cyclic')],
)
def test_bad_arguments_are_named(tmp_path, arguments, message):
    with pytest.raises(ValueError, match=message):
        add_swa_phase(toy_config(tmp_path), **arguments)


@pytest.mark.parametrize('priority', [9, 'LOW'])
def test_the_phase_overrules_a_hook_that_sets_the_rate(tmp_path, priority):
    def sabotage(runner):
        for group in runner.optim_wrapper.optimizer.param_groups if runner.epoch >= 3 else ():
            group['lr'] = -1

    cfg = add_swa_phase(base_config(tmp_path, 'none'), 2)
    cfg.default_hooks.param_scheduler = None  # As in MMYOLO, no scheduler is stepped.
    runner, used, logged = build(cfg, At('before_train_iter', sabotage, priority=priority)), [], []

    def look(model, inputs):
        if model.training:
            used.append([group['lr'] for group in runner.optim_wrapper.optimizer.param_groups])
            logged.append(runner.message_hub.get_scalar('train/lr').current())

    runner.model.register_forward_pre_hook(look)
    runner.train()
    assert_rates(used[12:], cyclic(0.1, 2))
    assert logged == [groups[0] for groups in used]


def test_a_pure_python_config_with_an_open_scheduler_gets_a_phase(tmp_path):
    plain = toy_config(tmp_path, epochs=3).to_dict()
    lines = [f'{key} = {value!r}' for key, value in plain.items()]
    lines += ['from mmengine.optim import ExponentialLR']
    lines += ['param_scheduler = [dict(type=ExponentialLR, gamma=0.5)]']
    (tmp_path / 'lazy.py').write_text('\n'.join(lines))
    cfg = add_swa_phase(load_config(tmp_path / 'lazy.py'), 1)
    assert 'end=3' in cfg.pretty_text
    assert [groups[0] for groups in train(cfg).rates[8:]] == pytest.approx(
        [0.025] * 4 + cyclic(0.1, 1)
    )
