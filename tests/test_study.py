"""The figures and the defaults, against the accuracy study's recorded runs."""

import re

import pytest
import torch
from support import ROOT

import mmavg
from mmavg.integrations.mmengine.phase_lr import default_share


@pytest.fixture
def found(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / 'tools')
    from study.findings import Findings
    from study.results import load

    return Findings(load(ROOT / 'docs/accuracy.jsonl'))


def share_for(optimizer_class):
    return default_share(optimizer_class([torch.zeros(1)], lr=1))


@pytest.mark.parametrize('name', ['README.md', 'docs/accuracy.md'])
def test_the_page_has_the_figures_of_the_stored_runs(found, name):
    from study.pages import filled_in

    page = (ROOT / name).read_text(encoding='utf-8')
    without_figures = re.sub(r'(-->\n\n)(?:.+\n)+', r'\1', page)
    assert without_figures != page == filled_in(without_figures, found) == filled_in(page, found)


def test_each_control_has_tried_half_and_twice_its_rate(found):
    from study.design import TASKS, tuning_runs
    from study.results import tuned_rate

    for task in TASKS:
        rate = tuned_rate(found.results, task)
        assert {*tuning_runs(task, rate / 2), *tuning_runs(task, rate * 2)} <= {*found.results}


def test_the_phase_s_default_peaks_are_the_best_on_val(found):
    from study.design import DEFAULT_PEAKS, PHASE_PEAKS

    for task, optimizer in (('rtmdet-long', torch.optim.AdamW), ('fcos-sgd', torch.optim.SGD)):
        on_val = {peak: found.phase_on_val(task, peak) for peak in PHASE_PEAKS[task]}
        assert max(on_val, key=on_val.get) == share_for(optimizer) == DEFAULT_PEAKS[task]
    assert share_for(torch.optim.AdamW) > min(PHASE_PEAKS['rtmdet-long'])


@pytest.mark.det
def test_the_example_of_the_phase_is_the_study_s_and_beats_its_raw_models(found):
    from study.design import PHASE_EPOCHS, TASKS
    from study.findings import minus
    from study.results import tuned_rate

    cfg, task = mmavg.load_config('mmavg::bccd/rtmdet_micro_swa.py'), 'rtmdet-long'
    base = {'train_cfg.max_epochs': TASKS[task].epochs}
    base['optim_wrapper.optimizer.lr'] = tuned_rate(found.results, task)
    studied = mmavg.load_config('mmavg::bccd/rtmdet_micro.py', base)
    studied = mmavg.add_swa_phase(studied, PHASE_EPOCHS)
    for part in ('model', 'optim_wrapper', 'param_scheduler', 'train_cfg'):
        assert cfg[part] == studied[part]
    peak = share_for(torch.optim.AdamW)
    for raw in (found.raw(task, 'decay'), found.phase(task, peak, 'raw')):
        assert min(minus(found.phase(task, peak), raw)) > 0
