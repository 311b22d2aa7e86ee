"""The fixtures that need MMEngine."""

from functools import lru_cache

import pytest
from mmengine.config import utils
from mmengine.visualization import Visualizer

from support import detectors
from support.runs import Case, independent_runners

# For each `mmdet::` name, MMEngine reads a hundred YAML files again.
utils._get_cfg_metainfo = lru_cache(utils._get_cfg_metainfo)
# Each runner would build a figure of its own. A visualizer clears it before it draws.
_FIGURE = Visualizer._initialize_fig(None, dict(frameon=False))
Visualizer._initialize_fig = lambda *_: _FIGURE


@pytest.fixture(autouse=True)
def independent(monkeypatch):
    # Laying a config out takes longer than a run. OneDL's fork has no such function.
    formatter = 'mmengine.config.config.FormatCode'
    monkeypatch.setattr(formatter, lambda text, **_: (text, False), raising=False)
    with independent_runners():
        yield


@pytest.fixture(params=['swa', 'lawa', 'ema'])
def kind(request):
    return request.param


@pytest.fixture(params=['epoch', 'iter'])
def loop(request):
    return request.param


@pytest.fixture
def every_case(kind, loop, tmp_path):
    """Each of the three hooks in each of the two loops, for what depends on both."""
    return Case(kind, loop, tmp_path / 'run')


@pytest.fixture(params=['swa-epoch', 'ema-iter'])
def case(request, tmp_path):
    """Both loops and both units of sampling, for what no method changes."""
    return Case(*request.param.split('-'), tmp_path / 'run')


@pytest.fixture
def auto(loop, tmp_path):
    return Case('auto', loop, tmp_path / 'run')


@pytest.fixture
def ema(tmp_path):
    return Case('ema', 'iter', tmp_path / 'run')


@pytest.fixture
def swa(tmp_path):
    return Case('swa', 'epoch', tmp_path / 'run')


@pytest.fixture(scope='session')
def shapes(tmp_path_factory):
    return detectors.shapes(tmp_path_factory.mktemp('shapes'))
