"""Each public name's example. tests/hosts/test_manual.py has those of the other trainers."""

import re
import shutil
import textwrap
from operator import attrgetter
from pathlib import Path

import pytest
import torch
from support import ROOT, commands
from support.commands import saved
from support.manual import check_docstring, type_in
from support.runs import toy_config

import mmavg

NAMES = [name for name in mmavg.__all__ if name not in ('__version__', 'compat')]
NAMES += [f'compat.{name}' for name in mmavg.compat.__all__]
FOR_CONFIGS = [name for name in NAMES if name.endswith(('Hook', 'LR'))]
MARKS = {'compat.use_torchvision_ops': pytest.mark.det}


@pytest.fixture(scope='module')
def finished_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp('examples')
    config = saved(toy_config('default'), folder / 'config.py')
    commands.mmavg('train', config, '--average', '--work-dir', folder / 'run')
    return folder


@pytest.fixture(autouse=True)
def beside_a_config_and_a_run(finished_run, tmp_path, monkeypatch):
    shutil.copytree(finished_run, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def own_safe_globals():
    """Undo what `allow_mmengine_checkpoints` does to the whole process."""
    serialization = torch.serialization
    if not hasattr(serialization, 'get_safe_globals'):
        yield
        return
    before = serialization.get_safe_globals()
    yield
    serialization.clear_safe_globals()
    serialization.add_safe_globals(before)


@pytest.mark.parametrize(
    'name', [pytest.param(n, marks=MARKS.get(n, ())) for n in NAMES if n not in FOR_CONFIGS]
)
def test_the_example_gives_what_it_shows(name, own_safe_globals):
    check_docstring(attrgetter(name)(mmavg))


@pytest.mark.parametrize('name', FOR_CONFIGS)
def test_the_example_config_trains_and_scores_an_average(name):
    (example,) = re.findall(r'```python\n(.*?) *```', getattr(mmavg, name).__doc__, re.S)
    Path('child.py').write_text(f"_base_ = 'config.py'\n{textwrap.dedent(example)}")
    type_in('mmavg train child.py --work-dir child')
    assert 'swa_' in {each['weights'] for each in mmavg.report('child').validations}


def test_the_reference_lists_every_public_name():
    page = (ROOT / 'docs/api.md').read_text(encoding='utf-8')
    listed = re.findall(r'^::: mmavg\.(\S+)', page, re.M)
    assert sorted(listed) == sorted([*NAMES, 'lightning.AutoAverage', 'huggingface.auto_average'])
