"""compare, soups and export on the toy model."""

import logging
import os
import shutil

import pytest
import torch
from support import reference
from support.commands import as_json, error_of, mmavg, printed, saved
from support.reference import assert_close, assert_same, differs
from support.runs import Case, averaged, load, toy_config
from support.toy import Toy, scripted

from mmavg import add_swa_phase, average, compare, export, search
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
    assert f'Winner: {runs[1].checkpoint(1)} + ' in output and 'Warning' not in output
    states = [load(run.checkpoint(1))['state_dict'] for run in runs[1:]]
    deploy = as_json(capsys, 'report', tmp_path / 'soup')['deploy']
    soup, mean = averaged(deploy['path'])['state_dict'], reference.combine(states, [0.5, 0.5])
    assert_close(soup, {**mean, **{key: soup[key] for key in soup if 'running' in key}})
    assert ', BatchNorm refreshed. Its score' in output and deploy['score'] > max(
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


def test_an_export_has_the_best_file_s_weights_and_nothing_of_mmavg(swa, tmp_path):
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


def test_an_export_of_a_stock_ema_run_has_the_average_that_was_scored(swa, tmp_path):
    runner = swa.train(hook=None, epochs=2, custom_hooks=[dict(type='EMAHook', momentum=0.2)])
    exported = export(swa.folder, tmp_path / 'model.pth')
    tested = swa.runner(hook=None, load_from=exported.path, folder=tmp_path / 'test').test()
    assert tested == {'toy/mAP': exported.score} == runner.recorder.metrics[-1]
    assert differs(averaged(exported.path)['state_dict'], runner.recorder.states[8])


def test_an_export_says_where_it_came_from_and_resumes_nothing(swa, tmp_path):
    cfg = swa.config(epochs=2, val_evaluator=scripted([1, 2], [9, 8]))
    config = saved(cfg, tmp_path / 'config.py')
    config.write_text(config.read_text() + "custom_imports = dict(imports='mmavg')\n")
    mmavg('train', config, '--resume')
    meta = averaged(export(swa.folder, tmp_path / 'model.pth').path)['meta']
    origin = dict(source='swa_best.pth', method='mean of 1 sample', key='toy/mAP', score=9)
    assert meta['mmavg_export'] == origin
    assert 'mmavg' not in meta['cfg'] and not {'resume', 'work_dir'} & set(
        parse_settings(meta['cfg'])
    )


def test_keys_of_a_compiled_model_are_those_of_the_model(tmp_path):
    states = [Toy().state_dict(), Toy().state_dict()]
    states[1]['head.bias'] += 1
    meta = dict(epoch=1, torch=torch.__version__)  # That is no plain string.
    compiled = {f'_orig_mod.{key}': value for key, value in states[0].items()}
    for name, weights in (('a.pth', compiled), ('b.pth', states[1])):
        torch.save(dict(state_dict=weights, meta=meta), tmp_path / name)
    export(tmp_path / 'a.pth', tmp_path / 'model.pth')
    assert_same(averaged(tmp_path / 'model.pth')['state_dict'], states[0])
    average(tmp_path / 'a.pth', tmp_path / 'b.pth', out=tmp_path / 'mean.pth')
    assert_close(
        averaged(tmp_path / 'mean.pth')['state_dict'], reference.combine(states, [0.5] * 2)
    )


def test_the_file_that_is_flushed_is_the_one_that_is_shipped(swa, tmp_path, monkeypatch):
    pytest.importorskip('safetensors')
    swa.train(epochs=1)
    flushed = []
    monkeypatch.setattr(os, 'fsync', lambda descriptor: flushed.append(os.fstat(descriptor)))
    export(swa.folder, out := tmp_path / 'model.safetensors')
    assert [(each.st_ino, each.st_size) for each in flushed] == [
        (out.stat().st_ino, out.stat().st_size)
    ]


def test_a_folder_stands_for_its_best_file_by_the_asked_key(swa, config):
    rows = [dict(mAP=9, recall=1), dict(mAP=1, recall=9)]
    swa.train(hook=None, epochs=2, val_evaluator__script=rows)
    options = {'val_evaluator.script': rows}
    result = compare(config, swa.checkpoint(1), swa.folder, metric='recall', cfg_options=options)
    assert f'B: {swa.checkpoint(2)}' in str(result) and result.key == 'toy/recall'


def test_checkpoints_without_their_frozen_weights_are_scored(swa, config, tmp_path, monkeypatch):
    build = Toy.__init__

    def frozen(self):
        build(self)
        self.stem.requires_grad_(False)

    monkeypatch.setattr(Toy, '__init__', frozen)
    scores = [each['toy/mAP'] for each in swa.train(hook=None, epochs=2).recorder.metrics]
    for path in map(swa.checkpoint, (1, 2)):
        checkpoint = load(path)
        del checkpoint['state_dict']['stem.weight'], checkpoint['state_dict']['stem.bias']
        torch.save(checkpoint, path)
    assert compare(config, swa.checkpoint(1), swa.checkpoint(2)).scores == scores
    assert search(config, swa.folder, budget=1).winner['val'] == {'toy/mAP': scores[1]}


def test_a_throwaway_folder_is_deleted_with_its_log_closed(swa, config, monkeypatch):
    swa.train(epochs=2)
    remove, still_open = shutil.rmtree, []

    def as_on_windows(folder, **options):
        streams = (getattr(each(), 'stream', None) for each in logging._handlerList)
        still_open.append([s for s in streams if str(getattr(s, 'name', '')).startswith(folder)])
        remove(folder, **options)

    with monkeypatch.context() as patch:
        patch.setattr(shutil, 'rmtree', as_on_windows)
        compare(config, swa.checkpoint(1), swa.checkpoint(2))
    assert still_open and not any(still_open)


def test_unusual_files_and_values_give_one_line(swa, config, tmp_path, capsys):
    swa.train(epochs=2)
    wide, last, out = tmp_path / 'wide.py', swa.checkpoint(2), ('-o', tmp_path / 'out.pth')
    wide.write_text(config.read_text(), encoding='utf-16')
    cases = [
        ('sigma', 'average', swa.folder, '--sigma-rel', '1e-300', *out),
        ('--draws', 'compare', config, last, last, '--draws', 10**9),
        ('wide.py', 'test', wide, last),
    ]
    if torch.__version__ >= '2.3':
        torch.save({'weight': torch.zeros(2).to(torch.float8_e4m3fn)}, tmp_path / 'small.pth')
        cases.append(('is quantised', 'average', tmp_path / 'small.pth', last, *out))
    for words, *command in cases:
        line = error_of(capsys, *command)
        assert words in line and '\\x' not in line


def test_runs_with_other_inputs_are_not_scored_under_one_config(tmp_path, config, capsys):
    folders = [tmp_path / 'small', tmp_path / 'large']
    for folder, size in zip(folders, (64, 128)):
        folder.mkdir()
        dataset = dict(pipeline=[dict(type='Resize', scale=(size, size))])
        meta = dict(epoch=1, iter=4, cfg=f'val_dataloader = {dict(dataset=dataset)!r}\n')
        torch.save(dict(state_dict=Toy().state_dict(), meta=meta), folder / 'epoch_1.pth')
    for command in (
        ('compare', config, *folders),
        ('search', config, *folders, '--out-dir', tmp_path / 'soup'),
    ):
        assert 'different validation pipelines' in error_of(capsys, *command)
        assert 'different validation pipelines' in printed(capsys, *command, '--allow-mismatch')


def test_a_soup_that_one_run_wins_names_that_run(tmp_path, config, capsys):
    runs = [offset_run(tmp_path / str(offset), offset) for offset in (9, 0)]
    command = ('search', config, *(run.folder for run in runs), '--out-dir', tmp_path / 'soup')
    last = printed(capsys, *command).splitlines()[-1]
    assert str(runs[1].checkpoint(1)) in last and str(runs[0].folder) not in last
    assert as_json(capsys, 'report', tmp_path / 'soup')['deploy']['weights'] == 'raw'
