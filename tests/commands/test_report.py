import re

import pytest
from support.commands import as_json, error_of, mmavg, printed, saved
from support.runs import NOISY, interrupt, loader, toy_config
from support.toy import At, Stop, scripted, stop

from mmavg import load_config, report
from mmavg.checkpoint import headers
from mmavg.workdir.importer import load_record
from mmavg.workdir.importer.progress import learning_rates
from mmavg.workdir.validation_id import task_of


def curves(case):
    record = load_record(case.folder)
    history = record.history(record.latest)
    scores = (
        {row.step: row.metrics['toy/mAP'] for row in history if row.tag == tag}
        for tag in ('raw', 'swa_')
    )
    return learning_rates(record, record.latest), *scores


def forget_record(case):
    (case.folder / 'mmavg_record.jsonl').unlink()


@pytest.mark.parametrize('imported', [False, True])
def test_a_resumed_run_reads_as_one(case, capsys, imported):
    schedule = dict(param_scheduler=dict(type='ExponentialLR', gamma=0.9, by_epoch=False))
    with pytest.raises(Stop):
        evaluator = scripted([0.1, 0.2, 0.35, 0.35], [0.3, 0.4, 0.1, 0.1])
        case.train(At('after_train_iter', stop, 19), val_evaluator=evaluator, **schedule)
    resume = dict(resume=True, load_from=str(case.checkpoint(2)))
    case.train(val_evaluator=scripted([0.3] * 4, [0.5, 0.7, 0.6, 0.6]), **resume, **schedule)
    if imported:
        forget_record(case)
    log, raw, average = curves(case)
    steps = [case.step(epoch) for epoch in range(1, 7)]
    assert raw == dict(zip(steps, [0.1, 0.2, 0.3, 0.3, 0.3, 0.3]))
    assert average == dict(zip(steps, [0.3, 0.4, 0.5, 0.7, 0.6, 0.6]))
    positions, rates = zip(*log)
    assert positions == tuple(case.step(t / 4) for t in range(2, 25, 2))
    assert rates == pytest.approx([0.1 * 0.9 ** (t - 1) for t in range(2, 25, 2)])

    mmavg('report', case.folder)
    assert f'Use {case.best}: ' in capsys.readouterr().out.rpartition('validations')[2]
    assert (case.folder / 'swa_report.png').read_bytes().startswith(b'\x89PNG')


@pytest.mark.parametrize(
    'settings',
    [
        dict(default_hooks__logger__log_metric_by_epoch=True),
        dict(log_processor__log_with_hierarchy=True),
        dict(log_processor__by_epoch=False),
        dict(log_level='WARNING'),
        dict(default_hooks__logger__log_metric_by_epoch=False),
    ],
    ids=str,
)
def test_other_logger_settings_read_the_same(case, settings):
    case.train(epochs=3, val_evaluator=scripted([1, 2, 3], [4, 5, 6]), **settings)
    forget_record(case)
    log, raw, average = curves(case)
    steps = [case.step(epoch) for epoch in (1, 2, 3)]
    assert (raw, average) == (dict(zip(steps, [1, 2, 3])), dict(zip(steps, [4, 5, 6])))
    assert log[-1] == (steps[-1], 0.1)


def test_a_log_that_was_cut_off_or_saved_on_windows_reads_the_same(swa):
    swa.train()
    forget_record(swa)
    before = curves(swa)
    (path,) = swa.folder.glob('*/vis_data/scalars.json')
    path.write_bytes(
        b'\xef\xbb\xbf' + path.read_bytes().replace(b'\n', b'\r\n') + b'{"lr": 0.\xff\x00'
    )
    assert curves(swa) == before


def test_what_an_earlier_run_scored_on_other_data_is_not_recommended(swa, capsys):
    swa.train(val_evaluator=scripted([0.1] * 6, [0.9] * 6))
    swa.train(hook=None, epochs=2, val_evaluator__script=[0.3, 0.2], val_dataloader=loader(seed=2))
    capsys.readouterr()
    mmavg('report', swa.folder)
    assert f'Use {swa.checkpoint(1)}: ' in capsys.readouterr().out


