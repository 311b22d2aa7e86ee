"""A file is a run's only on evidence, and only scores of the same thing compete."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from mmengine.registry import DATASETS
from support.commands import error_of, mmavg, saved
from support.reference import assert_same
from support.runs import Case, averaged, deployed, interrupt, load, loader, log_text, toy_config
from support.toy import Points, Toy, scripted

from mmavg import average, build_runner, export, report, search
from mmavg.workdir.validation_id import setup_of

NO_VALIDATION = dict(val_cfg=None, val_dataloader=None, val_evaluator=None)


@pytest.fixture
def stock(swa):
    """A run of MMEngine alone, with its dumped config."""
    return lambda **settings: build_runner(swa.config(hook=None, **settings)).train()


def test_an_export_in_the_folder_is_no_candidate_and_no_series(swa, stock, tmp_path):
    stock(val_evaluator__script=[1, 9, 2, 3, 5, 4], default_hooks__checkpoint__max_keep_ckpts=3)
    export(swa.checkpoint(6), swa.folder / 'model_v2.pth')
    export(swa.checkpoint(6), swa.folder / 'epoch_2.pth')
    assert report(swa.folder).deploy.path == str(swa.checkpoint(5))
    sources = average(swa.folder, last=3, out=tmp_path / 'mean.pth').sources
    assert sources == [str(swa.checkpoint(epoch)) for epoch in (4, 5, 6)]


@pytest.mark.parametrize('name', ['resnet50.pth', 'swin_tiny_patch4_window7_224.pth'])
def test_a_backbone_in_the_folder_is_never_shipped(swa, stock, tmp_path, name):
    stock(epochs=2, **NO_VALIDATION)
    torch.save(Toy().state_dict(), swa.folder / name)
    assert export(swa.folder, tmp_path / 'model.pth').source == str(swa.checkpoint(2))


def test_a_best_file_named_by_iteration_gets_its_epoch_s_score(swa, stock):
    saver = dict(type='CheckpointHook', by_epoch=False, interval=24, save_best='toy/mDice')
    rows = [{'mDice': score} for score in (1, 2, 9, 3, 4, 5)]
    stock(val_evaluator__script=rows, default_hooks__checkpoint=dict(saver, rule='greater'))
    deploy = report(swa.folder).deploy
    assert (deploy.path, deploy.score) == (str(swa.folder / 'best_toy_mDice_iter_12.pth'), 9)


def test_a_renamed_log_folder_keeps_its_place_in_time(swa, stock):
    stock(epochs=2, val_evaluator__script=[8, 9])
    (first,) = filter(Path.is_dir, swa.folder.iterdir())
    first.rename(swa.folder / 'first_try')
    stock(epochs=2, val_evaluator__script=[2, 1])
    deploy = report(swa.folder).deploy
    assert (deploy.path, deploy.score) == (str(swa.checkpoint(1)), 2)


def test_a_copy_never_reads_its_original(swa, tmp_path):
    swa.train(epochs=3)
    copy = shutil.copytree(swa.folder, tmp_path / 'copy')
    (copy / 'epoch_3.pth').unlink()
    sources = average(copy, last=2, out=tmp_path / 'mean.pth').sources
    assert sources == [str(copy / f'epoch_{epoch}.pth') for epoch in (1, 2)]


@pytest.mark.parametrize('encoding', ['gbk', 'cp1252'])
def test_a_pointer_from_windows_leads_to_the_folder_s_own_files(swa, tmp_path, encoding):
    swa.train(epochs=2)
    (swa.folder / 'last_checkpoint').write_bytes('D:\\é\\run\\epoch_2.pth'.encode(encoding))
    assert average(swa.folder, last=2, out=tmp_path / 'mean.pth').n_averaged == 2
    assert min(swa.train(epochs=3, resume=True).recorder.states) == 9


def test_a_start_that_dies_early_leaves_the_finished_run_s_best_file(swa):
    swa.train(epochs=2)
    before = report(swa.folder).deploy
    interrupt(swa, 'after_train_iter', 2, model__outputs=2)
    found = report(swa.folder)
    assert (found.deploy, found.status) == (before, 'stopped') and 'earlier one' in str(found)


def test_a_resume_with_other_validation_data_starts_the_ranking_anew(case):
    case.train(epochs=2, val_evaluator=scripted([0.8, 0.8], [0.9, 0.9]))
    other = dict(val_dataloader=loader(seed=7), val_evaluator=scripted([0.2], [0.3]))
    runner = case.train(epochs=3, resume=True, **other)
    assert deployed(runner) == case.best and report(case.folder).deploy.score == 0.3
    assert averaged(case.best)['meta']['mmavg']['step'] == case.step(3)
    assert 'Left out, since they were scored with other validation data' in log_text(runner)


@DATASETS.register_module()
class Annotated(Points):
    def __init__(self, ann_file):
        super().__init__(8, json.loads(Path(ann_file).read_text()))


@pytest.mark.parametrize('change, is_the_same', [('edited', False), ('moved', True)])
def test_annotations_count_by_their_content(swa, tmp_path, change, is_the_same):
    def train(path, content, score):
        path.write_text(content)
        data = dict(loader(), dataset=dict(type='Annotated', ann_file=str(path)))
        cfg = swa.config(epochs=1, val_dataloader=data, val_evaluator=scripted([0], [score]))
        mmavg('train', saved(cfg, tmp_path / 'config.py'))

    train(tmp_path / 'val.json', '1', 0.9)
    second = (tmp_path / 'val.json', '2') if change == 'edited' else (tmp_path / 'moved.json', '1')
    train(*second, 0.3)
    found = report(swa.folder)
    assert found.deploy.score == 0.3 and ('An earlier run' in str(found)) == is_the_same


def shuffled(value, draw):
    if isinstance(value, dict):
        items = draw.sample(sorted(value.items()), len(value))
        return {key: shuffled(item, draw) for key, item in items}
    return tuple(shuffled(item, draw) for item in value) if isinstance(value, list) else value


@pytest.mark.parametrize('seed', range(3))
def test_a_validation_id_is_what_is_measured_and_not_how_it_is_written(seed):
    data = dict(batch_size=2, dataset=dict(type='Coco', pipeline=[dict(type='Resize', scale=8)]))
    metric = dict(type='CocoMetric', metric=['bbox'])
    model = dict(type='Net', norm=dict(type='BN'), test_cfg=dict(score_thr=0.05, top=100))
    validation_id = setup_of(data, metric, model).validation_id
    alike = (
        dict(data, batch_size=8, num_workers=4),
        [dict(metric, outfile_prefix='dump', classwise=True)],
        dict(model, norm=dict(type='SyncBN'), train_cfg=dict(a=1), init_cfg=dict(b=2)),
    )
    draw = random.Random(seed)
    assert setup_of(*(shuffled(each, draw) for each in alike)).validation_id == validation_id
    for other in (
        (dict(dataset=dict(data['dataset'], indices=4)), metric, model),
        (data, dict(metric, iou_thrs=[0.5]), model),
        (data, metric, dict(model, test_cfg=dict(score_thr=0.3, top=100))),
    ):
        assert setup_of(*other).validation_id != validation_id


def test_a_second_soup_on_other_data_is_its_folder_s_best_file(tmp_path):
    runs = [Case('swa', 'epoch', tmp_path / str(epochs)) for epochs in (1, 2)]
    for run in runs:
        run.train(epochs=int(run.folder.name))
    for seed in (1, 0, 5):
        cfg = toy_config(tmp_path, val_dataloader=loader(seed=seed))
        result = search(cfg, *(run.folder for run in runs), out_dir=tmp_path / 'soup', budget=3)
        exported = export(tmp_path / 'soup', tmp_path / f'{seed}.pth')
        assert (
            exported.source == str(tmp_path / 'soup' / result.winner['file']) == result.deploy.path
        )
        assert exported.score == result.winner['val']['toy/mAP']


def test_minus_one_is_no_score(swa):
    rows = [{'bbox_mAP': -1, 'bbox_mAP_50': score} for score in (2, 1, 3, 9)]
    runner = swa.train(epochs=2, val_evaluator__script=rows)
    assert deployed(runner) == swa.checkpoint(2) and report(swa.folder).key == 'toy/bbox_mAP_50'
    assert 'toy/bbox_mAP is -1 or NaN' in log_text(runner)


def test_a_kill_in_the_best_epoch_s_validation_loses_no_raw_weights(swa):
    saver = dict(type='CheckpointHook', interval=1, save_best='toy/mAP', max_keep_ckpts=1)
    settings = dict(epochs=4, default_hooks__checkpoint=saver)
    first = interrupt(swa, 'before_val', 8, val_evaluator=scripted([1], [0]), **settings)
    runner = swa.train(resume=True, val_evaluator=scripted([9, 2, 3], [0] * 3), **settings)
    assert_same(load(deployed(runner))['state_dict'], first.recorder.states[8])


def test_a_resume_before_the_first_checkpoint_starts_anew_and_keeps_the_best(swa):
    settings = dict(epochs=4, default_hooks__checkpoint__interval=4)
    first = interrupt(swa, 'after_train_iter', 6, val_evaluator=scripted([9], [1]), **settings)
    runner = swa.train(resume=True, val_evaluator=scripted([2] * 4, [3] * 4), **settings)
    (kept,) = swa.folder.glob('set_aside/*/raw_best.pth')
    assert min(runner.recorder.states) == 1 and f'9.0000, in {kept}' in log_text(runner)
    assert_same(load(kept)['state_dict'], first.recorder.states[4])


def test_a_forgotten_resume_keeps_the_best_raw_file_that_an_average_had_beaten(swa):
    settings = dict(epochs=2, default_hooks__checkpoint__save_best='toy/mAP')
    first = swa.train(val_evaluator=scripted([8, 1], [9, 1]), **settings)
    swa.train(val_evaluator=scripted([2, 1], [3, 1]), optim_wrapper__optimizer__lr=0.3, **settings)
    kept = list(swa.folder.glob('set_aside/*/*epoch_1.pth'))
    assert kept
    for path in kept:
        assert_same(load(path)['state_dict'], first.recorder.states[4])


def test_a_resume_without_the_flag_goes_on_averaging(auto, tmp_path):
    for epochs, flag in ((2, '--average'), (3, '--resume')):
        mmavg('train', saved(auto.config(hook=None, epochs=epochs), tmp_path / 'config.py'), flag)
    assert averaged(auto.file(3))['meta']['mmavg']['sampled'] == [1, 12]


def test_no_damaged_row_is_worse_than_no_record(swa):
    swa.train(epochs=2, val_evaluator=scripted([1, 3], [4, 2]))
    path = swa.folder / 'mmavg_record.jsonl'
    expected, rows = report(swa.folder).deploy, list(map(json.loads, path.read_text().splitlines()))
    for index, row in enumerate(rows):
        for damaged in (
            json.dumps(row)[:-9],
            json.dumps({key: value for key, value in row.items() if key != 'step'}),
            json.dumps({**row, 'step': 'two', 'metrics': {'toy/mAP': 'high'}}),
            json.dumps({**row, 'metrics': {'toy/mAP': 'high'}, 'time': 'now'}),
        ):
            lines = [damaged if n == index else json.dumps(each) for n, each in enumerate(rows)]
            path.write_text('\n'.join(lines))
            assert report(swa.folder).deploy == expected, damaged


@pytest.mark.parametrize('template', ['swa_model_{}.pth', 'swa_best.pth', 'raw_best.pth'])
def test_checkpoints_named_like_our_files_are_refused(swa, tmp_path, capsys, template):
    cfg = swa.config(default_hooks__checkpoint__filename_tmpl=template)
    assert 'filename_tmpl' in error_of(capsys, 'train', saved(cfg, tmp_path / 'config.py'))
    assert not list(swa.folder.glob('*.pth'))


def test_a_longer_resume_keeps_the_best_weights_of_the_checkpoint_that_it_prunes(swa):
    saver = dict(default_hooks__checkpoint__max_keep_ckpts=1)
    first = swa.train(epochs=2, val_evaluator=scripted([1, 9], [0, 0]), **saver)
    assert deployed(first) == swa.checkpoint(2) and not (swa.folder / 'raw_best.pth').exists()
    runner = swa.train(epochs=3, resume=True, val_evaluator=scripted([2], [0]), **saver)
    assert_same(load(deployed(runner))['state_dict'], first.recorder.states[8])
