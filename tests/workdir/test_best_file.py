"""The closing table and the commands name the best file that exists, by the right key."""

import json
import shutil

import pytest
from support import FIXTURES
from support.commands import as_json, error_of, mmavg, printed, saved
from support.reference import assert_same
from support.runs import Case, averaged, deployed, interrupt, log_text, toy_config
from support.toy import scripted

from mmavg.workdir.metrics import choose_criterion


@pytest.fixture(params=['recorded', 'imported'])
def report(request, capsys):
    """`report --json`, from the record or from the logs and checkpoints alone."""

    def run(folder, *options):
        if request.param == 'imported':
            (folder / 'mmavg_record.jsonl').unlink(missing_ok=True)
        return as_json(capsys, 'report', folder, *options)

    return run


def test_the_best_raw_weights_outlive_their_checkpoint_and_beat_a_worse_average(case, report):
    evaluator = scripted([0.1, 0.9, 0.2, 0.3, 0.507, 0.4], [0.497] * 6)
    runner = case.train(val_evaluator=evaluator, default_hooks__checkpoint__max_keep_ckpts=2)
    assert deployed(runner) == case.folder / 'raw_best.pth'
    assert_same(averaged(deployed(runner))['state_dict'], runner.recorder.states[8])
    assert report(case.folder)['deploy']['score'] == 0.9
    deployed(runner).unlink()
    found = report(case.folder)
    deploy = dict(path=str(case.checkpoint(5)), score=0.507, weights='raw', step=case.step(5))
    assert (found['key'], found['rule'], found['deploy']) == ('toy/mAP', 'greater', deploy)
    assert [row['score'] for row in found['validations'][:3]] == [0.1, 0.497, 0.9]


def test_a_deleted_or_damaged_file_is_never_named(swa, report, tmp_path):
    swa.train(epochs=3, val_evaluator=scripted([0.8, 0.7, 0.6], [0.1, 0.5, 0.1]))
    swa.folder = swa.folder.rename(tmp_path / 'moved')
    swa.checkpoint(1).unlink()
    swa.checkpoint(2).write_bytes(swa.checkpoint(2).read_bytes()[:-99])
    assert report(swa.folder)['deploy']['path'] == str(swa.checkpoint(3))
    for path in swa.folder.glob('*.pth'):
        path.unlink()
    assert report(swa.folder)['deploy'] is None


def test_a_validation_that_a_kill_cut_short_is_made_up_for(case, capsys):
    settings = dict(epochs=3, val_evaluator=scripted([0.1, 0.2], [0.3, 0.5]))
    interrupt(case, 'before_val', 12, **settings)
    runner = case.train(epochs=3, resume=True, val_evaluator=scripted([0.9], [0.6]))
    deploy = as_json(capsys, 'report', case.folder)['deploy']
    assert deployed(runner) == case.checkpoint(3)
    assert (deploy['path'], deploy['score']) == (str(case.checkpoint(3)), 0.9)


def test_a_file_beyond_the_resumed_step_stays_a_candidate(case, report):
    case.train(val_evaluator=scripted([0.1] * 6, [0.2, 0.2, 0.2, 0.2, 0.9, 0.2]))
    resume = dict(resume=True, load_from=str(case.checkpoint(3)))
    assert deployed(case.train(val_evaluator=scripted([0.1] * 3, [0.4] * 3), **resume)) == case.best
    found = report(case.folder)
    assert (found['deploy']['path'], found['deploy']['score']) == (str(case.best), 0.9)
    assert max(row['score'] for row in found['validations']) == 0.4


@pytest.mark.parametrize('setting', ['out_dir', 'filename_tmpl'])
def test_checkpoints_are_found_where_the_run_put_them(swa, report, tmp_path, setting):
    value, best = {
        'out_dir': (str(tmp_path / 'store'), tmp_path / 'store/run/epoch_2.pth'),
        'filename_tmpl': ('r50_e{:03d}_v7.pt', swa.folder / 'r50_e002_v7.pt'),
    }[setting]
    settings = {f'default_hooks__checkpoint__{setting}': value}
    runner = swa.train(epochs=3, val_evaluator=scripted([1, 9, 2], [3] * 3), **settings)
    assert deployed(runner) == best and report(swa.folder)['deploy']['path'] == str(best)
    mmavg('average', swa.folder, '--best', 2, '-o', tmp_path / 'out.pth')
    assert averaged(tmp_path / 'out.pth')['meta']['mmavg']['sampled'] == [2, 3]


