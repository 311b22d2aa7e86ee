import math
import random

import pytest

from mmavg.training.search import Search, Width, greedy_soup, pick_width
from mmavg.workdir.metrics import Criterion

ANCHORS = (0.05, 0.02, 0.125)


@pytest.mark.parametrize('seed', range(20))
def test_picking_keeps_its_budget_and_closes_in_on_a_peak(seed):
    draw, tried = random.Random(seed), []
    peak, bonus = math.exp(draw.uniform(math.log(0.015), math.log(0.18))), draw.choice([-0.1, 0.1])

    def goodness(width):
        tried.append(width)
        return bonus * width.refreshed - abs(math.log(width.sigma_rel / peak))

    winner = pick_width(goodness, (0.05, 0.02, 0.125), True, 9)
    assert len(set(tried)) == len(tried) <= 9 and tried[0] == Width(0.05)
    assert 1 / 1.3 < winner.sigma_rel / peak < 1.3 and winner.refreshed == (bonus > 0)


def test_the_leader_and_its_wider_neighbour_are_refreshed_and_the_earlier_wins_a_tie():
    tried = []

    def goodness(width):
        tried.append(width)
        return float(width.sigma_rel == 0.02)

    assert pick_width(goodness, (0.05, 0.02, 0.125), True, 5) == Width(0.02)
    assert tried[3:] == [Width(0.02, True), Width(0.05, True)]


def trials(goodness, anchors=ANCHORS, can_refresh=False, budget=99, **settings):
    tried = []
    pick_width(lambda w: tried.append(w) or goodness(w), anchors, can_refresh, budget, **settings)
    return tried


@pytest.mark.parametrize(
    'goodness, anchors, widths',
    [
        (lambda width: width.sigma_rel, ANCHORS, [0.16, 0.079]),
        (lambda width: width.sigma_rel, (0.1, 0.2), [0.25, 0.14]),
        (lambda width: -width.sigma_rel, ANCHORS, [0.032, 0.012, 0.015]),
        (lambda width: 0, ANCHORS, [0.079, 0.032, 0.063, 0.04]),
        (lambda width: 0, (0.1,), [0.13, 0.062, 0.079]),
    ],
)
def test_neighbours_are_geometric_means_within_the_bounds(goodness, anchors, widths):
    assert trials(goodness, anchors) == [Width(each) for each in (*anchors, *widths)]


def test_the_widest_leader_is_refreshed_once_and_its_neighbours_too():
    tried = trials(lambda width: width.sigma_rel + width.refreshed, can_refresh=True, budget=5)
    assert tried[3:] == [Width(0.125, True), Width(0.16, True)]


@pytest.mark.parametrize(
    'best, worst, count', [(50, 49.6, 4), (50, 49.5, 9), (-50, -50.4, 4), (50, -math.inf, 9)]
)
def test_alike_scores_end_the_search(best, worst, count):
    tried = trials(lambda w: worst if w.refreshed else best, can_refresh=True, budget=9, alike=0.01)
    assert len(tried) == count


def test_without_a_budget_the_first_anchor_is_the_answer():
    assert pick_width(pytest.fail, ANCHORS, True, 0) == Width(0.05)


def test_a_soup_keeps_only_what_raises_its_score():
    scores = {'a': 1, 'ab': 2, 'abc': 2, 'abd': 1.5, 'abe': 3}
    assert greedy_soup('abcde', lambda soup: scores[''.join(soup)]) == tuple('abe')


def test_a_search_scores_once_and_keeps_its_budget():
    losses, scored = dict(a=3, b=4, c=1, d=1, e=0), []
    search = Search(
        4,
        lambda name: scored.append(name) or {'loss': losses[name]},
        lambda metrics: Criterion(next(iter(metrics)), 'less'),
    )
    assert list(map(search, 'abacde')) == [-3, -4, -3, -1, -1, -math.inf]
    assert (scored, search.ranking()) == (list('abcd'), list('cdab'))
