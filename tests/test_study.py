"""The rules for stopping, on the accuracy study's recorded runs."""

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
    assert with_tables(page, recorded) == page


def test_the_shorter_search_costs_less_than_a_tenth_of_a_point(recorded):
    from study.replaying import shortened_search

    runs = {run: result for run, result in recorded.items() if result.closing}
    found = {run: shortened_search(each, run.schedule == 'decay') for run, each in runs.items()}
    assert mean(cost for _, cost in found.values()) < 0.1
    assert max(passes for run, (passes, _) in found.items() if run.schedule == 'decay') <= 3
