"""AutoAverageHook, and widths that are rebuilt afterwards."""

import json
import math

import pytest
import torch
from support import reference
from support.commands import as_json, mmavg, printed, saved
from support.reference import assert_close, assert_same
from support.runs import NOISY, Case, averaged, deployed, load, loader, log_text
from support.toy import Fit, Toy
from torch import nn

from mmavg import Power, report
from mmavg.training.cadence import ThinningCadence
from mmavg.training.tracks import Sampling, TrackConfig, WidthsTrack


def power_ema(states, sigma_rel):
    return reference.combine(list(states.values()), reference.power(len(states), sigma_rel))


def info(path):
    return averaged(path)['meta']['mmavg']


class Counting(Fit):
    def __init__(self, stop_at=None):
        super().__init__()
        self.scores, self.stop_at = [], stop_at

    def compute_metrics(self, results):
        if len(self.scores) == self.stop_at:
            raise KeyboardInterrupt
        self.scores.append(super().compute_metrics(results))
        return self.scores[-1]


def test_it_needs_no_argument_keeps_its_bounds_and_finds_the_best(auto, tmp_path):
    metric = Counting()
    runner = auto.train(val_evaluator=[metric], **NOISY)
    assert len(metric.scores) == 12 + 4
    assert set(auto.folder.glob('swa_*')) == {auto.best, auto.file(6)}
    assert_close(averaged(auto.file(6))['state_dict'], power_ema(runner.recorder.states, 0.05))
    best = max(each['mAP'] for each in metric.scores)
    assert deployed(runner) == auto.best and info(auto.best)['metrics'] == {'toy/mAP': best}
    assert auto.runner(load_from=str(auto.best)).val() == {'toy/mAP': best}
    text, width = log_text(runner), info(auto.best)['method']['sigma_rel']
    raw = max(seen['toy/mAP'] for seen in runner.recorder.metrics)
    assert 'each training checkpoint grows by' in text and 'BatchNorm refreshed' in text
    assert f'| swa_ power EMA of width {width}' in text and f'{best - raw:+.4f} against' in text


@pytest.mark.parametrize(
    'stock', [[], [dict(type='EMAHook', momentum=0.3)]], ids=['alone', 'stock']
)
def test_the_raw_run_is_bit_identical(auto, tmp_path, stock):
    sampler = 'DefaultSampler' if auto.loop == 'epoch' else 'InfiniteSampler'
    settings = dict(epochs=3, model__dropout=0.3, custom_hooks=stock)
    settings['train_dataloader'] = loader(sampler, shuffle=True, noise=0.3)
    plain = auto.train(hook=None, folder=tmp_path / 'plain', **settings)
    draw = torch.rand(())
    watched = auto.train(**settings)
    assert torch.rand(()) == draw
    assert_same(watched.model.state_dict(), plain.model.state_dict())


@pytest.mark.parametrize('passes', [3, 11, 12, 14])
def test_a_kill_in_any_pass_ends_with_the_same_best_file(tmp_path, passes):
    whole, case = (Case('auto', 'epoch', tmp_path / name) for name in ('whole', 'run'))
    unbroken, first, second = Counting(), Counting(stop_at=passes), Counting()
    whole.train(val_evaluator=[unbroken], **NOISY)
    with pytest.raises(KeyboardInterrupt):
        case.train(val_evaluator=[first], **NOISY)
    case.train(val_evaluator=[second], resume=True, **NOISY)
    assert first.scores + second.scores == unbroken.scores
    assert_same(averaged(case.best)['state_dict'], averaged(whole.best)['state_dict'])


def test_a_longer_resume_goes_on_averaging(auto):
    first = auto.train(epochs=3).recorder.states
    states = {**first, **auto.train(resume=True).recorder.states}
    state = load(auto.checkpoint(6))['mmavg']['swa_']
    for width, average in {0.05: state['average'], **state['other_widths']}.items():
        tensors = {key[7:]: value for key, value in average.items() if key != 'n_averaged'}
        assert_close(tensors, power_ema(states, width))
    assert set(auto.folder.glob('swa_*')) == {auto.best, auto.file(6)}


