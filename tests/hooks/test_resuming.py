"""Nothing is lost."""

import shutil

import pytest
import torch
from support import FIXTURES
from support.reference import assert_close, assert_same
from support.runs import Case, averaged, build, interrupt, load, log_text, toy_config
from support.toy import At, scripted

WARM_UP = dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=14)


@pytest.mark.parametrize('kind, loop', [('swa', 'epoch'), ('lawa', 'iter'), ('ema', 'epoch')])
@pytest.mark.parametrize(
    'stage, iteration',
    [
        ('after_train_iter', 6),  # Before begin.
        ('after_train_iter', 14),  # In warm-up, with the window part full.
        ('after_train_iter', 22),
        ('before_val', 16),  # Between a checkpoint and its validation.
        ('before_val', 24),
    ],
)
def test_a_resumed_run_ends_with_the_same_average(every_case, tmp_path, stage, iteration):
    case = every_case
    settings = dict(hook=dict(begin=2), param_scheduler=WARM_UP)
    whole = Case(case.kind, case.loop, tmp_path / 'whole')
    whole.train(**settings)
    interrupt(case, stage, iteration, **settings)
    runner = case.train(resume=True, **settings)
    ours, theirs = averaged(case.file(6)), averaged(whole.file(6))
    assert_same(ours['state_dict'], theirs['state_dict'])
    for key in ('n_averaged', 'sampled', 'metrics'):
        assert ours['meta']['mmavg'][key] == theirs['meta']['mmavg'][key]
    assert 'new one starts' not in log_text(runner)


def test_resume_can_be_called_before_train(every_case):
    case = every_case
    states = interrupt(case, 'after_train_iter', 14).recorder.states
    runner = case.runner()
    runner.resume(str(case.checkpoint(3)))
    runner.train()
    expected = case.expected({**states, **runner.recorder.states})
    assert_close(averaged(case.file(6))['state_dict'], expected)


def scores(*values):
    return scripted([0.0] * len(values), values)


@pytest.mark.parametrize('moved', [False, True])
def test_a_worse_score_after_a_resume_leaves_the_best_file(case, tmp_path, moved):
    interrupt(case, 'after_train_iter', 14, val_evaluator=scores(0.1, 0.2, 0.9))
    before = case.best.read_bytes()
    if moved:
        case.folder = case.folder.rename(tmp_path / 'moved')
    runner = case.train(resume=True, val_evaluator=scores(0.3, 0.4, 0.5))
    assert min(runner.recorder.states) == 13
    assert case.best.read_bytes() == before
    assert f'Use {case.best}: ' in log_text(runner)


def test_a_resume_into_another_work_dir_leaves_the_first_whole(case, tmp_path):
    settings = dict(
        hook=dict(max_keep_ckpts=1),
        default_hooks__checkpoint__save_best='toy/mAP',
        default_hooks__checkpoint__max_keep_ckpts=1,
    )
    interrupt(case, 'after_train_iter', 14, val_evaluator__script=range(6), **settings)
    before = {path: path.read_bytes() for path in case.folder.glob('*.pth')}
    case.train(
        folder=tmp_path / 'second',
        resume=True,
        load_from=str(case.checkpoint(3)),
        val_evaluator__script=range(10, 16),
        **settings,
    )
    assert {path: path.read_bytes() for path in case.folder.glob('*.pth')} == before
    info = averaged(tmp_path / 'second/swa_best.pth')['meta']['mmavg']
    assert info['n_averaged'] == len(case.sampled())


def test_a_checkpoint_without_an_average_starts_one_with_a_warning(case):
    case.train(hook=None, epochs=3)
    runner = case.train(resume=True)
    assert 'has no average' in log_text(runner)
    expected = case.expected(runner.recorder.states, begin=3)
    assert_close(averaged(case.file(6))['state_dict'], expected)


@pytest.mark.parametrize(
    'change, message',
    [
        (dict(hook=dict(k=4)), 'latest 3 samples.*latest 4 samples'),
        (dict(hook=None, default_hooks__swa=dict(type='mmavg.EMAHook')), 'latest 3 samples.*EMA'),
        (dict(model__outputs=2), 'head.weight has shape'),
    ],
)
def test_an_average_that_cannot_go_on_is_refused_with_the_difference(
    loop, tmp_path, change, message
):
    case = Case('lawa', loop, tmp_path)
    case.train(epochs=3)
    with pytest.raises(ValueError, match=message):
        case.train(resume=True, **change)


