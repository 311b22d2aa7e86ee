"""What importing mmavg needs, and what it says when a part of the stack is missing."""

import pytest
from support import ROOT, has_onedl_s_fork
from support.commands import run

import mmavg

HIDE = 'import sys; sys.modules.update(dict.fromkeys({!r})); '


def test_the_hooks_import_nothing_heavy_beyond_what_mmengine_does():
    script = (
        'import sys, mmengine.runner; before = {*sys.modules}; import mmavg; mmavg.SWAHook; '
        'print("loaded:", {"mmdet", "mmcv", "torchvision"} & ({*sys.modules} - before))'
    )
    assert 'loaded: set()' in run('python', '-c', script)
    assert all(getattr(mmavg, name) for name in mmavg.__all__)


def test_every_help_comes_without_torch_and_a_bare_name_still_resolves():
    script = """
import contextlib, sys
from mmavg.cli import main
for command in ('', 'train', 'test', 'compare', 'export', 'report', 'search', 'average', 'demo'):
    with contextlib.suppress(SystemExit):
        main([*command.split(), '--help'])
print('torch' in sys.modules)
from mmengine import HOOKS
print(type(HOOKS.build(dict(type='SWAHook'))) is HOOKS.get('SWAHook'))
"""
    output = run('python', '-c', script)
    assert output.count('usage: mmavg') == 9 and output.endswith('False\nTrue\n')


def test_a_scoped_type_resolves_without_any_import():
    script = 'from mmengine import HOOKS; print(HOOKS.build(dict(type="mmavg.EMAHook")).prefix)'
    assert run('python', '-c', script).endswith('swa_\n')


@pytest.mark.parametrize('missing', [['mmdet'], ['mmengine', 'mmdet']])
def test_the_demo_says_what_to_install(missing):
    script = HIDE.format(missing) + 'from mmavg.cli import main; sys.exit(main(["demo"]))'
    output = run('python', '-c', script, succeeds=False)
    remedy = 'pip install onedl-' if has_onedl_s_fork() else '[det]'
    assert f'needs {missing[0]}' in output and remedy in output and 'Traceback' not in output


def test_beside_onedl_s_fork_it_names_that_fork_s_package(tmp_path):
    (tmp_path / 'onedl_mmengine-0.10.12.dist-info').mkdir()
    script = HIDE.format(['mmdet']) + 'from mmavg.cli import main; sys.exit(main(["demo"]))'
    output = run('python', '-c', script, succeeds=False, PYTHONPATH=f'{tmp_path}:{ROOT}')
    assert 'pip install onedl-mmdetection' in output and '[det]' not in output


def test_the_config_of_another_toolbox_does_not_ask_for_mmdetection():
    with pytest.raises(mmavg.InputError, match='needs mmocr.*Install the toolbox'):
        mmavg.load_config('mmocr::textdet/dbnet.py')


def test_python_s_help_needs_no_mmengine():
    script = HIDE.format(['mmengine']) + 'import mmavg, pydoc; print(pydoc.render_doc(mmavg))'
    assert 'Averager' in run('python', '-c', script)
