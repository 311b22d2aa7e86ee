"""The four promises, in every host."""

import errno
import json
import os
import random
import shutil
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import torch
from support import FIXTURES, ROOT, reference
from support.forking import on_two_ranks
from support.hosts import every_host
from support.plain import STEPS, Killed, Net, loss_of, snapshot
from support.reference import assert_close, assert_same
from torch.optim.optimizer import register_optimizer_step_post_hook

import mmavg
from mmavg.checkpoint.reading import read_checkpoint

pytestmark = every_host


def outline(best):
    return Path(best.path).name, best.score, best.weights, best.step


def test_the_raw_run_is_bit_identical(host, tmp_path):
    plain = host.train(tmp_path / 'plain', averaged=False, noisy=True)
    draw = torch.rand(())
    watched = host.train(tmp_path / 'run', noisy=True)
    assert torch.rand(()) == draw
    assert_same(watched.raw, plain.raw)
    assert watched.raw_scores == plain.raw_scores != watched.averaged_scores


# The settings, the steps that are sampled, and the samples' shares in the end.
METHODS = {
    'automatic': ({}, range(1, 17), reference.power(16, 0.05)),
    'SWA': (dict(method=mmavg.Uniform(), begin=0.5), range(9, 17), reference.uniform(8)),
    'LAWA': (dict(method=mmavg.Window(3), interval=2), range(2, 17, 2), reference.window(8, 3)),
    'EMA': (
        dict(method=mmavg.Exponential(decay=0.7), begin=1, interval=3),
        range(4, 17, 3),
        reference.exponential(5, 0.3),
    ),
}


@pytest.mark.parametrize('method', METHODS)
def test_files_give_their_logged_scores_and_every_command_names_the_best(
    host, tmp_path, watch, method
):
    settings, sampled, shares = METHODS[method]
    nets, states, folder = [], [], tmp_path / 'run'
    watch(nets.append)
    with register_optimizer_step_post_hook(lambda *_: states.append(snapshot(nets[-1]))):
        outcome = host.train(folder, **settings)
    (last,) = folder.rglob('swa_model_*')
    average, best = host.open(last), outcome.best
    assert loss_of(average) == pytest.approx(outcome.averaged_scores[-1])
    expected = reference.combine([states[step - 1] for step in sampled], shares)
    assert_close(snapshot(average), expected)

    assert loss_of(host.open(best.path)) == pytest.approx(best.score)
    report = mmavg.report(folder)
    final_scores = [row['score'] for row in report.validations if row['closing']]
    lowest = min(*outcome.raw_scores, *outcome.averaged_scores, *final_scores)
    assert best.score == pytest.approx(lowest, rel=1e-6)
    assert (report.deploy, report.status, report.problems) == (best, 'finished', [])
    assert any(row['closing'] for row in report.validations) == (method == 'automatic')
    assert report.progress in ([4, 4], [4 * STEPS] * 2)
    out = tmp_path / f'model{Path(best.path).suffix}'
    assert mmavg.export(folder, out).score == best.score
    assert_same(snapshot(host.open(out)), snapshot(host.open(best.path)))


def train_with_losses(host, folder, losses, monkeypatch, **settings):
    """Train for 3 epochs, in which each validation pass has the next of `losses`."""
    script, forward = iter(losses), Net.forward

    def scripted(net, x, y):
        errors = forward(net, x, y)
        return errors if net.training else torch.full_like(errors, next(script))

    with monkeypatch.context() as patch:
        patch.setattr(Net, 'forward', scripted)
        return host.train(folder, epochs=3, **settings).best


@pytest.mark.parametrize('seed', range(6))
def test_the_best_score_names_the_file_and_a_better_average_never_loses(
    host, tmp_path, monkeypatch, seed
):
    draw = random.Random(seed)
    settings = dict(method=mmavg.Uniform()) if seed % 2 else {}
    # Each validation scores the average first. Three final evaluations and a raw pass may follow.
    raw_passes, average_passes = [1, 3, 5], [0, 2, 4] if settings else [0, 2, 4, 6, 7, 8]
    losses = [1 + draw.randint(2, 7) / 1024 for _ in range(10)]  # Small leads, and many ties.
    average_has_won = False
    for attempt in range(3):
        folder = tmp_path / str(attempt)
        best = train_with_losses(host, folder, losses, monkeypatch, **settings)
        raw, average = (min(losses[n] for n in each) for each in (raw_passes, average_passes))
        assert (best.score, best.weights) == (min(raw, average), 'swa_' if average < raw else 'raw')
        assert mmavg.report(folder).deploy == best
        assert best.weights == 'swa_' or not average_has_won
        average_has_won = best.weights == 'swa_'
        losses[draw.choice(average_passes)] -= draw.randint(1, 3) / 1024


