"""compare, soups and export on the toy model."""

import pytest
import torch
from support import reference
from support.commands import as_json, error_of, mmavg, printed, saved
from support.reference import assert_close, assert_same
from support.runs import Case, averaged, load, toy_config
from support.toy import Toy

from mmavg import add_swa_phase
from mmavg.checkpoint.config_text import parse_settings


@pytest.fixture
def config(swa, tmp_path):
    return saved(swa.config(), tmp_path / 'config.py')


def test_other_metrics_get_the_plain_difference(swa, config, capsys):
    last = swa.train(epochs=2).recorder.metrics[-1]
    command = ('compare', config, swa.checkpoint(2), swa.file(2))
    scores = [last['toy/mAP'], last['toy/swa_mAP']]
    expected = dict(key='toy/mAP', scores=scores, difference=scores[1] - scores[0])
    assert as_json(capsys, *command) == dict(expected, interval=None, classes={})
    assert 'plain difference' in printed(capsys, *command, '--split', 'test')


def offset_run(folder, offset):
    """A run whose only file is a good model with its output shifted."""
    case = Case('swa', 'epoch', folder)
    model = Toy()
    model.head.bias.data += offset
    case.train(model=model, hook=None, epochs=1, optim_wrapper__optimizer__lr=0.0)
    return case


def test_a_soup_takes_runs_while_the_score_rises(tmp_path, config, capsys):
    runs = [offset_run(tmp_path / str(offset), offset) for offset in (9, -1, 1.5)]
    command = ('search', config, *(run.folder for run in runs), '--out-dir', tmp_path / 'soup')
    output = printed(capsys, *command)
    assert 'Winner: 2 of 3 runs' in output and 'Warning' not in output
    states = [load(run.checkpoint(1))['state_dict'] for run in runs[1:]]
    deploy = as_json(capsys, 'report', tmp_path / 'soup')['deploy']
    assert_close(averaged(deploy['path'])['state_dict'], reference.combine(states, [0.5, 0.5]))
    assert deploy['score'] > max(
        as_json(capsys, 'report', r.folder)['deploy']['score'] for r in runs
    )


def test_a_soup_of_strangers_warns_and_is_no_worse_than_its_best_run(swa, tmp_path, config, capsys):
    swa.train()
    stranger, model = Case('swa', 'epoch', tmp_path / 'stranger'), Toy()
    for parameter in model.parameters():
        parameter.data.neg_()
    stranger.train(model=model)
    output = printed(
        capsys, 'search', config, swa.folder, stranger.folder, '--out-dir', tmp_path / 'soup'
    )
    assert 'share no starting point' in output
    soup, *alone = (
        as_json(capsys, 'report', folder)['deploy']['score']
        for folder in (tmp_path / 'soup', swa.folder, stranger.folder)
    )
    assert soup == pytest.approx(max(alone))


def test_an_export_has_the_verdict_s_weights_and_nothing_of_mmavg(swa, tmp_path):
    cfg = add_swa_phase(
        toy_config(swa.folder, custom_hooks=[dict(type='LAWAHook', prefix='l_')]), 1
    )
    cfg.note = 'é mmavg.SWAHook'
    mmavg('train', saved(cfg, tmp_path / 'config.py'), '--average')
    mmavg('export', swa.folder / 'auto_best.pth', '-o', tmp_path / 'model.pth')
    exported, source = averaged(tmp_path / 'model.pth'), averaged(swa.folder / 'auto_best.pth')
    assert_same(exported['state_dict'], source['state_dict'])
    assert exported['meta'].keys() == {'dataset_meta', 'cfg', 'mmavg_export'}
    ours, theirs = (parse_settings(file['meta']['cfg']) for file in (exported, source))
    hooks = {name: theirs['default_hooks'][name] for name in ('checkpoint', 'logger')}
    for of_the_start in ('work_dir', 'resume', 'launcher'):
        del theirs[of_the_start]
    assert ours == {**theirs, 'default_hooks': hooks, 'custom_hooks': [], 'param_scheduler': []}


def test_a_raw_checkpoint_is_exported_without_its_training_state(swa, tmp_path):
    library = pytest.importorskip('safetensors.torch')
    swa.train(epochs=2)
    mmavg('export', swa.folder, '-o', tmp_path / 'model.safetensors')
    expected, found = (
        load(swa.checkpoint(2))['state_dict'],
        library.load_file(tmp_path / 'model.safetensors'),
    )
    assert found.keys() == expected.keys() and all(
        torch.equal(found[k], expected[k]) for k in found
    )


def test_bad_input_gives_one_line_and_overwrites_nothing(swa, config, tmp_path, capsys):
    swa.train(epochs=2)
    mine, last = tmp_path / 'mine.pth', swa.checkpoint(2)
    mine.write_text('mine')
    before = last.read_bytes()
    for words, *command in (
        ('--force', 'export', swa.folder, '-o', mine),
        ('is the file to export', 'export', swa.folder, '-o', last, '--force'),
        ('.safetensors', 'export', swa.folder, '-o', tmp_path / 'model.onnx'),
        ('does not exist', 'export', tmp_path / 'gone', '-o', tmp_path / 'new.pth'),
        ('not a checkpoint', 'compare', config, last, mine),
        ('head.weight', 'compare', config, last, last, '--cfg-options', 'model.outputs=2'),
        ('keys are: toy/mAP', 'compare', config, last, last, '--metric', 'AP50'),
        ('--draws', 'compare', config, last, last, '--draws', 1),
        ('--out-dir', 'search', config, swa.folder, tmp_path),
        ('twice', 'search', config, swa.folder, swa.folder, '--out-dir', tmp_path / 'soup'),
        ('one of the runs', 'search', config, swa.folder, tmp_path, '--out-dir', swa.folder),
    ):
        assert words in error_of(capsys, *command)
    assert mine.read_text() == 'mine' and last.read_bytes() == before
