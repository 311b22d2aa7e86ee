"""Logs of runs without mmavg, as MMEngine really writes them."""

import json
import tracemalloc

import pytest
from support.commands import as_json, error_of, mmavg
from support.runs import averaged, build, toy_config
from support.toy import At

from mmavg import build_runner
from mmavg.cli import main
from mmavg.integrations.mmengine.loading import reading_safely
from mmavg.workdir.importer import logs


def scores(capsys, folder):
    return {row['step']: row['score'] for row in as_json(capsys, 'report', folder)['validations']}


def log_of(folder):
    return max(folder.glob('*/vis_data/scalars.json'))


@pytest.mark.parametrize('start', [build, build_runner], ids=['without config', 'with config'])
@pytest.mark.parametrize('log_interval', [4, 20])
def test_validations_logged_at_step_0_get_their_iteration(tmp_path, capsys, start, log_interval):
    cfg = toy_config(
        tmp_path, 'iter', train_cfg__val_interval=6, val_evaluator__script=[1, 2, 9, 3]
    )
    cfg.default_hooks.checkpoint.interval = 6
    cfg.default_hooks.logger.update(interval=log_interval, log_metric_by_epoch=True)
    start(cfg).train()
    assert scores(capsys, tmp_path) == {6: 1, 12: 2, 18: 9, 24: 3}
    mmavg('average', tmp_path, '--best', 1, '-o', tmp_path / 'out.pth')
    assert averaged(tmp_path / 'out.pth')['meta']['mmavg']['step'] == 18


@pytest.mark.parametrize('save_best', [None, 'toy/loss'])
def test_the_running_mean_of_a_loss_is_undone_across_a_resume(tmp_path, capsys, save_best):
    losses = [9, 1, 0.5, 3, *range(10, 20)]

    def train(first, last):
        cfg = toy_config(tmp_path, epochs=last, resume=True)
        cfg.val_evaluator.script = [{'loss': loss} for loss in losses[first:last]]
        cfg.default_hooks.checkpoint.save_best = save_best
        with reading_safely():
            build(cfg).train()

    train(0, 3)
    train(3, 14)
    assert list(scores(capsys, tmp_path).values()) == pytest.approx(losses)


def test_a_user_s_own_scalars_are_no_validations(tmp_path, capsys):
    note = At(
        'after_train_iter',
        lambda r: r.visualizer.add_scalar('my_acc', 7, step=r.epoch + 1),
        priority='LOWEST',
    )
    build(toy_config(tmp_path, epochs=3, val_evaluator__script=[1, 9, 2]), note).train()
    assert scores(capsys, tmp_path) == {1: 1, 2: 9, 3: 2}


def test_a_log_of_mmengine_0_7_has_only_its_validations(tmp_path, capsys):
    build(toy_config(tmp_path, epochs=3, val_evaluator__script=[1, 9, 2])).train()
    rows = list(map(json.loads, log_of(tmp_path).read_text().splitlines()))
    for row in rows:
        for key in ('iter',) if 'iter' in row else ('time', 'data_time'):
            del row[key]
    log_of(tmp_path).write_text('\n'.join(map(json.dumps, rows)))
    assert scores(capsys, tmp_path) == {1: 1, 2: 9, 3: 2}


def test_a_long_log_is_streamed_and_a_huge_one_refused(tmp_path, capsys, monkeypatch):
    build(toy_config(tmp_path, epochs=2, val_evaluator__script=[1, 9])).train()
    first, *others = log_of(tmp_path).read_bytes().splitlines(keepends=True)
    log_of(tmp_path).write_bytes(first * 30_000 + b''.join(others) + b'\xff\xfe\x00[1]\n3\n')
    scores(capsys, tmp_path)  # Imports count for nothing below.
    logs._read_log.cache_clear()
    tracemalloc.start()
    assert scores(capsys, tmp_path) == {1: 1, 2: 9}
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < log_of(tmp_path).stat().st_size / 3
    logs._read_log.cache_clear()
    monkeypatch.setattr('mmavg.workdir.importer.logs.MAX_LOG_BYTES', 10**6)
    assert 'reads such files up to 1.00MB' in error_of(capsys, 'report', tmp_path)


def test_steps_that_nothing_tells_are_not_guessed(tmp_path, capsys):
    cfg = toy_config(tmp_path, 'iter', train_cfg__val_interval=6)
    cfg.default_hooks.checkpoint.interval = 24
    cfg.default_hooks.logger.update(log_metric_by_epoch=True)
    build(cfg).train()
    capsys.readouterr()
    assert main(['report', str(tmp_path)]) == 1
    assert 'does not say at which iterations it validated' in capsys.readouterr().err