def test_the_best_raw_weights_outlive_their_checkpoint(host, tmp_path, watch):
    passes = count()

    def spoil(net):  # Every pass but the first raw one, which follows the average's.
        if not net.training and next(passes) != 1:
            net.head.bias.data.fill_(30)

    watch(spoil)
    outcome = host.train(tmp_path)
    watch(None)
    assert outcome.best.weights == 'raw' and Path(outcome.best.path).stem == 'raw_best'
    assert loss_of(host.open(outcome.best.path)) == pytest.approx(outcome.raw_scores[0])


def test_a_kill_anywhere_and_a_resume_end_with_the_same_best_file(host, tmp_path, watch):
    calls = []
    watch(calls.append)
    whole = host.train(tmp_path / 'whole')
    # In the first raw pass, in the training, in an average's pass, and in the very last one.
    for last_call in (STEPS + 1, 2 * STEPS + 6, 3 * STEPS + 4, len(calls) - 1):
        folder, seen = tmp_path / str(last_call), count()

        def kill(net, seen=seen, last_call=last_call):
            if next(seen) == last_call:
                raise Killed

        watch(kill)
        with pytest.raises(Killed):
            host.train(folder)
        resumed = host.train(folder, resume=True)
        assert_same(resumed.raw, whole.raw)
        assert outline(resumed.best) == outline(whole.best)
        assert_same(*(snapshot(host.open(each.best.path)) for each in (resumed, whole)))


@pytest.mark.parametrize('method', ['automatic', 'LAWA', 'EMA'])
def test_a_longer_resume_goes_on_averaging(host, tmp_path, method):
    train = partial(host.train, **METHODS[method][0])
    whole, first = train(tmp_path / 'whole'), train(tmp_path / 'run', epochs=2)
    longer = train(tmp_path / 'run', resume=True)
    assert longer.averaged_scores[-2:] == whole.averaged_scores[-2:]
    assert longer.best.score <= whole.best.score
    assert method != 'automatic' or longer.best.score <= first.best.score


def test_a_begin_beyond_the_run_is_refused_before_it_trains(host, tmp_path, watch):
    watch(pytest.fail)
    with pytest.raises(mmavg.InputError, match='the run has 16. Lower begin'):
        host.train(tmp_path, method=mmavg.Uniform(), begin=16)


def test_two_folds_in_one_folder_end_with_their_own_weights(host, tmp_path, watch):
    def handicap(net):
        if torch.is_grad_enabled():
            net.head.bias.data.fill_(9)

    first = host.train(tmp_path / 'run').best
    kept = snapshot(host.open(first.path))
    watch(handicap)
    alone, second = (host.train(tmp_path / name, epochs=2) for name in ('alone', 'run'))
    watch(None)
    assert first.score < second.best.score == alone.best.score
    assert mmavg.report(tmp_path / 'run').deploy == second.best
    assert_same(*(snapshot(host.open(each.best.path)) for each in (second, alone)))
    (aside,) = (tmp_path / 'run').rglob(f'set_aside/*/{Path(first.path).name}')
    assert_same(snapshot(host.open(aside)), kept)


def test_a_failure_in_the_extra_pass_ends_no_training(host, tmp_path, watch):
    whole, passes = host.train(tmp_path / 'whole', noisy=True), count(1)

    def fail(net):
        if not net.training and next(passes) == 3:
            raise RuntimeError('CUDA out of memory')

    watch(fail)
    outcome = host.train(tmp_path / 'run', noisy=True)
    assert_same(outcome.raw, whole.raw)
    assert outcome.raw_scores == whole.raw_scores
    assert outcome.averaged_scores == [whole.averaged_scores[each] for each in (0, 2, 3)]
    (problem,) = mmavg.report(tmp_path / 'run').problems
    assert 'out of memory' in problem


