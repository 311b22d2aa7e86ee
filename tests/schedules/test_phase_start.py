"""Where the SWA phase of a real run begins and ends, and what its last line says."""

import shutil

import pytest
from mmengine.runner import Runner
from support.commands import mmavg, printed, saved
from support.manual import our_warnings
from support.runs import averaged, build, toy_config
from support.toy import At, Stop, stop

from mmavg import add_swa_phase, load_config, report

# With a score that never changes, it ends the training at the third validation.
STOPPER = dict(type='EarlyStoppingHook', monitor='toy/mAP', rule='greater', patience=2)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / 'run'


def stopping(folder, **settings):
    decay = dict(type='MultiStepLR', milestones=[20])
    own = dict(custom_hooks=[STOPPER], val_evaluator__script=[0.5] * 99, param_scheduler=decay)
    return toy_config(folder, epochs=30, **{**own, **settings})


def assert_averaged(folder, first, last):
    info = averaged(folder / f'swa_model_{last}.pth')['meta']['mmavg']
    assert (info['sampled'], info['n_averaged']) == ([first, last], last - first + 1)
    assert (report(folder).status, report(folder).progress) == ('finished', [last, last])


@pytest.mark.parametrize('trained_by', ['mmavg', 'MMEngine alone'])
@pytest.mark.parametrize('interval', [1, 2])
def test_the_phase_begins_where_early_stopping_ended_the_run(folder, trained_by, interval):
    cfg = stopping(folder, default_hooks__checkpoint__interval=interval)
    config = saved(cfg, folder.parent / 'config.py')
    if trained_by == 'mmavg':
        mmavg('train', config)
    else:
        Runner.from_cfg(load_config(config)).train()
    assert (report(folder).status, report(folder).progress) == ('finished', [3, 30])
    with our_warnings() as warnings:
        mmavg('train', config, '--swa', 4, '--resume')
    assert_averaged(folder, 4, 7)
    assert warnings == []
    mmavg('train', config, '--swa', 6, '--resume')
    assert_averaged(folder, 4, 9)


def test_early_stopping_brings_a_planned_phase_forward(folder):
    runner = build(add_swa_phase(stopping(folder, train_cfg__val_interval=2), 3, lr=0.1 / 8))
    runner.train()
    assert_averaged(folder, 7, 9)
    assert [rates[0] for rates in runner.recorder.rates[20::4]] == [0.1, *[0.1 / 8] * 3]
    assert len(runner.recorder.metrics) == 3 + 3


@pytest.mark.parametrize('iteration, is_copied', [(14, False), (18, False), (18, True)])
def test_a_phase_that_was_brought_forward_is_resumed_there(folder, iteration, is_copied):
    with pytest.raises(Stop):
        build(add_swa_phase(stopping(folder), 4), At('after_train_iter', stop, iteration)).train()
    cfg = add_swa_phase(stopping(folder, resume=True), 4)
    if is_copied:
        cfg.load_from = shutil.copy(folder / 'epoch_4.pth', str(folder.parent))
        shutil.rmtree(folder)
    build(cfg).train()
    assert_averaged(folder, 4, 7)


def test_a_run_that_was_killed_or_told_to_stop_finishes_its_schedule_first(folder):
    def pause(runner):
        runner.train_loop.stop_training = True

    cfg = add_swa_phase(toy_config(folder, resume=True), 2)
    with pytest.raises(Stop):
        build(cfg, At('after_train_iter', stop, 6)).train()
    paused = build(cfg, At('after_train_iter', pause, 12))
    paused.train()
    assert paused.epoch == 3
    build(cfg).train()
    assert_averaged(folder, 7, 8)


def test_a_metric_that_is_not_finite_still_ends_the_training(folder):
    cfg = stopping(folder, val_evaluator__script=[0.5, float('nan'), 0.5])
    runner = build(add_swa_phase(cfg, 4))
    runner.train()
    assert runner.epoch == 2


def test_the_phase_follows_a_run_that_was_made_longer_than_its_config(folder):
    config = saved(toy_config(folder, epochs=2), folder.parent / 'config.py')
    mmavg('train', config, '--cfg-options', 'train_cfg.max_epochs=5')
    mmavg('train', config, '--swa', 2, '--resume')
    assert_averaged(folder, 6, 7)


@pytest.mark.parametrize(
    'scores, line',
    [
        (
            [0.64, 0.5],
            'swa_best.pth: toy/mAP 0.6400 (SWA, epoch 3), +0.0700 against the start of the SWA '
            'phase (epoch 2).',
        ),
        (
            [0.64, 0.6],
            'swa_best.pth: toy/mAP 0.6400 (SWA, epoch 3), +0.0700 against the start of the SWA '
            'phase (epoch 2), +0.0400 against the best raw weights (epoch 3).',
        ),
        (
            [0.6, 0.64],
            'epoch_3.pth: toy/mAP 0.6400 (raw, epoch 3). The best average, swa_best.pth, has '
            '0.6000, +0.0300 against the start of the SWA phase (epoch 2).',
        ),
    ],
    ids=['the average wins', 'the raw weights gained too', 'they win'],
)
def test_the_last_line_gives_the_gain_over_the_start(folder, capsys, scores, line):
    def config(script):
        cfg = toy_config(folder, epochs=2, val_evaluator__script=script)
        return saved(cfg, folder.parent / 'config.py')

    mmavg('train', config([0.1, 0.57]))
    output = printed(capsys, 'train', config([*scores, 0.1, 0.1]), '--swa', 2, '--resume')
    assert f'\nUse {folder}/{line}\n' in output
    assert str(report(folder)).endswith(line)


@pytest.mark.parametrize('hook', ['SWAHook', 'LAWAHook', 'EMAHook'])
@pytest.mark.parametrize('epochs', [(2, 3), (4, 12), (12, 13)], ids=str)
def test_a_longer_run_and_then_a_phase_warn_of_nothing(folder, hook, epochs):
    with our_warnings() as warnings:
        for each in epochs:
            cfg = toy_config(folder, epochs=each, resume=True)
            cfg.default_hooks.swa = dict(type=f'mmavg.{hook}')
            build(cfg).train()
        build(add_swa_phase(cfg, 2)).train()
    assert warnings == []
