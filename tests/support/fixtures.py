"""The fixtures that need MMEngine."""

import pytest

from support import detectors
from support.runs import Case, independent_runners


@pytest.fixture(autouse=True)
def independent(request, monkeypatch):
    if not request.node.get_closest_marker('slow'):  # Laying a config out takes longer than a run.
        formatter = 'mmengine.config.config.FormatCode'  # OneDL's fork has none.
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