@pytest.mark.parametrize(
    'keys, key, rule',
    [
        ('aAcc mIoU mAcc', 'mIoU', 'greater'),
        ('aAcc mDice mAcc', 'mDice', 'greater'),
        ('coco/AP coco/AR', 'coco/AP', 'greater'),
        ('coco/cat_precision coco/bbox_mAP coco/bbox_mAP_50', 'coco/bbox_mAP', 'greater'),
        ('coco_panoptic/PQ coco_panoptic/SQ coco/bbox_mAP', 'coco_panoptic/PQ', 'greater'),
        ('val_loss precision f1', 'f1', 'greater'),
        ('accuracy/top5 accuracy/top1', 'accuracy/top1', 'greater'),
        ('MAE PSNR SSIM', 'PSNR', 'greater'),
        ('FID-Full-50k/fid IS-50k/is', 'FID-Full-50k/fid', 'less'),
        ('NME', 'NME', 'less'),
        (
            'K/Pedestrian_3D_AP11_easy_strict K/Car_3D_AP40_moderate_strict '
            'K/Overall_3D_AP11_moderate K/Overall_3D_AP40_easy K/Overall_3D_AP40_moderate',
            'K/Overall_3D_AP40_moderate',
            'greater',
        ),
        ('dog_recall cat_recall macro_recall', 'macro_recall', 'greater'),
        ('size heatmap_loss', 'heatmap_loss', 'less'),
        ('mape', 'mape', 'less'),
        ('train_loss val_loss', 'val_loss', 'less'),
        ('loss val_loss', 'val_loss', 'less'),
        ('train/accuracy val/loss', 'val/loss', 'less'),
        ('test_acc val_acc', 'val_acc', 'greater'),
        ('val/map_50 val/map_75 val/map val/mar_100', 'val/map', 'greater'),
        ('top1_error', 'top1_error', 'less'),
    ],
)
def test_each_toolbox_s_headline_key_is_known(keys, key, rule):
    criterion = choose_criterion([dict.fromkeys(keys.split(), 0.5)])
    assert (criterion.key, criterion.rule) == (key, rule)


@pytest.mark.parametrize('key', ['heatmap', 'overlap', 'tower', 'neg_loss', 'loss_scale', 'gap'])
def test_a_part_of_a_word_tells_no_direction(key):
    with pytest.raises(ValueError, match=f'Cannot tell whether a greater {key} is better'):
        choose_criterion([{key: 0.5}])


def test_the_config_s_key_and_rule_come_first(swa, report, tmp_path):
    rows = [{'mAP': epoch, 'avg': abs(epoch - 2)} for epoch in (1, 2, 3)]
    cfg = swa.config(hook=None, epochs=3, val_evaluator__script=rows)
    cfg.default_hooks.checkpoint.update(save_best='toy/avg', rule='less')
    mmavg('train', saved(cfg, tmp_path / 'config.py'))
    found = report(swa.folder)
    assert (found['key'], found['rule'], found['deploy']['step']) == ('toy/avg', 'less', 2)
    assert report(swa.folder, '--metric', 'mAP')['deploy']['step'] == 3


def test_a_stock_ema_s_scores_are_called_so_without_its_files(swa, report, tmp_path):
    cfg = swa.config(hook=None, epochs=2, custom_hooks=[dict(type='EMAHook')])
    mmavg('train', saved(cfg, tmp_path / 'config.py'))
    for path in swa.folder.glob('*.pth'):
        path.unlink()
    assert {row['weights'] for row in report(swa.folder)['validations']} == {'stock EMA'}


def test_a_run_without_local_logs_has_a_best_file_only_if_mmavg_trained_it(swa, tmp_path, capsys):
    settings = dict(hook=None, epochs=3, val_evaluator__script=[1, 9, 2])
    mmavg('train', saved(swa.config(**settings), tmp_path / 'config.py'))
    for folder in swa.folder.glob('*/vis_data'):
        shutil.rmtree(folder)
    assert f'Use {swa.checkpoint(2)}: ' in printed(capsys, 'report', swa.folder)
    (swa.folder / 'mmavg_record.jsonl').unlink()
    assert 'scalars.json' in error_of(capsys, 'report', swa.folder)


def test_a_cut_row_costs_only_itself_and_a_newer_record_is_refused(swa, capsys):
    swa.train(epochs=2, val_evaluator=scripted([1, 2], [3, 4]))
    record = swa.folder / 'mmavg_record.jsonl'
    record.write_bytes(record.read_bytes() + b'{"row": "vali\xff')
    swa.train(epochs=3, resume=True, val_evaluator=scripted([5], [6]))
    rows = as_json(capsys, 'report', swa.folder)['validations']
    assert [(row['score'], row['epoch'], row['iteration']) for row in rows[3:]] == [
        (4, 2, 8),
        (5, 3, 12),
        (6, 3, 12),
    ]
    record.write_text(record.read_text(errors='replace').replace('"format": 1', '"format": 99'))
    assert 'Upgrade mmavg' in error_of(capsys, 'report', swa.folder)


