"""What the two differential tests share: the draw, and what a user can see of a run."""

import multiprocessing
import os
import random
from dataclasses import dataclass, field
from itertools import zip_longest
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import mmavg
from support.reference import assert_same

_terminate = multiprocessing.process.BaseProcess.terminate


def _terminate_and_wait(process):
    _terminate(process)
    process.join()


# Collecting a loader with persistent workers waits this long for each, and then terminates it.
torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.1
# On a busy machine that befalls other workers too, and one that is dying must not be counted.
multiprocessing.process.BaseProcess.terminate = _terminate_and_wait
# MMAVG_SETUPS=500 draws many more.
every_setup = pytest.mark.parametrize('seed', range(int(os.environ.get('MMAVG_SETUPS', 16))))
AVERAGING = [
    {},
    {},
    dict(eval_interval=2, budget=3),
    dict(method=mmavg.Uniform(), begin=2),
    dict(method=mmavg.Window(2), interval=2),
    dict(method=mmavg.Exponential(decay=0.6)),
]


def drawn(seed, choices):
    """One of each list. It is printed, so that a failure shows it."""
    draw = random.Random(seed)
    setup = SimpleNamespace(**{name: draw.choice(values) for name, values in choices.items()})
    print(setup)
    return setup


def sometimes(times=3):
    return [True, *[False] * (times - 1)]


@dataclass
class Seen:
    """Of a run, without what mmavg has added to it."""

    weights: dict = field(default_factory=dict)  # By a name for the model or the checkpoint.
    events: list = field(default_factory=list)
    logs: list = field(default_factory=list)
    returned: list = field(default_factory=list)
    files: dict = field(default_factory=dict)  # A name, and the content where that must agree.

    earlier_children: set = field(default_factory=set)

    def begin(self):
        self.earlier_children = set(multiprocessing.active_children())

    def children(self):
        return len(set(multiprocessing.active_children()) - self.earlier_children)

    def note_random_streams(self):
        self.returned.append((random.random(), np.random.rand(), torch.rand(()).item()))

    def assert_equals(self, other):
        for part in ('events', 'logs', 'returned', 'files'):
            ours, theirs = (getattr(each, part) for each in (self, other))
            pairs = (sorted(each.items()) if part == 'files' else each for each in (ours, theirs))
            for one, another in zip_longest(*pairs):
                assert one == another, f'{part}: {one} with mmavg, and {another} without'
        assert self.weights.keys() == other.weights.keys()
        for name, weights in self.weights.items():
            assert_same(weights, other.weights[name])


def is_ours(name):
    return any(word in str(name) for word in ('swa_', 'mmavg', 'raw_best', 'verdict/'))