def test_without_validation_the_default_width_is_refreshed_and_written(auto, tmp_path, capsys):
    settings = dict(val_cfg=None, val_dataloader=None, val_evaluator=None)
    runner = auto.train(**settings)
    assert 'nothing was compared' in log_text(runner)
    saved_weights, expected = (
        averaged(auto.best)['state_dict'],
        power_ema(runner.recorder.states, 0.05),
    )
    for name, value in expected.items():
        assert torch.allclose(saved_weights[name].double(), value.double(), atol=1e-5) == (
            'running' not in name
        )
    assert as_json(capsys, 'report', auto.folder)['deploy'] is None
    config = saved(auto.config(**settings), tmp_path / 'config.py')
    assert 'Testing averaged weights' in printed(capsys, 'test', config, auto.folder)


def test_nothing_is_refreshed_where_no_batchnorm_trains(auto):
    model = Toy()
    model.norm = nn.Identity()
    assert 'BatchNorm refreshed' not in log_text(auto.train(model=model, epochs=2))


def test_a_long_run_is_sampled_rarely_and_still_gives_each_width():
    model, steps = nn.Linear(1, 1, bias=False), 20_000
    cadence = ThinningCadence(1, 1, steps, sigma_rel=0.02)
    track = WidthsTrack(model, TrackConfig(Sampling(Power(0.05), cadence)))
    for step in cadence.steps():
        model.weight.data.fill_(step / steps)
        track.sample(step)
    assert track.n_averaged < steps / 7 and track.sampled == [1, steps]
    for index, width in enumerate((0.05, 0.02, 0.125)):
        track.candidate(steps, index).weights.copy_to(model)
        gamma = Power(width).gamma
        assert model.weight.item() == pytest.approx((gamma + 1) / (gamma + 2), abs=0.002)


def distance(first, second):
    return math.sqrt(sum((first[name] - second[name]).double().square().sum() for name in first))


def test_a_width_that_was_not_tracked_is_rebuilt(tmp_path):
    case, widths = Case('auto', 'iter', tmp_path / 'run'), (0.035, 0.08, 0.2)
    settings = dict(epochs=60, train_cfg__val_interval=240, default_hooks__checkpoint__interval=16)
    settings['train_dataloader'] = loader('InfiniteSampler', shuffle=True, noise=0.3)
    model = Toy()
    model.stem.bias.requires_grad_(False)
    states = case.train(hook=dict(budget=0), model=model, **settings).recorder.states
    for width in widths:
        mmavg('average', case.folder, '--sigma-rel', width, '-o', tmp_path / f'{width}.pth')
        rebuilt, tracked = (
            averaged(tmp_path / f'{width}.pth')['state_dict'],
            power_ema(states, width),
        )
        nearest = min(distance(power_ema(states, each), tracked) for each in (0.02, 0.05, 0.125))
        assert distance(rebuilt, tracked) < nearest / 8
        assert torch.equal(rebuilt['stem.bias'], states[1]['stem.bias'])


def test_a_search_rebuilds_widths_even_from_one_checkpoint(tmp_path):
    case = Case('auto', 'epoch', tmp_path / 'run')
    settings = dict(default_hooks__checkpoint__max_keep_ckpts=1, **NOISY)
    logged = case.train(**settings).recorder.metrics[-1]['toy/swa_mAP']
    mmavg('search', saved(case.config(**settings), tmp_path / 'config.py'), case.folder)
    _, default, *others = json.loads((case.folder / 'swa_search.json').read_text())['candidates']
    assert default['kind'] == 'rebuilt' and default['val']['toy/mAP'] == pytest.approx(logged)
    assert len(others) > 3


def test_the_final_search_tries_the_other_widths_and_then_refreshes_the_best(tmp_path):
    script = [0.1] * 4 + [0.5, 0.1] + [0.3, 0.6, 0.7] + [0.1]
    case = Case('auto', 'epoch', tmp_path)
    case.train(epochs=3, val_evaluator__script=script)
    assert [row['method'] for row in report(tmp_path).validations if row['closing']] == [
        'power EMA of width 0.02',
        'power EMA of width 0.125',
        'power EMA of width 0.125, BatchNorm refreshed',
    ]
    assert info(case.best)['metrics'] == {'toy/mAP': 0.7}
