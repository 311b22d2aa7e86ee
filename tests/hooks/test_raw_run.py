"""Averaging only watches, and a name says which weights. test_resuming.py has the third promise."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.hooks import Hook
from support.reference import assert_close, assert_same, differs
from support.runs import (
    Case,
    averaged,
    build,
    load,
    loader,
    log_text,
    logged_validations,
    toy_config,
)
from support.toy import Fit


def random_run(case, folder, hook, workers=0):
    sampler = 'DefaultSampler' if case.loop == 'epoch' else 'InfiniteSampler'
    data = loader(sampler, shuffle=True, noise=0.3)
    runner = case.train(
        hook=hook,
        folder=folder,
        epochs=3,
        model__dropout=0.3,
        train_dataloader=dict(data, num_workers=workers, persistent_workers=workers > 0),
        val_dataloader=loader(noise=0.1),
        param_scheduler=dict(type='ExponentialLR', gamma=0.95, by_epoch=False),
    )
    return runner.recorder, (random.random(), np.random.rand(), torch.rand(()).item())


@pytest.mark.parametrize('update_bn, workers', [(3, 0), (3, 1)])
def test_the_raw_run_is_bit_identical_to_one_without_the_hook(case, tmp_path, update_bn, workers):
    plain, plain_draws = random_run(case, tmp_path / 'plain', None, workers)
    watched, draws = random_run(case, case.folder, dict(update_bn=update_bn), workers)
    assert (draws, watched.rates) == (plain_draws, plain.rates)
    for iteration, state in plain.states.items():
        assert_same(watched.states[iteration], state)
    assert [m['toy/mAP'] for m in watched.metrics] == [m['toy/mAP'] for m in plain.metrics]
    assert all('toy/swa_mAP' in seen for seen in watched.metrics)


def test_each_file_reproduces_its_logged_score_after_a_refresh(case):
    logged = logged_validations(case.train(hook=dict(update_bn=2), epochs=3))
    last = logged[case.step(3)]
    assert last['toy/mAP'] != last['toy/swa_mAP']
    for path, score in (
        (case.checkpoint(3), last['toy/mAP']),
        (case.file(3), last['toy/swa_mAP']),
        (case.best, max(row['toy/swa_mAP'] for row in logged.values())),
    ):
        assert case.runner(load_from=str(path)).test() == {'toy/mAP': pytest.approx(score)}


def test_checkpoint_hook_saves_raw_weights_in_both_of_its_files(case):
    runner = case.train(
        default_hooks__checkpoint__save_best='toy/mAP',
        val_evaluator=dict(type='Fit', script=range(12)),
    )
    (best,) = case.folder.glob('best_*')
    for path in (best, case.checkpoint(6)):
        assert_same(load(path)['state_dict'], runner.recorder.states[24])


def test_keys_follow_the_raw_ones_from_the_first_sample_on(case):
    runner = case.train(hook=dict(begin=2))
    keys = [list(seen) for seen in runner.recorder.metrics]
    assert keys == [['toy/mAP']] * 2 + [['toy/mAP', 'toy/swa_mAP']] * 4
    assert not case.file(2).exists()
    assert log_text(runner).count('  toy/swa_mAP: ') == 4


def test_the_extra_pass_fires_no_hook(case):
    class Counter(Hook):
        calls = 0

        def _count(self, *args, **kwargs):
            self.calls += 1

        before_val = before_val_epoch = after_val_iter = after_val_epoch = after_val = _count

    counter = Counter()
    case.train(counter)
    assert counter.calls == 6 * (4 + 2)


def test_the_extra_pass_leaves_the_raw_dumps_alone(case, tmp_path):
    class Dumping(Fit):
        outfile_prefix = str(tmp_path / 'dump')

        def compute_metrics(self, results):
            metrics = super().compute_metrics(results)
            Path(f'{self.outfile_prefix}.txt').write_text(repr(metrics['mAP']))
            return metrics

    last = case.train(val_evaluator=[Dumping()]).recorder.metrics[-1]
    assert float((tmp_path / 'dump.txt').read_text()) == last['toy/mAP']
    assert float((tmp_path / 'swa_dump.txt').read_text()) == last['toy/swa_mAP']


@pytest.mark.parametrize('stock', [False, True])
def test_several_averages_each_equal_their_result_alone(loop, tmp_path, stock):
    cases = [Case(kind, loop, tmp_path / kind) for kind in ('swa', 'lawa', 'ema')]
    others = [dict(type='EMAHook', momentum=0.3, priority=49)] if stock else []
    hooks = [case.hook(prefix=f'{case.kind}_') for case in cases]
    together = build(toy_config(tmp_path, loop, custom_hooks=others + hooks))
    together.train()
    for case in cases:
        alone = case.train()
        file = averaged(tmp_path / case.file(6, f'{case.kind}_').name)
        assert_same(file['state_dict'], averaged(case.file(6))['state_dict'])
        scores = [seen[f'toy/{case.kind}_mAP'] for seen in together.recorder.metrics]
        assert scores == [seen['toy/swa_mAP'] for seen in alone.recorder.metrics]
        assert_same(together.recorder.states[24], alone.recorder.states[24])
    assert ("| average of MMEngine's EMAHook" in log_text(together)) == stock


def test_beside_a_stock_ema_each_file_still_gives_its_logged_score(case):
    stock = dict(custom_hooks=[dict(type='EMAHook', momentum=0.3, update_buffers=True)])
    last = case.train(epochs=2, **stock).recorder.metrics[-1]
    for path, key in ((case.file(2), 'toy/swa_mAP'), (case.checkpoint(2), 'toy/mAP')):
        assert case.runner(load_from=str(path), **stock).test() == {'toy/mAP': last[key]}


def test_validating_or_testing_after_training_scores_the_raw_weights(case):
    runner = case.train()
    raw = {'toy/mAP': runner.recorder.metrics[-1]['toy/mAP']}
    before = case.file(6).read_bytes()
    assert runner.val() == raw == runner.test()
    assert 'swa_mAP' not in log_text(runner).rpartition('\nUse ')[2]
    assert case.file(6).read_bytes() == before


@pytest.mark.parametrize('source', ['averaged', 'raw', 'hookless', 'bare'])
def test_scoring_a_file_builds_no_training_set_and_says_which_weights(swa, tmp_path, source):
    runner = swa.train(hook=None if source == 'hookless' else {}, epochs=2)
    path = swa.file(2) if source == 'averaged' else swa.checkpoint(2)
    if source == 'bare':
        torch.save(runner.model.state_dict(), path)
    score = runner.recorder.metrics[-1]['toy/swa_mAP' if source == 'averaged' else 'toy/mAP']
    for stage in ('val', 'test'):
        scorer = swa.runner(load_from=str(path), train_dataloader__dataset__type='Missing')
        assert getattr(scorer, stage)() == {'toy/mAP': score}
    assert f'Testing {"averaged" if source == "averaged" else "raw"} weights' in log_text(scorer)
    assert ('average is in swa_best.pth' in log_text(scorer)) == (source == 'raw')


def test_load_from_starts_a_fresh_average_from_the_loaded_weights(case, tmp_path):
    case.train(epochs=2)
    later = Case(case.kind, case.loop, tmp_path / 'later')
    states = later.train(load_from=str(case.checkpoint(2)), model__outputs=3).recorder.states
    assert_close(averaged(later.file(6))['state_dict'], later.expected(states))
    assert differs(states[1], later.train(model__outputs=3).recorder.states[1])
