"""What a run tells its user to do next."""

import shlex

import pytest
from support.commands import mmavg, saved
from support.runs import interrupt, log_text
from support.toy import scripted

from mmavg import report
from mmavg.workdir.advice import rising_since

RISING = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]


def advice_after(case, raw, average, **settings):
    runner = case.train(epochs=len(raw), val_evaluator=scripted(raw, average), **settings)
    advice = report(case.folder).advice
    assert f'Advice: {advice}\n' in log_text(runner)
    return advice


@pytest.mark.parametrize('flag', ['--average', '--hold-lr'])
def test_a_rising_average_gets_a_command_that_trains_longer(auto, tmp_path, flag):
    auto.folder = tmp_path / 'my $run'
    cfg = auto.config(hook=None, epochs=4, optim_wrapper__optimizer__lr=0.01)
    mmavg('train', saved(cfg, tmp_path / 'config.py'), flag)
    words, _, command = report(auto.folder).advice.partition(': mmavg ')
    assert 'still rising' in words and '--resume' in command
    mmavg(*shlex.split(command))
    assert report(auto.folder).progress == [auto.step(6)] * 2


@pytest.mark.parametrize('end', [[0.5, 0.5, 0.501], [0.4, 0.3, 0.2]], ids=['flat', 'falling'])
def test_an_average_that_has_stopped_rising_gets_no_advice(case, end):
    runner = case.train(val_evaluator=scripted([0] * 6, [0.1, 0.2, 0.5, *end]))
    assert report(case.folder).advice is None and 'Advice' not in log_text(runner)


def test_a_falling_loss_is_a_rising_score(swa):
    losses = [{'loss': 1 - each} for each in RISING]
    assert 'still improving, from 0.6000 at epoch 4 to 0.4000' in advice_after(swa, losses, losses)


def test_too_few_validations_cannot_tell(swa):
    assert 'cannot tell' in advice_after(swa, [1, 2], [3, 4])


@pytest.mark.parametrize(
    'average, words',
    [(0.9, 'nothing to average'), (0.5, 'worse than the raw model by 0.4'), (0.95, 'still gained')],
)
def test_after_a_decay_the_advice_fits_the_figures(swa, average, words):
    decay = dict(type='ExponentialLR', gamma=0.1)
    advice = advice_after(swa, [0.9] * 3, [average] * 3, param_scheduler=decay)
    assert words in advice and 'decayed to 1.0%' in advice and '--resume' not in advice


def test_an_swa_phase_is_not_taken_for_a_decay_to_do_without(swa, tmp_path):
    cfg = swa.config(
        hook=None, epochs=1, val_evaluator__script=[0.9] * 9, train_dataloader__dataset__size=128
    )
    mmavg('train', saved(cfg, tmp_path / 'config.py'), '--hold-lr', '--swa', 2)
    assert report(swa.folder).advice.endswith('which left nothing to average.')


def test_a_half_decayed_rate_is_not_resumed(swa):
    advice = advice_after(
        swa, RISING, RISING, param_scheduler=dict(type='StepLR', step_size=3, gamma=0.5)
    )
    assert 'down to 50%' in advice and '--resume' not in advice


def test_a_stopped_run_is_told_to_finish(swa):
    interrupt(swa, 'after_train_iter', 18, val_evaluator=scripted(RISING, RISING))
    advice = report(swa.folder).advice
    assert 'To finish the run: mmavg train' in advice and advice.endswith('--resume')


def test_a_trend_is_that_of_the_last_quarter():
    rising = dict(enumerate(range(1, 9), 1))
    assert rising_since(rising) == 6
    for curve in ({**rising, 8: 6}, {**rising, 6: 9}, {1: -5, 2: -1.001, 3: -1}):
        assert rising_since(curve) is None


def test_small_steady_gains_are_a_rise_and_a_plateau_is_none():
    assert rising_since({20: -3.802, 40: -3.781, 60: -3.754, 80: -3.729}) == 20
    assert rising_since({1: 0.3, 2: 0.5, 3: 0.501, 4: 0.502}) is None
    assert rising_since({1: 0.5, 2: 0.501, 3: 0.502, 4: 0.503}) is None


def test_a_flat_average_says_nothing_against_a_raw_model_that_improves(swa):
    advice = advice_after(swa, [0.3, 0.4, 0.5, 0.7, 0.8, 0.9], [0.4] * 6)
    assert 'still rising' in advice
