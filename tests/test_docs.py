"""The names and links in the docs. test_manual.py runs their examples."""

import re
import shutil
import sys
import zipfile
from collections import defaultdict

import pytest
from support import ROOT
from support.commands import run

from mmavg import load_config
from mmavg.cli.arguments import build_parser

PAGES = [*ROOT.glob('*.md'), *ROOT.glob('docs/*.md'), ROOT / 'configs/README.md']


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


@pytest.mark.parametrize('page', sorted(ROOT.glob('docs/*.md')), ids=lambda page: page.name)
def test_each_page_starts_with_an_example(page):
    before_it = page.read_text(encoding='utf-8').partition('```')[0]
    assert len(before_it.split()) < 40


def test_the_reference_has_one_row_for_each_flag_with_its_commands():
    (commands,) = (each.choices for each in build_parser()._actions if each.dest == 'command')
    expected = defaultdict(list)
    for name, parser in commands.items():
        for flag in (each.option_strings[-1] for each in parser._actions if each.option_strings):
            expected[flag].append(name)
    del expected['--help'], expected['--local-rank']  # Torch's launcher gives the second.
    page = (ROOT / 'docs/reference.md').read_text(encoding='utf-8')
    rows = re.findall(r'^\| `(--[\w-]+)[^|]*\| (.*?) \|', page, re.M)
    assert sorted((flag, names.split(', ')) for flag, names in rows) == sorted(expected.items())


@pytest.mark.det
def test_a_clone_has_the_example_configs_under_the_same_names():
    assert (
        load_config('mmavg::bccd/rtmdet_micro_lawa.py').default_hooks.swa.type == 'mmavg.LAWAHook'
    )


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
