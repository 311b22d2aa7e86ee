"""Each method as closed-form sample weights in float64, written without mmavg."""

import numpy as np
import torch


def uniform(n):
    return [1 / n] * n


def window(n, k):
    return [0.0] * max(0, n - k) + uniform(min(n, k))


def exponential(n, momentum):
    return [(momentum if t else 1) * (1 - momentum) ** (n - 1 - t) for t in range(n)]


def power(n, sigma_rel):
    inverse = sigma_rel**-2
    g = max(np.roots([1, 7, 16 - inverse, 12 - inverse]).real)
    return [((t + 1) ** (g + 1) - t ** (g + 1)) / n ** (g + 1) for t in range(n)]


def combine(states, weights, copied=()):
    return {
        name: sum(w * state[name].double() for w, state in zip(weights, states) if w)
        if last.is_floating_point() and not name.endswith(tuple(copied))
        else last
        for name, last in states[-1].items()
    }


def assert_close(actual, expected, tolerance=2e-6):
    assert list(actual) == list(expected)
    for name, value in expected.items():
        torch.testing.assert_close(
            actual[name].cpu().double(),
            value.cpu().double(),
            rtol=tolerance,
            atol=tolerance,
            msg=lambda text, name=name: f'{name}: {text}',
        )


def assert_same(actual, expected):
    assert_close(actual, expected, tolerance=0)
    for name, value in expected.items():  # Exactly, too: float64 cannot hold every int64.
        assert actual[name].dtype == value.dtype, name
        assert torch.equal(actual[name].cpu(), value.cpu()), name


def assert_same_as_on_the_cpu(actual, expected):
    """Where a hook has averaged on a GPU, which rounds differently than an offline command."""
    (assert_close if torch.cuda.is_available() else assert_same)(actual, expected)


def differs(first, second):
    return any(not torch.equal(value.cpu(), second[name].cpu()) for name, value in first.items())