def test_metric_keys_stay_text_in_the_plot(swa, tmp_path):
    swa.train(hook=dict(prefix='_x_'), val_evaluator__script=[{r'$\bad$ <b>mAP': 1}] * 12)
    mmavg('report', swa.folder, '-o', tmp_path / 'plot.svg')
    picture = (tmp_path / 'plot.svg').read_text()
    assert (
        '_x_ mean of 6 samples' in picture
        and 'Best: epoch_6.pth' in picture
        and r'$\bad$ &lt;b&gt;mAP' in picture
    )


def test_a_bad_request_gives_one_line(swa, capsys):
    assert 'does not exist' in error_of(capsys, 'report', swa.folder)
    swa.train(epochs=1)
    assert 'keys are: toy/mAP.' in error_of(capsys, 'report', swa.folder, '--metric', 'AP')
    assert '.png' in error_of(capsys, 'report', swa.folder, '-o', 'plot.doc')


def test_a_run_in_progress_does_not_look_finished(case):
    seen = []
    look = At('after_train_iter', lambda _: seen.append(report(case.folder)), 18)
    interrupt(case, 'after_train_iter', 19, look)
    seen.append(report(case.folder))
    case.train(resume=True)
    seen.append(report(case.folder))
    assert [each.status for each in seen] == ['running', 'stopped', 'finished']
    stopped_at = 4 if case.loop == 'epoch' else 18
    assert [each.progress[0] for each in seen] == [case.step(4), stopped_at, case.step(6)]
    assert f'Status: stopped, {stopped_at} of {case.step(6)} ' in str(seen[1])


def test_the_final_evaluations_are_listed_and_named_in_the_plot(auto, tmp_path):
    auto.train(**NOISY)
    found = report(auto.folder, out=tmp_path / 'plot.svg')
    closing = [row for row in found.validations if row['closing']]
    assert len(closing) > 2
    for row in closing:
        assert f'{row["method"]}' in (tmp_path / 'plot.svg').read_text()
        assert re.search(rf'\| {row["method"]} +\| {row["score"]:.4f}', str(found))


def test_tests_and_comparisons_stay_with_the_run_and_out_of_its_best_file(swa, tmp_path):
    swa.train(epochs=2)
    before = report(swa.folder).deploy
    config = saved(swa.config(test_evaluator__script=[7, 8]), tmp_path / 'config.py')
    mmavg('test', config, swa.folder)
    mmavg('compare', config, swa.checkpoint(1), swa.file(1), '--split', 'test')
    found = report(swa.folder)
    assert found.deploy == before and '+1.0000 against' in str(found)
    assert [
        (row['path'], row['split'], row['score'], row['difference']) for row in found.tests
    ] == [
        (before.path, 'test', 7, None),
        (str(swa.checkpoint(1)), 'test', 7, -1),
        (str(swa.file(1)), 'test', 8, 1),
    ]
    swa.file(1).unlink()
    assert len(report(swa.folder).tests) == 2


def test_a_read_only_folder_gets_a_note(swa, tmp_path, capsys, monkeypatch):
    swa.train(epochs=2)
    config, opening = saved(swa.config(), tmp_path / 'config.py'), open

    def read_only(path, mode='r', *arguments, **keywords):  # Permissions do not bind root.
        if str(path).startswith(str(swa.folder)) and set(mode) & set('wa+'):
            raise PermissionError(13, 'Read-only file system', str(path))
        return opening(path, mode, *arguments, **keywords)

    monkeypatch.setattr('builtins.open', read_only)
    output = printed(capsys, 'report', swa.folder)
    assert '\nUse ' in output and 'Note: there is no plot' in output
    output = printed(capsys, 'test', config, swa.folder, '--work-dir', tmp_path / 'test')
    assert 'toy/mAP' in output and 'Note: the result is not kept' in output


def test_each_file_of_a_folder_without_a_record_is_opened_once(swa, monkeypatch):
    swa.train()
    forget_record(swa)
    headers._read_header.cache_clear()
    opened, read = [], headers.read_trained
    monkeypatch.setattr(headers, 'read_trained', lambda p, **k: opened.append(p) or read(p, **k))
    report(swa.folder)
    assert sorted(opened) == sorted(swa.folder.glob('*.pth'))