@pytest.mark.parametrize('has_logs', [True, False])
def test_a_format_1_work_dir_reports_searches_and_resumes(tmp_path, capsys, has_logs):
    case = Case('swa', 'epoch', tmp_path / 'run')
    ignored = None if has_logs else shutil.ignore_patterns('vis_data')
    shutil.copytree(FIXTURES / 'format_1/work_dir', case.folder, ignore=ignored)
    deploy = as_json(capsys, 'report', case.folder)['deploy']
    assert (deploy['path'], round(deploy['score'], 4)) == (str(case.checkpoint(4)), 0.8108)

    hooks = [case.hook(), Case('ema', 'epoch', None).hook(prefix='ema_')]
    config = saved(toy_config(case.folder, custom_hooks=hooks), tmp_path / 'config.py')
    assert f'Use {deploy["path"]}: ' in printed(
        capsys, 'search', config, case.folder, '--budget', 3
    )
    assert as_json(capsys, 'report', case.folder)['status'] == 'finished'
    # The fixture's own winner is set aside on a CPU that rounds its score down.
    set_aside = set(case.folder.glob('set_aside/*/*'))
    assert {path.name for path in set_aside} <= {'swa_search_best.pth'}
    mmavg('train', config, '--resume')
    assert averaged(case.file(6))['meta']['mmavg']['sampled'] == [1, 6]
    assert set(case.folder.glob('set_aside/*/*')) == set_aside
    steps = {row['step'] for row in as_json(capsys, 'report', case.folder)['validations']}
    assert steps == set(range(1 if has_logs else 4, 7))


def test_a_work_dir_with_a_first_record_reports_exports_searches_and_resumes(tmp_path, capsys):
    case = Case('auto', 'epoch', tmp_path / 'run')
    shutil.copytree(FIXTURES / 'format_1/work_dir_with_record', case.folder)
    found = as_json(capsys, 'report', case.folder)
    deploy = dict(path=str(case.best), score=0.8140102638132212, weights='swa_', step=4)
    assert (found['deploy'], found['status'], found['progress']) == (deploy, 'finished', [4, 4])
    mmavg('export', case.folder, '-o', tmp_path / 'model.pth')
    assert_same(averaged(tmp_path / 'model.pth')['state_dict'], averaged(case.best)['state_dict'])
    config = case.folder / 'toy.py'
    searched = as_json(capsys, 'search', config, case.folder, '--budget', 3)
    assert searched['deploy']['score'] >= deploy['score']
    longer = ('--cfg-options', 'train_cfg.max_epochs=6')
    mmavg('train', config, '--work-dir', case.folder, '--resume', *longer)
    assert averaged(case.file(6))['meta']['mmavg']['sampled'] == [1, 24]
    found = as_json(capsys, 'report', case.folder)
    assert {row['step'] for row in found['validations']} == set(range(1, 7))
    assert found['deploy']['score'] >= deploy['score']


def test_checkpoints_by_iteration_get_the_scores_of_their_epochs(swa):
    saver = dict(default_hooks__checkpoint__by_epoch=False, default_hooks__checkpoint__interval=2)
    runner = swa.train(epochs=3, val_evaluator=scripted([1, 9, 2], [3] * 3), **saver)
    assert deployed(runner) == swa.folder / 'iter_8.pth' and '(raw, epoch 2)' in log_text(runner)


def test_of_equal_scores_the_later_step_wins(swa, report):
    swa.train(epochs=4, val_evaluator=scripted([1, 9, 9, 2], [3] * 4))
    assert report(swa.folder)['deploy']['path'] == str(swa.checkpoint(3))


@pytest.mark.parametrize(
    'raw, average',
    [
        ([0.801] * 2, [0.812, 0.861]),
        ([0.33, 0.35, 0.34, 0.35], [0.33, 0.34, 0.36, 0.33]),
        ([0.9712], [0.9991]),
        ([0.3570], [0.3571]),
    ],
)
def test_any_lead_names_the_average(swa, raw, average):
    runner = swa.train(epochs=len(raw), val_evaluator=scripted(raw, average))
    assert deployed(runner) == swa.best


def test_hooks_a_phase_and_a_search_of_release_0_2_open_whole_and_go_on(tmp_path, capsys):
    released, folder = FIXTURES / 'format_1/release_0_2', tmp_path / 'hooks'
    shutil.copytree(released / 'hooks', folder)
    expected = json.loads((released / 'hooks.json').read_text())
    found = as_json(capsys, 'report', folder)
    for field in ('key', 'status', 'progress', 'validations'):
        assert found[field] == expected[field]
    assert len(found['tests']) == expected['tests'] == 2
    searched = json.loads((folder / 'swa_search.json').read_text())['winner']['val']['toy/mAP']
    best = max(searched, *(row['score'] for row in expected['validations']))
    assert found['deploy']['score'] == best
    averages = set(folder.glob('*_model_*.pth'))
    mmavg('train', folder / 'hooks.py', '--work-dir', folder, '--resume', '--swa', 3)
    assert averaged(folder / 'swa_model_5.pth')['meta']['mmavg']['sampled'] == [3, 5]
    assert averages < set(folder.glob('*_model_*.pth'))
    assert as_json(capsys, 'report', folder)['deploy']['score'] >= best