def test_an_averaged_file_is_never_resumed(case):
    case.train(epochs=3)
    with pytest.raises(ValueError, match='load_from'):
        case.train(resume=True, load_from=str(case.best))
    (case.folder / 'last_checkpoint').unlink()
    case.checkpoint(3).unlink()
    assert min(case.train(resume=True).recorder.states) == 9


def test_an_averaged_file_is_scored_under_a_config_that_says_resume(case):
    case.train(epochs=2)
    tested = case.runner(resume=True, load_from=str(case.best)).test()
    assert tested == averaged(case.best)['meta']['mmavg']['metrics']


def test_a_truncated_checkpoint_gives_way_to_the_newest_readable_one(case):
    states = case.train(epochs=4).recorder.states
    case.checkpoint(4).write_bytes(case.checkpoint(4).read_bytes()[:2000])
    runner = case.train(resume=True)
    assert 'truncated' in log_text(runner) and min(runner.recorder.states) == 13
    expected = case.expected({**states, **runner.recorder.states})
    assert_close(averaged(case.file(6))['state_dict'], expected)


def test_a_stock_ema_run_goes_on_from_its_raw_weights(case, tmp_path):
    whole = case.train(folder=tmp_path / 'whole', hook=None).recorder.states
    case.train(hook=None, epochs=3, custom_hooks=[dict(type='EMAHook', momentum=0.2)])
    assert_same(case.train(resume=True).recorder.states[24], whole[24])


def test_a_newer_format_is_refused(case):
    case.train(epochs=2)
    checkpoint, file = load(case.checkpoint(2)), averaged(case.best)
    checkpoint['mmavg']['swa_']['format'] = file['meta']['mmavg']['format'] = 99
    torch.save(checkpoint, case.checkpoint(2))
    torch.save(file, case.best)
    with pytest.raises(ValueError, match='format 99.*Upgrade mmavg'):
        case.train(resume=True)
    with pytest.raises(ValueError, match='format 99.*Upgrade mmavg'):
        case.runner(load_from=str(case.best)).test()


def test_format_1_checkpoints_from_the_classic_stack_resume(kind, tmp_path):
    case = Case(kind, 'epoch', tmp_path / 'run')
    case.folder.mkdir()
    shutil.copy(FIXTURES / f'format_1/{kind}_epoch_4.pth', case.checkpoint(4))
    assert min(case.train(resume=True).recorder.states) == 17
    states = case.train(folder=tmp_path / 'whole', hook=None).recorder.states
    file = averaged(case.file(6))
    assert file['meta']['mmavg']['n_averaged'] == len(case.sampled())
    assert_close(file['state_dict'], case.expected(states), tolerance=1e-4)


def test_a_format_1_averaged_file_gives_its_stored_score(tmp_path):
    path = FIXTURES / 'format_1/swa_best.pth'
    meta = averaged(path)['meta']
    assert (meta['mmavg']['format'], meta['dataset_meta']['classes']) == (1, ('point',))
    tested = build(toy_config(tmp_path, load_from=str(path))).test()
    assert tested == pytest.approx(meta['mmavg']['metrics'])


def test_a_second_train_on_one_runner_keeps_the_average(swa):
    halt = At('after_train_iter', lambda r: setattr(r.train_loop, 'stop_training', True), 12)
    runner = swa.train(halt)
    runner.train_loop.stop_training = False
    runner.model.init_weights = lambda: None
    runner.train()
    assert_close(averaged(swa.file(6))['state_dict'], swa.expected(runner.recorder.states))


def _approx(value):
    """pytest.approx compares nested values exactly, and CPUs round scores differently."""
    if isinstance(value, dict):
        return {key: _approx(each) for key, each in value.items()}
    return pytest.approx(value, rel=1e-4) if isinstance(value, float) else value


def test_checkpoints_keep_every_field_of_format_1(swa):
    swa.train(epochs=4)
    ours, released = load(swa.checkpoint(4)), load(FIXTURES / 'format_1/swa_epoch_4.pth')
    for name in released['mmavg']['swa_'].keys() - {'average', 'run_id', 'plain_best', 'published'}:
        assert ours['mmavg']['swa_'][name] == _approx(released['mmavg']['swa_'][name])
    released = averaged(FIXTURES / 'format_1/swa_best.pth')
    keys = released['meta']['mmavg'].keys() - {'plain_best'}
    assert averaged(swa.best)['meta']['mmavg'].keys() == keys
