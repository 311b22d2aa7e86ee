"""What the pages tell a user to type."""

import re
import shutil
import sys
import zipfile

import pytest
from support import ROOT
from support.commands import run

from mmavg import load_config

PAGES = [*ROOT.glob('*.md'), *ROOT.glob('docs/*.md'), ROOT / 'configs/README.md']


def blocks(page, language):
    return re.findall(rf'```{language}\n(.*?)```', (ROOT / page).read_text(encoding='utf-8'), re.S)


def anchors(page):
    titles = re.findall(r'^#+ (.*)', page.read_text(encoding='utf-8'), re.M)
    return {re.sub(r'[^\w -]', '', title.lower()).replace(' ', '-') for title in titles}


@pytest.mark.parametrize('page', PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_script_and_link_exists(page):
    text = page.read_text(encoding='utf-8')
    for script in re.findall(r'(?:tools|examples)/[a-z_]+\.(?:py|sh)', text):
        assert (ROOT / script).is_file()
    for path, anchor in re.findall(r'\]\((?!http)([^)#]*)#?([^)]*)\)', text):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)


def test_every_command_has_its_script():
    commands = re.findall(r'\{(.*?)\}', run('python', '-m', 'mmavg', '--help'))[0].split(',')
    assert 'compare' in commands
    assert [name for name in commands if not (ROOT / f'tools/{name}.py').is_file()] == []


@pytest.mark.det
def test_the_migration_keeps_rtmdet_s_other_hook_and_its_ema_settings(tmp_path):
    (tmp_path / 'config.py').write_text(blocks('docs/migration.md', 'python')[0])
    ours = load_config(tmp_path / 'config.py')
    stock, _ = load_config('mmdet::rtmdet/rtmdet_s_8xb32-300e_coco.py').custom_hooks
    assert [hook.type for hook in ours.custom_hooks] == ['PipelineSwitchHook']
    for name in ('ema_type', 'momentum', 'update_buffers'):
        assert ours.default_hooks.swa[name] == stock[name]


@pytest.mark.det
def test_a_clone_has_the_example_configs_under_the_same_names():
    assert (
        load_config('mmavg::bccd/rtmdet_micro_lawa.py').default_hooks.swa.type == 'mmavg.LAWAHook'
    )


@pytest.mark.det
@pytest.mark.slow
def test_the_readme_s_first_commands(tmp_path):
    script = blocks('README.md', 'sh')[0].partition('\n')[2]  # All but the installation.
    script = script.replace('mmavg demo', 'python -m mmavg demo --epochs 4')
    (tmp_path / 'tools').symlink_to(ROOT / 'tools')
    output = run('bash', '-ec', f'cd "$0"\n{script}', tmp_path)
    assert re.search(r'epoch 4  bbox_mAP  raw \S+  SWA \S+ \([+-]\S+\)\n', output)
    assert 'Testing averaged weights' in output and 'copypaste' not in output
    warnings = re.findall(r'(?:WARNING - |Warning: )(.*)', output)
    assert max(map(warnings.count, warnings), default=0) <= 3  # Once for each command.


@pytest.mark.det
@pytest.mark.slow
def test_an_installed_package_has_the_example_configs(tmp_path):
    source, site = tmp_path / 'source', tmp_path / 'site'
    for name in ('mmavg', 'configs'):
        shutil.copytree(ROOT / name, source / name)
    for name in ('setup.py', 'README.md'):
        shutil.copy(ROOT / name, source)
    build = 'from setuptools.build_meta import build_wheel; build_wheel("..")'
    run('bash', '-ec', 'cd "$0"; "$1" -c "$2"', source, sys.executable, build)
    zipfile.ZipFile(next(tmp_path.glob('*.whl'))).extractall(site)
    (tmp_path / 'mine.py').write_text("_base_ = 'mmavg::bccd/rtmdet_micro_ema.py'\n")
    script = """
import sys; sys.path.insert(0, sys.argv[1])
import mmavg
assert mmavg.__file__.startswith(sys.argv[1])
for name in ('mmavg::swa/fcos_r50_fpn_1x_swa_coco.py', sys.argv[2]):
    print(mmavg.load_config(name).default_hooks.swa.type)
"""
    output = run('python', '-c', script, site, tmp_path / 'mine.py')
    assert 'mmavg.SWAHook' in output and 'mmavg.EMAHook' in output