def test_a_full_disk_ends_no_training_and_loses_no_file(host, tmp_path, watch, monkeypatch):
    whole, folder, steps, kept = host.train(tmp_path / 'whole'), tmp_path / 'run', count(1), []

    def no_space(descriptor):
        raise OSError(errno.ENOSPC, 'No space left on device')

    def contents():
        return {path: read_checkpoint(path)['state_dict'] for path in folder.rglob('*_best*')}

    def fill_the_disk_for_two_epochs(net, fsync=os.fsync):
        if net.training and (step := next(steps)) in (STEPS + 1, 3 * STEPS + 1):
            kept.append(contents())
            monkeypatch.setattr(os, 'fsync', no_space if step == STEPS + 1 else fsync)

    watch(fill_the_disk_for_two_epochs)
    outcome = host.train(folder)
    assert kept[0].keys() == kept[1].keys() != set() and not list(folder.rglob('*.partial'))
    for path, weights in kept[0].items():
        assert_same(kept[1][path], weights)
    assert_same(outcome.raw, whole.raw)
    assert loss_of(host.open(outcome.best.path)) == pytest.approx(outcome.best.score)
    assert 'No space left' in mmavg.report(folder).problems[0]


def test_the_average_can_be_scored_less_often(host, tmp_path):
    every, some = (host.train(tmp_path / str(n), eval_interval=n) for n in (1, 3))
    assert some.raw_scores == every.raw_scores
    assert some.averaged_scores[0] == every.averaged_scores[2]
    rows = mmavg.report(tmp_path / '3').validations
    regular = [row['score'] for row in rows if row['weights'] == 'swa_' and not row['closing']]
    assert regular == pytest.approx(every.averaged_scores[2:])


def test_a_run_that_a_release_began_goes_on_as_it_would_have(host, tmp_path, request):
    name, released = request.node.callspec.params['host'], FIXTURES / 'format_1/first_defaults'
    if not (released / name).is_dir():
        pytest.skip('its released files are tested elsewhere')
    folder = shutil.copytree(released / name, tmp_path / 'run')
    before = mmavg.report(folder).deploy
    assert loss_of(host.open(before.path)) == pytest.approx(before.score)
    resumed = host.train(folder, epochs=6, resume=True, hold_lr=True)
    expected = json.loads((released / f'{name}.json').read_text())
    assert resumed.raw_scores[-3:] == pytest.approx(expected['raw'], rel=1e-4)
    assert resumed.averaged_scores[-3:] == pytest.approx(expected['averaged'], rel=1e-4)
    found = mmavg.report(folder)
    assert found.deploy == resumed.best and resumed.best.score <= before.score
    assert {row['step'] for row in found.validations} == set(range(STEPS, 7 * STEPS, STEPS))


def test_a_work_dir_of_release_0_2_opens_whole_and_goes_on(host, tmp_path, request):
    name, released = request.node.callspec.params['host'], FIXTURES / 'format_1/release_0_2'
    folder = shutil.copytree(released / name, tmp_path / name)
    expected, found = json.loads((released / f'{name}.json').read_text()), mmavg.report(folder)
    for field in ('key', 'status', 'progress', 'validations'):
        assert getattr(found, field) == expected[field]
    assert found.deploy.score == min(row['score'] for row in expected['validations'])
    assert loss_of(host.open(found.deploy.path)) == pytest.approx(found.deploy.score, rel=1e-5)
    resumed = host.train(folder, epochs=6, resume=True)
    assert resumed.raw_scores[-3:] == pytest.approx(expected['raw'], rel=1e-4)
    assert resumed.averaged_scores[-3:] == pytest.approx(expected['averaged'], rel=1e-4)
    assert resumed.best.score <= found.deploy.score and not any(folder.rglob('set_aside'))


@pytest.fixture(scope='module')
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp('ranks')
    on_two_ranks(ROOT / 'tests/support/hosts_on_two_ranks.py', folder)
    return folder


@pytest.mark.slow
@pytest.mark.xdist_group('hosts on two ranks')
def test_two_ranks_agree(host, launched, request):
    folder = launched / request.node.callspec.params['host']
    ranks = [torch.load(folder / f'rank_{n}.outcome', weights_only=False) for n in (0, 1)]
    for plain, watched in ranks:
        assert_same(watched.raw, plain.raw)
    first, second = (watched.best for _, watched in ranks)
    assert first == second == mmavg.report(folder / 'run').deploy
    assert loss_of(host.open(first.path)) == pytest.approx(first.score)
