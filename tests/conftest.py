from importlib.machinery import PathFinder
from importlib.util import find_spec

import pytest
import torch
from support import detectors
from support.runs import Case, independent_runners

from mmavg.compat import use_torchvision_ops

# Tensors here are tiny, and parallel test workers would fight over threads.
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker('cuda') and not torch.cuda.is_available():
        pytest.skip('needs a GPU')
    if item.get_closest_marker('det') or item.get_closest_marker('compiled'):
        if find_spec('mmdet') is None:
            pytest.skip('needs MMDetection')
        use_torchvision_ops()
    for marker in item.iter_markers('toolbox'):
        if find_spec(marker.args[0]) is None:
            pytest.skip(f'needs {marker.args[0]}')
        use_torchvision_ops()
    if item.get_closest_marker('compiled'):
        folders = find_spec('mmcv').submodule_search_locations
        if PathFinder.find_spec('_ext', folders) is None:
            pytest.skip('needs compiled mmcv')


@pytest.fixture(autouse=True)
def independent():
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
