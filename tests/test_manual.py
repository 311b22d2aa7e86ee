"""Each page's examples, on a toy config. tests/hosts/test_manual.py has the other trainers'."""

import runpy
import shlex
from pathlib import Path

import pytest
import torch
from support import ROOT, commands, reference
from support.commands import saved
from support.forking import on_two_ranks
from support.manual import blocks, executed, type_in
from support.runs import averaged, toy_config
from support.toy import Points, Toy

import mmavg


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return saved(toy_config('default'), tmp_path / 'config.py')


def test_add_a_hook(capsys):
    one_line, _, by_hand = blocks('docs/hooks.md', 'python')
    Path('ema.py').write_text(one_line)
    for script in blocks('docs/hooks.md', 'sh')[:2]:
        type_in(script)
    assert 'toy/swa_mAP' in capsys.readouterr().out and Path('run/swa_model_6.pth').is_file()
    Path('three.py').write_text(f"_base_ = 'config.py'\n{by_hand}")
    commands.mmavg('train', 'three.py')  # So short a run is warned of that half-life.
    infos = [averaged(f'default/{k}_model_6.pth')['meta']['mmavg'] for k in ('swa', 'lawa', 'ema')]
    assert [info['sampled'] for info in infos] == [[4, 6], [1, 6], [1, 24]]


def test_the_three_methods_give_past_steps_the_shares_that_their_page_says():
    Path('three.py').write_text(f"_base_ = 'config.py'\n{blocks('docs/methods.md', 'python')[0]}")
    type_in('mmavg train three.py')
    assert all(Path(f'default/{name}_best.pth').is_file() for name in ('swa', 'lawa', 'ema'))
    shares = runpy.run_path(str(ROOT / 'tools/methods_figure.py'))['measure_shares']()
    assert shares['SWA'][999::100].tolist() == pytest.approx([1 / 3] * 3)
    assert shares['LAWA'][-109::12].tolist() == pytest.approx([1 / 10] * 10)
    assert float(shares['EMA'][-120:].sum()) == pytest.approx(0.85, abs=0.005)


def test_choose_a_method():
    for script in blocks('docs/choosing.md', 'sh'):
        type_in(script)
    paths = 'held/swa_model_6.pth', 'run/swa_model_18.pth', 'phase/swa_model_12.pth'
    sampled = [averaged(path)['meta']['mmavg']['sampled'] for path in paths]
    assert sampled == [[1, 24], [7, 18], [1, 12]]


def test_a_finished_run():
    type_in('mmavg train config.py --work-dir run')
    type_in('mmavg train config.py --work-dir other_run --cfg-options randomness.seed=1')
    for script in blocks('docs/finished-runs.md', 'sh'):
        type_in(script)
    best = torch.load('model.pth', weights_only=True)['meta']['mmavg_export']['source']
    assert Path(best).name == Path(mmavg.report('run').deploy.path).name
    assert mmavg.report('soup').deploy.score >= mmavg.report('run').deploy.score
    states = [averaged(name)['state_dict'] for name in ('mean.pth', 'swa.pth')]
    assert torch.equal(*(state['head.weight'] for state in states))

    Path('mean.pth').unlink()
    data = torch.utils.data.default_collate(list(Points(8, seed=1)))
    example = blocks('docs/finished-runs.md', 'python')[0]
    executed(example, model=Toy(), evaluate=lambda model: {'loss': torch.tensor(model(**data))})
    report = mmavg.report('run')  # The second search had another key than the run and the first.
    assert report.key == 'loss' and [each['epoch'] for each in report.validations] == [*range(1, 7)]


@pytest.mark.slow
def test_many_gpus():
    """tests/gpu/test_ranks.py runs the launcher itself."""
    launcher, config, _, *flags = shlex.split(*blocks('docs/many-gpus.md', 'sh'))
    assert launcher == 'tools/dist_train.sh'
    on_two_ranks(ROOT / 'tools/train.py', Path(config).absolute(), *flags[:-1], Path.cwd() / 'run')
    assert mmavg.report('run').status == 'finished' and Path('run/swa_best.pth').is_file()


def test_guarantees_and_files():
    first, again = blocks('docs/guarantees.md', 'sh')[0].splitlines()
    type_in(first)
    best = mmavg.report('run').deploy
    Path('run/epoch_6.pth').write_bytes(Path('run/epoch_6.pth').read_bytes()[:1000])
    type_in(again)
    assert mmavg.report('run').deploy == best
    model = executed(*blocks('docs/files.md', 'python'), model=Toy(), torch=torch)['model']
    reference.assert_same(model.state_dict(), averaged('run/swa_best.pth')['state_dict'])


def test_the_reference():
    names = executed(*blocks('docs/reference.md', 'python'))
    average, evaluate = names['averaged'], names['evaluate']
    assert average.n_averaged == 4
    assert names['score'] == evaluate(average.module) != evaluate(names['model'])


def test_adding_a_method(swa):
    hook = executed(blocks('docs/architecture.md', 'python')[0])['default_hooks']['swa']
    states = swa.train(hook=None, default_hooks__swa=hook).recorder.states
    expected = reference.combine(
        [states[4 * e] for e in range(1, 7)], [e / 21 for e in range(1, 7)]
    )
    reference.assert_close(averaged(swa.file(6))['state_dict'], expected)


@pytest.mark.det
def test_the_migration_keeps_rtmdet_s_other_hook_and_its_ema_settings():
    Path('ours.py').write_text(blocks('docs/migration.md', 'python')[0])
    ours = mmavg.load_config('ours.py')
    theirs, _ = mmavg.load_config('mmdet::rtmdet/rtmdet_s_8xb32-300e_coco.py').custom_hooks
    assert [hook.type for hook in ours.custom_hooks] == ['PipelineSwitchHook']
    for name in ('ema_type', 'momentum', 'update_buffers'):
        assert ours.default_hooks.swa[name] == theirs[name]


@pytest.mark.det
def test_the_phase_by_hand_is_the_paper_s_config():
    paper = ROOT / 'configs/swa/faster-rcnn_r50_fpn_1x_swa_coco.py'
    assert blocks('configs/README.md', 'python') == [paper.read_text()]
