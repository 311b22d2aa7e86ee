import gc
from importlib.machinery import PathFinder
from importlib.util import find_spec

import pytest
import torch
from support import ROOT

import mmavg

# Tensors here are tiny, and parallel test workers would fight over threads.
torch.set_num_threads(1)
gc.set_threshold(50_000)
_HAS_MMENGINE = find_spec('mmengine') is not None
pytest_plugins = ['support.fixtures'] if _HAS_MMENGINE else []
_TORCH_ONLY = ('training', 'hosts', 'gpu')


def pytest_ignore_collect(collection_path):
    is_a_part = collection_path.parent == ROOT / 'tests'
    return (is_a_part and not _HAS_MMENGINE and collection_path.name not in _TORCH_ONLY) or None


def pytest_collection_modifyitems(items):
    # The long ones first, so that no worker is left alone with one at the end.
    items.sort(key=lambda item: item.get_closest_marker('slow') is None)


def pytest_runtest_setup(item):
    if item.get_closest_marker('cuda') and not torch.cuda.is_available():
        pytest.skip('needs a GPU')
    if item.get_closest_marker('det') or item.get_closest_marker('compiled'):
        if find_spec('mmdet') is None:
            pytest.skip('needs MMDetection')
        mmavg.compat.use_torchvision_ops()
    for marker in item.iter_markers('toolbox'):
        if find_spec(marker.args[0]) is None:
            pytest.skip(f'needs {marker.args[0]}')
        mmavg.compat.use_torchvision_ops()
    if item.get_closest_marker('compiled'):
        folders = find_spec('mmcv').submodule_search_locations
        if PathFinder.find_spec('_ext', folders) is None:
            pytest.skip('needs compiled mmcv')


@pytest.fixture(autouse=True, scope='module')
def quick_collections():
    """Trainers collect garbage often, and would search all imported libraries each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def keep_step_hooks(monkeypatch):
    """torch 2.1 takes the step hooks off the optimizers' classes when it first compiles."""
    for kind in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW):
        kind([torch.zeros(1)], lr=1)  # The first instance puts them on.
        monkeypatch.setattr(kind, 'step', kind.step)
