"""The rules for stopping and for noise, on the accuracy study's recorded runs."""

from itertools import product
from statistics import mean

import pytest
from support import ROOT

pytest.importorskip('matplotlib', '3.7')


@pytest.fixture
def recorded(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / 'tools')
    from study.results import load

    return load(ROOT / 'docs/accuracy.jsonl')


def test_the_page_has_the_figures_that_today_s_rules_give(recorded):
    from study.presenting import with_tables

    page = (ROOT / 'docs/accuracy.md').read_text(encoding='utf-8')
    assert with_tables(page, recorded, ROOT / 'docs') == page


def test_each_tuned_rate_has_three_fresh_seeds_and_a_worse_rate_on_both_sides(recorded):
    from study.results import TUNING_SEED, Run, tuned_rate

    for arm in {run[:3] for run in recorded}:
        rate = tuned_rate(recorded, *arm)
        tried = {
            run.rate: recorded[run].best
            for run in recorded
            if run[:3] == arm and run.seed == TUNING_SEED
        }
        worse = [each for each in tried if tried[each] < tried[rate]]
        assert min(worse) < rate < max(worse), arm
        assert all(Run(*arm, rate, seed) in recorded for seed in (1, 2, 3)), arm


def test_no_schedule_was_denied_a_rate_that_another_chose(recorded):
    from study.results import TUNING_SEED, Run, tuned_rate

    for ours, theirs in product({run[:3] for run in recorded}, repeat=2):
        if ours[:2] == theirs[:2]:
            assert Run(*ours, tuned_rate(recorded, *theirs), TUNING_SEED) in recorded


def test_the_shorter_search_costs_less_than_a_tenth_of_a_point(recorded):
    from study.replaying import shortened_search

    runs = {run: result for run, result in recorded.items() if result.closing}
    found = {run: shortened_search(each, run.schedule == 'decay') for run, each in runs.items()}
    assert mean(cost for _, cost in found.values()) < 0.1
    assert max(passes for run, (passes, _) in found.items() if run.schedule == 'decay') <= 3


def test_the_rule_for_noise_loses_seldom_and_keeps_the_mean_gain(recorded):
    from study.replaying import gains_on_test

    highest, named = zip(*(gains_on_test(each) for each in recorded.values() if each.files))
    assert len(named) == 69 and sum(gain < 0 for gain in named) <= 3
    assert mean(named) >= mean(highest)
