import pytest
from support.commands import error_of, mmavg
from support.runs import loader
from support.toy import At, Stop, scripted, stop

from mmavg.record.importer import load_record
from mmavg.record.state import learning_rates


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
        evaluator = scripted([0.1, 0.2, 0.8, 0.8], [0.3, 0.4, 0.1, 0.1])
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
    assert f'Deploy: {case.best}' in capsys.readouterr().out.rpartition('validations')[2]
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
    assert f'Deploy: {swa.checkpoint(1)}' in capsys.readouterr().out


def test_metric_keys_stay_text_in_the_plot(swa, tmp_path):
    swa.train(hook=dict(prefix='_x_'), val_evaluator__script=[{r'$\bad$ <b>mAP': 1}] * 12)
    mmavg('report', swa.folder, '-o', tmp_path / 'plot.svg')
    picture = (tmp_path / 'plot.svg').read_text()
    assert (
        '_x_ mean of 6 samples' in picture
        and 'Deploy: _x_best.pth' in picture
        and r'$\bad$ &lt;b&gt;mAP' in picture
    )


def test_a_bad_request_gives_one_line(swa, capsys):
    assert 'does not exist' in error_of(capsys, 'report', swa.folder)
    swa.train(epochs=1)
    assert 'keys are: toy/mAP.' in error_of(capsys, 'report', swa.folder, '--metric', 'AP')
    assert '.png' in error_of(capsys, 'report', swa.folder, '-o', 'plot.doc')
