"""The best file, the other files and the closing table."""

import errno
import os

import numpy as np
import pytest
import torch
from support.reference import assert_close, assert_same
from support.runs import averaged, load, log_text, logged_validations
from support.toy import At, scripted


def best_step(case):
    return averaged(case.best)['meta']['mmavg']['step']


@pytest.mark.parametrize('rule, epoch', [(None, 2), ('less', 5)])
def test_the_best_file_follows_the_average_s_own_score(case, rule, epoch):
    evaluator = scripted(range(6), [0.2, 0.7, 0.7, np.nan, 0.1, 0.3])
    case.train(hook=dict(eval_hook=dict(rule=rule)), val_evaluator=evaluator)
    assert best_step(case) == case.step(epoch)
    assert_same(averaged(case.best)['state_dict'], averaged(case.file(epoch))['state_dict'])


@pytest.mark.parametrize(
    'ours, theirs, epoch',
    [('auto', None, 2), ('auto', 'auto', 2), ('auto', 'toy/acc', 3), ('toy/acc', None, 3)],
)
def test_save_best_follows_checkpoint_hook_or_else_map(swa, ours, theirs, epoch):
    rows = [
        {'cat_precision': float(e == 1), 'bbox_mAP': float(e == 2), 'acc': float(e == 3)}
        for e in (1, 2, 3)
    ]
    swa.train(
        hook=dict(eval_hook=dict(save_best=ours)),
        epochs=3,
        val_evaluator=scripted(rows, rows),
        default_hooks__checkpoint__save_best=theirs,
    )
    assert best_step(swa) == swa.step(epoch)


def test_empty_and_non_scalar_metrics_cost_a_warning_at_most(swa):
    table = {'matrix': np.eye(2), 'name': 'x', 'mAP': torch.tensor(0.5)}
    runner = swa.train(
        epochs=4,
        val_evaluator=scripted([{}, {}, 0.1, 0.1], [{}, 0.25, table, {}]),
        default_hooks__checkpoint__save_best='toy/mAP',
    )
    logged = [row.get('toy/swa_mAP') for row in logged_validations(runner).values()]
    assert logged == [None, 0.25, 0.5, None]
    assert runner.recorder.metrics[1] == {}
    assert averaged(swa.best)['meta']['mmavg']['metrics'] == {'toy/mAP': 0.5}


@pytest.mark.parametrize('wanted, message', [('mAp', 'does not name'), ('auto', 'Cannot tell')])
def test_an_unusable_save_best_lists_the_keys_and_loses_nothing(swa, wanted, message):
    evaluator = dict(type='Fit', script=[{'size': 1, 'width': 2}] * 12)
    saver = dict(default_hooks__checkpoint__interval=6)
    hook = dict(begin=4, eval_hook=dict(save_best=wanted))
    runner = swa.runner(hook=hook, val_evaluator=evaluator, **saver)
    with pytest.raises(ValueError, match=f'{message}.*toy/size, toy/width'):
        runner.train()
    assert runner.epoch == 1
    assert_same(averaged(swa.folder / 'raw_best.pth')['state_dict'], runner.recorder.states[4])


@pytest.mark.parametrize('situation', ['no validation', 'late val_begin', 'no scoring'])
def test_the_final_average_is_always_written(case, situation):
    settings = {
        'no validation': dict(val_cfg=None, val_dataloader=None, val_evaluator=None),
        'late val_begin': dict(train_cfg__val_begin=99),
        'no scoring': dict(hook=dict(eval_hook=None)),
    }[situation]
    runner = case.train(**settings)
    assert_close(averaged(case.file(6))['state_dict'], case.expected(runner.recorder.states))


def test_early_stopping_can_follow_the_average(case):
    stopper = dict(type='EarlyStoppingHook', monitor='toy/swa_mAP', patience=2, min_delta=0.01)
    runner = case.train(custom_hooks=[stopper], val_evaluator=scripted(range(6), [0.5] * 6))
    assert runner.iter == 12
    assert_close(averaged(case.file(3))['state_dict'], case.expected(runner.recorder.states, 3))


def test_a_stop_between_validations_writes_the_average(case):
    halt = At('after_train_iter', lambda r: setattr(r.train_loop, 'stop_training', True), 12)
    runner = case.train(halt, train_cfg__val_interval=case.step(2))
    assert_close(averaged(case.file(3))['state_dict'], case.expected(runner.recorder.states, 3))


def test_max_keep_ckpts_spares_the_best_file(case):
    case.train(hook=dict(max_keep_ckpts=2), val_evaluator=scripted(range(6), range(6, 0, -1)))
    assert set(case.folder.glob('swa_*')) == {case.best, case.file(5), case.file(6)}
    assert best_step(case) == case.step(1)


def test_a_fresh_run_starts_its_own_best(case):
    case.train(epochs=2, val_evaluator=scripted([0, 0], [0.9, 0.9]))
    case.train(epochs=2, val_evaluator=scripted([0, 0], [0.1, 0.2]))
    assert averaged(case.best)['meta']['mmavg']['metrics'] == {'toy/mAP': 0.2}


@pytest.mark.parametrize('raw_wins', [False, True])
def test_the_closing_table_names_the_file_to_deploy(case, raw_wins):
    evaluator = scripted([0.1, 0.9 if raw_wins else 0.3, 0.2], [0.48, 0.49, 0.5])
    table = log_text(case.train(epochs=3, val_evaluator=evaluator)).rpartition('results')[2]
    assert f'Use {case.checkpoint(2) if raw_wins else case.best}: ' in table
    assert '0.5000' in table and ('0.9000' if raw_wins else '0.3000') in table


def fill_the_disk(monkeypatch, from_iteration):
    def fsync(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    return At('after_train_iter', lambda _: monkeypatch.setattr(os, 'fsync', fsync), from_iteration)


def test_a_full_disk_is_named_and_keeps_the_earlier_files(case, monkeypatch):
    runner = case.runner(fill_the_disk(monkeypatch, 9), val_evaluator=scripted(range(9), range(9)))
    with pytest.raises(OSError, match=f'{case.file(6).name}.*No space left'):
        runner.train()
    assert f'Could not write {case.file(3)}' in log_text(runner)
    assert set(case.folder.glob('*swa_*')) == {case.best, case.file(1), case.file(2)}
    assert best_step(case) == case.step(2)
    assert load(case.checkpoint(6))['mmavg']['swa_']['n_averaged'] == len(case.sampled())

    monkeypatch.undo()
    case.train(resume=True)
    assert_close(averaged(case.file(6))['state_dict'], case.expected(runner.recorder.states))
