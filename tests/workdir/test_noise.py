"""Whether a lead counts, on simulated scores. test_study.py has the recorded runs."""

import random

import pytest
from support.runs import deployed, log_text
from support.toy import scripted

from mmavg.workdir.noise import is_clear_lead

RUNS = 400


def named_share(gain, level, noise, validations=10, slope=0.0, digits=None):
    """Of runs whose average is truly `gain` times the noise ahead, the share that names it."""
    draw, named = random.Random(0), 0

    def score(step, lead):
        value = level + noise * (slope * step + lead + draw.gauss(0, 1))
        return value if digits is None else round(value, digits)

    for _ in range(RUNS):
        pairs = [(score(step, 0), score(step, gain)) for step in range(validations)]
        named += is_clear_lead(max(raw for raw, _ in pairs), pairs)
    return named / RUNS


# An AP, a percentage, an accuracy on a large set, a tiny loss and a large one.
@pytest.mark.parametrize(
    'level, noise', [(0.35, 0.01), (76, 0.2), (0.9, 1e-4), (-2e-5, 1e-7), (-3e4, 500)]
)
@pytest.mark.parametrize('validations, slope', [(5, 0), (30, 0), (10, 10)])
def test_luck_is_seldom_a_lead_and_a_steady_gain_is_one(level, noise, validations, slope):
    shape = dict(level=level, noise=noise, validations=validations, slope=slope)
    assert named_share(0, **shape) < 0.12  # Taking the highest score would give a half.
    assert named_share(-3, **shape) < 0.01
    assert named_share(8, **shape) > 0.95


def test_the_answer_does_not_depend_on_the_unit():
    draw = random.Random(1)
    for _ in range(RUNS):
        pairs = [(draw.gauss(50, 1), draw.gauss(52, 1)) for _ in range(draw.randint(1, 8))]
        scaled = ([(r * unit, a * unit) for r, a in pairs] for unit in (1e-6, 0.01, 1, 1e4))
        assert len({is_clear_lead(max(raw for raw, _ in each), each) for each in scaled}) == 1


def test_one_step_of_rounding_is_no_lead():
    assert not is_clear_lead(0.357, [(0.357, 0.358)] * 5)
    assert is_clear_lead(0.357, [(0.357, 0.359)] * 5)
    assert not is_clear_lead(80 / 87, [(80 / 87, 81 / 87)] * 5)
    assert named_share(0, 0.35, 0.0005, digits=3) < 0.12


def test_a_lucky_average_is_written_but_not_named(swa):
    raw, average = [0.33, 0.35, 0.34, 0.35], [0.33, 0.34, 0.36, 0.33]
    runner = swa.train(epochs=4, val_evaluator=scripted(raw, average))
    assert deployed(runner) == swa.checkpoint(4) and swa.best.is_file()
    assert 'averaging gave no measurable gain' in log_text(runner).splitlines()[-1]
    assert f'{swa.best} leads by 0.01000, which is within the noise' in log_text(runner)


# The ends of real runs, in which the average gained 7 to 9 AP on the test split.
@pytest.mark.parametrize(
    'raw, average',
    [
        pytest.param(
            [0.016, 0.093, 0.204, 0.261, 0.234], [0.25, 0.278, 0.31, 0.224, 0.37], id='swings'
        ),
        pytest.param(
            [0.391, 0.558, 0.776, 0.777, 0.811], [0.606, 0.634, 0.77, 0.885, 0.887], id='progress'
        ),
    ],
)
def test_a_large_lead_is_named_however_the_scores_moved_before(swa, raw, average):
    runner = swa.train(epochs=len(raw), val_evaluator=scripted(raw, average))
    assert deployed(runner) == swa.best and 'within the noise' not in log_text(runner)
