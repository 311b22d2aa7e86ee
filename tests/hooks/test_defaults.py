"""The three hooks with no arguments, against closed forms."""

import shutil

import pytest
from support import FIXTURES, reference
from support.reference import assert_close, assert_same
from support.runs import EPOCH, averaged, build, load, log_text, toy_config
from support.toy import At, Stop, stop

from mmavg import InputError
from mmavg.training import room

RELEASED = FIXTURES / 'format_1/first_defaults'


def train(folder, *hooks, loop='epoch', epochs=12, **settings):
    cfg = toy_config(folder, loop, epochs, custom_hooks=list(hooks), **settings)
    if epochs > 12:  # Validations and checkpoints take most of a long run's time.
        cfg.train_cfg.val_interval *= epochs // 2
        cfg.default_hooks.checkpoint.interval *= 14
    runner = build(cfg)
    runner.train()
    return runner


def last_file(folder, prefix='swa_'):
    files = folder.glob(f'{prefix}model_*.pth')
    return averaged(max(files, key=lambda path: int(path.stem.rpartition('_')[2])))['state_dict']


def mean_of(states, iterations):
    return reference.combine([states[i] for i in iterations], reference.uniform(len(iterations)))


@pytest.mark.parametrize(
    'loop, epochs, iterations',
    [
        ('epoch', 12, [40, 44, 48]),
        ('epoch', 4, [13, 14, 15, 16]),  # One end of an epoch would be the raw model.
        ('iter', 12, range(37, 49)),
        ('iter', 50, range(152, 201, 2)),
    ],
)
def test_swa_is_the_mean_of_the_last_quarter(tmp_path, loop, epochs, iterations):
    runner = train(tmp_path, dict(type='mmavg.SWAHook'), loop=loop, epochs=epochs)
    assert_close(last_file(tmp_path), mean_of(runner.recorder.states, iterations))


@pytest.mark.parametrize(
    'scheduler, is_held, first',
    [
        (dict(type='CosineAnnealingLR'), False, 22),
        (dict(type='MultiStepLR', milestones=[40], by_epoch=False), False, 22),
        (dict(type='CosineAnnealingLR'), True, 19),
        (dict(type='LinearLR', end=8, by_epoch=False), False, 19),
        (dict(type='CosineAnnealingMomentum', eta_min=0.1), False, 19),
    ],
    ids=str,
)
def test_swa_is_the_mean_of_the_last_eighth_under_a_decay(tmp_path, scheduler, is_held, first):
    hooks = [dict(type='mmavg.SWAHook'), *[dict(type='mmavg.ConstantLRHook')] * is_held]
    runner = train(tmp_path, *hooks, epochs=24, param_scheduler=scheduler)
    assert_close(last_file(tmp_path), mean_of(runner.recorder.states, range(4 * first, 97, 4)))


def test_swa_is_the_mean_of_an_swa_scheduler_s_phase(tmp_path):
    phase = [dict(type='mmavg.ConstantSWALR', lr=0.05, begin=4, convert_to_iter_based=True)]
    runner = train(tmp_path, dict(type='mmavg.SWAHook'), epochs=8, param_scheduler=phase)
    assert_close(last_file(tmp_path), mean_of(runner.recorder.states, [20, 24, 28, 32]))


def test_lawa_is_the_mean_of_ten_samples_in_the_last_tenth(tmp_path, loop):
    runner = train(tmp_path, dict(type='mmavg.LAWAHook'), loop=loop, epochs=50)
    assert_close(last_file(tmp_path), mean_of(runner.recorder.states, range(182, 201, 2)))


def test_ema_is_a_power_ema_with_the_buffers(tmp_path, loop):
    runner = train(tmp_path, dict(type='mmavg.EMAHook'), loop=loop)
    states = list(runner.recorder.states.values())
    assert_close(last_file(tmp_path), reference.combine(states, reference.power(48, 0.05)))
    assert 'WARNING - EMAHook' not in log_text(runner)


@pytest.mark.parametrize(
    'hook, epochs',
    [
        (dict(type='mmavg.SWAHook', begin=0), range(1, 13)),
        (dict(type='mmavg.SWAHook', interval=4), [4, 8, 12]),
        (dict(type='mmavg.LAWAHook', k=10), range(3, 13)),
    ],
    ids=str,
)
def test_an_argument_about_timing_keeps_its_meaning(tmp_path, hook, epochs):
    states = train(tmp_path, hook).recorder.states
    assert_close(last_file(tmp_path), mean_of(states, [epoch * EPOCH for epoch in epochs]))


@pytest.mark.parametrize('name', ['SWA', 'LAWA', 'EMA'])
def test_a_resume_gives_the_unbroken_run_s_average(tmp_path, loop, name):
    hook, settings = dict(type=f'mmavg.{name}Hook'), dict(loop=loop, epochs=30)
    train(tmp_path / 'whole', hook, **settings)
    with pytest.raises(Stop):
        train(tmp_path / 'broken', hook, At('after_train_iter', stop, 117), **settings)
    runner = train(tmp_path / 'broken', hook, resume=True, **settings)
    assert_same(last_file(tmp_path / 'broken'), last_file(tmp_path / 'whole'))
    assert f'{name}Hook (swa_): the average' not in log_text(runner)


def test_a_run_that_a_release_began_keeps_that_release_s_defaults(tmp_path):
    hooks = [dict(type=f'mmavg.{n}Hook', prefix=f'{n.lower()}_') for n in ('SWA', 'LAWA', 'EMA')]
    raw = build(toy_config(tmp_path / 'raw', epochs=12))
    raw.train()
    states, folder = raw.recorder.states, tmp_path / 'run'
    folder.mkdir()
    start = shutil.copy(RELEASED / 'hooks_epoch_3.pth', folder / 'epoch_3.pth')
    assert_close(load(start)['state_dict'], states[12])
    for epochs, checkpoint in ((6, start), (12, folder / 'epoch_6.pth')):  # Also a second time.
        settings = dict(custom_hooks=hooks, resume=True, load_from=str(checkpoint))
        build(toy_config(folder, epochs=epochs, **settings)).train()
    assert_close(last_file(folder), mean_of(states, range(4, 49, 4)), 1e-5)
    assert_close(last_file(folder, 'lawa_'), mean_of(states, range(12, 49, 4)), 1e-5)
    shares, buffers = reference.exponential(48, 0.0002), ['running_mean', 'running_var']
    ema = reference.combine(list(states.values()), shares, copied=buffers)
    assert_close(last_file(folder, 'ema_'), ema, 1e-5)


@pytest.mark.parametrize('momentum, warns', [(0.06, True), (0.065, False)])
def test_a_momentum_warns_once_the_first_sample_keeps_over_5_percent(tmp_path, momentum, warns):
    assert (reference.exponential(48, momentum)[0] > 0.05) == warns
    runner = train(tmp_path, dict(type='mmavg.EMAHook', momentum=momentum))
    assert ('the first of 48 samples will still make up 5%' in log_text(runner)) == warns


def test_a_window_beyond_the_machine_s_memory_is_refused_before_training(tmp_path, monkeypatch):
    monkeypatch.setattr(room, 'memory_of_a_rank', lambda: 2000)  # The model has about 250 bytes.
    train(tmp_path / 'fits', dict(type='mmavg.LAWAHook', k=3))
    with pytest.raises(InputError, match=r'A window of 12 samples takes .* Lower k'):
        train(tmp_path / 'run', dict(type='mmavg.LAWAHook', k=500))
    assert not list(tmp_path.glob('run/*.pth'))