def test_runs_stand_side_by_side_and_other_data_is_marked(tmp_path, capsys):
    runs = {
        'slow': dict(optim_wrapper__optimizer__lr=0.001),
        'fast': {},
        'other': dict(val_dataloader=loader(seed=7)),
    }
    for name, settings in runs.items():
        cfg = toy_config(tmp_path / name, epochs=2, **settings)
        mmavg('train', saved(cfg, tmp_path / 'config.py'))
    folders = [tmp_path / name for name in ('other', 'slow', 'fast')]
    found = as_json(capsys, 'report', *folders)['runs']
    assert [each['path'] for each in found] == list(map(str, folders[::-1]))
    assert [each['deploy'] for each in found] == [
        as_json(capsys, 'report', f)['deploy'] for f in folders[::-1]
    ]
    assert f'* {folders[0]} was scored with other' in printed(capsys, 'report', *folders)


def test_runs_side_by_side_show_no_setting(tmp_path, capsys):
    folders = [tmp_path / token for token in ('a', 'b')]
    for folder in folders:
        cfg = toy_config(folder, epochs=1, hub=f'secret-{folder.name}')
        mmavg('train', saved(cfg, tmp_path / 'config.py'))
    assert 'secret' not in printed(capsys, 'report', *folders)
    assert 'secret' not in printed(capsys, 'report', *folders, '--json')


@pytest.mark.det
def test_stock_detectors_on_one_validation_file_compare():
    names = (
        'rtmdet/rtmdet_tiny_8xb32-300e_coco.py',
        'faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py',
        'mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py',
    )
    first, *others = (load_config(f'mmdet::{name}') for name in names)
    task = task_of(first.val_dataloader, first.val_evaluator)
    for other in others:
        assert task.differences(task_of(other.val_dataloader, other.val_evaluator)) == []
    stricter = dict(first.val_evaluator, iou_thrs=[0.75])
    assert task.differences(task_of(first.val_dataloader, stricter)) == ['another evaluator']


def test_an_evaluator_s_further_keys_do_not_keep_runs_apart(tmp_path):
    for name, prefix in (('a', {}), ('b', dict(val_evaluator__prefix='toy'))):
        cfg = toy_config(tmp_path / name, epochs=1, **prefix)
        mmavg('train', saved(cfg, tmp_path / 'config.py'))
    found = report(tmp_path / 'a', tmp_path / 'b')
    assert [each['measures_otherwise'] for each in found.runs] == [None, None]


def test_the_plot_has_the_learning_rate_that_auto_scale_lr_gave(swa, tmp_path):
    groups = dict(custom_keys=dict(stem=dict(lr_mult=0.25)), bypass_duplicate=True)
    cfg = swa.config(
        epochs=1, optim_wrapper__paramwise_cfg=groups, auto_scale_lr=dict(base_batch_size=8)
    )
    mmavg('train', saved(cfg, tmp_path / 'config.py'), '--auto-scale-lr')
    assert {rate for _, rate in curves(swa)[0]} == {0.05}


def test_a_lead_of_three_points_shows_in_the_plot(swa, tmp_path, monkeypatch):
    raw = [0.0, 0.3, 0.7, 0.8, 0.79, 0.81]
    swa.train(val_evaluator=scripted(raw, [each + 0.03 for each in raw]))
    figures = []
    monkeypatch.setattr('matplotlib.figure.Figure.savefig', lambda it, *_, **__: figures.append(it))
    report(swa.folder, out=tmp_path / 'plot.png')
    low, high = figures[0].axes[0].get_ylim()
    assert low < 0.79 and high > 0.84 and 0.03 / (high - low) > 0.25


def test_a_report_gives_facts_and_ends_with_the_best_file(swa, capsys):
    interrupt(swa, 'after_train_iter', 18, val_evaluator=scripted([0.3] * 6, [0.4] * 6))
    lines = printed(capsys, 'report', swa.folder).splitlines()
    assert lines[0] == 'Status: stopped, 4 of 6 epochs. Train with --resume to finish it.'
    assert lines[-2:] == [
        f'Plot: {swa.folder}/swa_report.png',
        f'Use {swa.best}: toy/mAP 0.4000 (SWA, epoch 1), +0.1000 against the best raw weights '
        '(epoch 4).',
    ]
