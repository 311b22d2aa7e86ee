"""What importing mmavg needs, and what it says when a part of the stack is missing."""

import pytest
from support.commands import run

import mmavg

HIDE = 'import sys; sys.modules.update(dict.fromkeys({!r})); '


def test_importing_mmavg_imports_neither_mmdet_nor_mmcv():
    script = (
        'import sys, mmavg; print("loaded:", {"mmdet", "mmcv", "torchvision"} & {*sys.modules})'
    )
    assert 'loaded: set()' in run('python', '-c', script)
    assert all(getattr(mmavg, name) for name in mmavg.__all__)


def test_a_scoped_type_resolves_without_any_import():
    script = 'from mmengine import HOOKS; print(HOOKS.build(dict(type="mmavg.EMAHook")).prefix)'
    assert run('python', '-c', script).endswith('swa_\n')


@pytest.mark.parametrize('missing', [['mmdet'], ['mmengine', 'mmdet']])
def test_the_demo_says_what_to_install(missing):
    script = HIDE.format(missing) + 'from mmavg.cli import main; sys.exit(main(["demo"]))'
    output = run('python', '-c', script, succeeds=False)
    assert f'needs {missing[0]}' in output and '[det]' in output and 'Traceback' not in output
