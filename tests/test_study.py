"""The figures and the defaults, against the accuracy study's recorded runs."""

import inspect
from statistics import mean

import pytest
from support import ROOT

import mmavg
from mmavg.integrations.mmengine.phase_lr import DEFAULT_SHARE


@pytest.fixture
def tables(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / 'tools')
    from study.design import load
    from study.tables import Tables

    return Tables(load(ROOT / 'docs/accuracy.jsonl'))


@pytest.mark.parametrize('name', ['README.md', 'docs/accuracy.md'])
def test_the_page_has_the_figures_that_today_s_rules_give(tables, name):
    page = (ROOT / name).read_text(encoding='utf-8')
    assert '<!-- ' in page and tables.filled_in(page) == page


def test_each_control_has_tried_half_and_twice_its_rate(tables):
    from study.design import TASKS, Run, tuned_rate

    for name, task in TASKS.items():
        rate = tuned_rate(tables.results, name)
        for seed in task.tuning_seeds:
            assert {Run(name, task.control, rate * f, seed) for f in (0.5, 2)} <= {*tables.results}


def test_the_phase_s_default_peak_is_the_best_on_val(tables):
    from study.design import PHASE_PEAKS

    assert max(PHASE_PEAKS, key=tables.phase_on_val) == DEFAULT_SHARE > min(PHASE_PEAKS)


@pytest.mark.det
def test_the_example_of_the_phase_is_the_study_s_and_beats_its_raw_models(tables):
    from study.design import PHASE_EPOCHS, TASKS, tuned_rate

    cfg, task = mmavg.load_config('mmavg::bccd/rtmdet_micro_swa.py'), 'rtmdet-phase'
    base = {'train_cfg.max_epochs': TASKS[task].epochs}
    base['optim_wrapper.optimizer.lr'] = tuned_rate(tables.results, task)
    studied = mmavg.load_config('mmavg::bccd/rtmdet_micro.py', base)
    studied = mmavg.add_swa_phase(studied, PHASE_EPOCHS)
    for part in ('model', 'optim_wrapper', 'param_scheduler', 'train_cfg'):
        assert cfg[part] == studied[part]
    for raw in (tables.raw(task, 'decay'), tables.raw(task, 'phase', DEFAULT_SHARE)):
        assert min(tables.phase_gains(DEFAULT_SHARE, raw)) > 0


def test_the_default_search_is_the_cheapest_within_a_tenth_of_a_point(tables):
    from study.replaying import SEARCHES, WHOLE_SEARCH

    gains = {name: mean(tables.search_gains(name)) for name in SEARCHES}
    assert next(n for n, gain in gains.items() if gain >= max(gains.values()) - 0.1) == WHOLE_SEARCH
    for engine in (mmavg.Averager, mmavg.AutoAverageHook):
        assert inspect.signature(engine).parameters['budget'].default == SEARCHES[WHOLE_SEARCH] + 1
