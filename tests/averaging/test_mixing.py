import numpy as np
import pytest
import torch

from mmavg import Power
from mmavg.averaging.mixing import Profile, mixed, mixing_shares

TIMES = (np.arange(40_000) + 0.5) / 500


def density(profile):
    gamma = Power(profile.sigma_rel).gamma
    return (
        np.where(profile.time > TIMES, (gamma + 1) * (TIMES / profile.time) ** gamma, 0)
        / profile.time
    )


@pytest.mark.parametrize('wanted', [Profile(80, 0.08), Profile(60, 0.15)])
def test_shares_solve_the_constrained_least_squares_problem_on_a_grid(wanted):
    stored = [Profile(time, width) for time in (20, 50, 80) for width in (0.05, 0.125)]
    columns = np.stack(list(map(density, stored)), 1)
    heavy = 1e2 * np.stack([TIMES**0, TIMES / 80])  # Rows that hold the total and the mean time.
    system, target = (np.concatenate([each, heavy @ each]) for each in (columns, density(wanted)))
    expected = np.linalg.lstsq(system, target, rcond=None)[0]
    assert mixing_shares(stored, wanted) == pytest.approx(expected, abs=1e-4)


def test_nearly_equal_profiles_get_no_huge_shares():
    stored = [Profile(1, 0.05), Profile(1, 0.0500001), Profile(1, 0.125)]
    shares = mixing_shares(stored, Profile(1, 0.08))
    assert sum(shares) == pytest.approx(1, abs=1e-12) and max(map(abs, shares)) < 2


def test_a_mix_copies_what_is_not_averaged_and_keeps_variances_positive():
    def weights(value, variance):
        floats = dict(weight=[value], mask=[value, -torch.inf], running_var=variance)
        return {
            'count': torch.tensor(int(value)),
            **{k: torch.tensor(v) for k, v in floats.items()},
        }

    base, other = weights(1.0, [1.0, 1.0, 1.0]), weights(3.0, [2.0, 3.0, 9.0])
    found = mixed(base, [(other, -0.5), ({}, 0.3)], {'mask'})
    expected = dict(count=1, weight=[0], mask=[1, -torch.inf], running_var=[0.5, 1, 1])
    assert {name: tensor.tolist() for name, tensor in found.items()} == expected
    assert base['weight'] == 1
