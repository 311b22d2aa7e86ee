"""The fragments in configs/_base_, with 3 epochs of warm-up in 12."""

import math

import pytest
from mmengine.config import Config
from support import ROOT
from support.runs import build, loader, toy_config
from support.toy import Toy

from mmavg import add_swa_phase

DECAYS = {
    'constant': lambda t: 1,
    'multistep': lambda t: 0.1 ** ((t // 4 >= 8) + (t // 4 >= 11)),
    'exponential': lambda t: 0.8 ** (t // 4),
    'cosine': lambda t: (1 + math.cos(math.pi * t / 48)) / 2,
}


def warm_up(t):
    return 0.001 + 0.999 * min(t / 11, 1)


def config(tmp_path, schedule, optimizer='sgd_nesterov', edit=''):
    bases = [f'schedules/warmup_{schedule}.py', f'optimizers/{optimizer}.py']
    paths = [str(ROOT / 'configs/_base_' / name) for name in bases]
    text = f'_base_ = {paths!r}\n_base_.param_scheduler[0].end = 12\n{edit}\n'
    (tmp_path / 'config.py').write_text(text)
    fragments = Config.fromfile(str(tmp_path / 'config.py')).to_dict()
    return toy_config(tmp_path, train_dataloader=loader(), **fragments)


def rates(cfg):
    model = Toy()
    model.again = Toy().shared  # MMEngine's groups refuse tied layers by default.
    model.backbone = model._modules.pop('stem')
    object.__setattr__(model, 'stem', model.backbone)
    runner = build(cfg, model=model)
    runner.train()
    return runner.recorder.rates


@pytest.mark.parametrize('schedule', DECAYS)
@pytest.mark.parametrize('optimizer, lr', [('sgd_nesterov', 0.02), ('adamw', 0.0001)])
def test_each_trace_is_its_closed_form(tmp_path, schedule, optimizer, lr):
    trace = [groups[0] for groups in rates(config(tmp_path, schedule, optimizer))]
    assert trace == pytest.approx([lr * warm_up(t) * DECAYS[schedule](t) for t in range(48)])


@pytest.mark.parametrize('schedule', DECAYS)
def test_the_warm_up_is_optional(tmp_path, schedule):
    cfg = config(tmp_path, schedule, edit='param_scheduler = _base_.param_scheduler[1:]')
    trace = [groups[0] for groups in rates(cfg)]
    assert trace == pytest.approx([0.02 * DECAYS[schedule](t) for t in range(48)])


@pytest.mark.parametrize('schedule', [*DECAYS, 'plateau'])
@pytest.mark.parametrize('policy', ['cyclic', 'constant'])
def test_the_second_group_keeps_its_ratio_through_the_phase(tmp_path, schedule, policy):
    edit = "_base_.param_scheduler[1].monitor = 'toy/mAP'" if schedule == 'plateau' else ''
    cfg = config(tmp_path, schedule, 'sgd_nesterov_two_groups', edit)
    trace = rates(add_swa_phase(cfg, 2, 0.01, policy))
    assert [groups[-1] / groups[0] for groups in trace] == pytest.approx([0.1] * 56)
    assert trace[52][0] == pytest.approx(0.01)


def test_a_plateau_follows_the_averaged_metric(tmp_path):
    cfg = config(tmp_path, 'plateau', edit="_base_.param_scheduler[1].monitor = 'toy/swa_mAP'")
    cfg.default_hooks.swa = dict(type='mmavg.SWAHook')
    # The raw score rises to the end, and the average's stalls after epoch 8.
    cfg.val_evaluator.script = [score for e in range(1, 13) for score in (min(e, 8), e)]
    expected = [0.02 * warm_up(t) * (0.1 if t >= 40 else 1) for t in range(48)]
    assert [groups[0] for groups in rates(cfg)] == pytest.approx(expected)
