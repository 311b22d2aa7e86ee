import math
import random

import pytest

from mmavg.commands.search.budget import BudgetedSearch, greedy_soup, try_widths
from mmavg.workdir.metrics import Criterion

ANCHORS = (0.05, 0.02, 0.125)


def trials(goodness, anchors=ANCHORS, budget=99):
    tried = []
    try_widths(lambda width: tried.append(width) or goodness(width), anchors, budget)
    return tried


@pytest.mark.parametrize('seed', range(20))
def test_the_widths_keep_their_budget_and_close_in_on_a_peak(seed):
    peak = math.exp(random.Random(seed).uniform(math.log(0.015), math.log(0.18)))

    def goodness(width):
        return -abs(math.log(width / peak))

    tried = trials(goodness, budget=9)
    assert len(set(tried)) == len(tried) <= 9 and tried[0] == 0.05
    assert 1 / 1.3 < max(tried, key=goodness) / peak < 1.3


@pytest.mark.parametrize(
    'goodness, anchors, widths',
    [
        (lambda width: width, ANCHORS, [0.16, 0.079]),
        (lambda width: width, (0.1, 0.2), [0.25, 0.14]),
        (lambda width: -width, ANCHORS, [0.032, 0.012, 0.015]),
        (lambda width: 0, ANCHORS, [0.079, 0.032, 0.063, 0.04]),
        (lambda width: 0, (0.1,), [0.13, 0.062, 0.079]),
    ],
)
def test_neighbours_are_geometric_means_within_the_bounds(goodness, anchors, widths):
    assert trials(goodness, anchors) == [*anchors, *widths]


def test_without_a_budget_no_width_is_tried():
    assert trials(pytest.fail, budget=0) == []


def test_a_soup_keeps_only_what_raises_its_score():
    scores = {'a': 1, 'ab': 2, 'abc': 2, 'abd': 1.5, 'abe': 3}
    assert greedy_soup('abcde', lambda soup: scores[''.join(soup)]) == tuple('abe')


def test_a_search_scores_once_and_keeps_its_budget():
    losses, scored = dict(a=3, b=4, c=1, d=1, e=0), []
    search = BudgetedSearch(
        4,
        lambda name: scored.append(name) or {'loss': losses[name]},
        lambda metrics: Criterion(next(iter(metrics)), 'less'),
    )
    assert list(map(search, 'abacde')) == [-3, -4, -3, -1, -1, -math.inf]
    assert (scored, search.ranking()) == (list('abcd'), list('cdab'))
