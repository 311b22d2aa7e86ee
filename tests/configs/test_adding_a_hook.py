"""Each documented way to add a hook keeps the config's own. A way that drops them is refused."""

from pathlib import Path

import pytest
from mmengine.config import Config
from mmengine.runner import Runner
from support.commands import error_of, saved
from support.manual import blocks, type_in
from support.runs import toy_config

HOOK = "dict(type='mmavg.EMAHook')"
READ_BASE = 'from mmengine.config import read_base\nwith read_base():\n    from .config import *\n'


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    """It has `default_hooks` and `custom_hooks` of its own."""
    monkeypatch.chdir(tmp_path)
    own = dict(default_hooks__checkpoint__save_best='toy/mAP', custom_hooks=[dict(type='Wobble')])
    return saved(toy_config('run', epochs=2, **own), tmp_path / 'config.py')


def assert_both_hooks_ran():
    assert Path('run/swa_best.pth').is_file() and any(Path('run').glob('best_toy_mAP_*.pth'))


def example(page, language, words):
    return next(block for block in blocks(page, language) if words in block)


@pytest.mark.parametrize('page, words', [('README.md', '_base_'), ('docs/hooks.md', 'read_base')])
def test_a_child_config_keeps_the_hooks_of_its_base(page, words):
    Path('child.py').write_text(example(page, 'python', words))
    type_in('mmavg train child.py')
    assert_both_hooks_ran()


def test_cfg_options_keep_the_hooks_of_the_config():
    type_in(example('docs/hooks.md', 'sh', '--cfg-options'))
    assert_both_hooks_ran()


@pytest.mark.parametrize(
    'line',
    [
        f'default_hooks.update(swa={HOOK})',
        f'default_hooks = dict(default_hooks, swa={HOOK})',
        f"default_hooks = {{**default_hooks, 'swa': {HOOK}}}",
        f'custom_hooks += [{HOOK}]',
    ],
)
def test_a_line_that_adds_to_the_first_assignment_trains(config, line):
    config.write_text(f'{config.read_text()}{line}\n')
    type_in('mmavg train config.py')
    assert_both_hooks_ran()


@pytest.mark.parametrize(
    'text, dropped',
    [
        (f'CONFIG default_hooks = dict(swa={HOOK})', 'checkpoint, logger'),
        (f"CONFIG hook = {HOOK}\ndefault_hooks = {{'swa': hook}}", 'checkpoint, logger'),
        (f'CONFIG custom_hooks = [{HOOK}]', 'Wobble'),
        (f'default_hooks = dict(swa={HOOK})\nCONFIG ', 'swa'),
        (f'{READ_BASE}default_hooks = dict(swa={HOOK})', 'checkpoint, logger'),
        (
            f'{READ_BASE}from mmavg import SWAHook\ndefault_hooks = dict(swa=dict(type=SWAHook))',
            'checkpoint, logger',
        ),
    ],
    ids=['at the end', 'by a variable', 'custom_hooks', 'at the top', 'pure Python', 'as a class'],
)
def test_an_assignment_that_drops_hooks_is_refused_with_the_remedy(config, capsys, text, dropped):
    Path('mine.py').write_text(text.replace('CONFIG ', config.read_text()))
    error = error_of(capsys, 'train', 'mine.py')
    assert f': {dropped}. Add to the first assignment' in error and not Path('run').exists()


def test_a_base_that_drops_hooks_is_refused_in_mmdetection_s_own_script_too(config):
    config.write_text(f'{config.read_text()}default_hooks = dict(swa={HOOK})\n')
    Path('child.py').write_text("_base_ = 'config.py'\n")
    runner = Runner.from_cfg(Config.fromfile('child.py'))
    with pytest.raises(ValueError, match=r'default_hooks\.update'):
        runner.train()
    assert runner.iter == 0
