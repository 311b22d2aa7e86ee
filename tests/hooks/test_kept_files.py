"""Which files a hook keeps, how large they are, and what the run's first line says of that."""

import re

import pytest
import torch
from support.runs import Case, interrupt, load, log_text

from mmavg import Averager, Exponential, report


def numbered(case):
    return sorted(int(path.stem.rpartition('_')[2]) for path in case.folder.glob('swa_model_*'))


@pytest.mark.parametrize(
    'saver, hook, epochs',
    [
        ({}, {}, [1, 2, 3, 4, 5, 6]),
        (dict(max_keep_ckpts=1), {}, [6]),
        (dict(max_keep_ckpts=2), {}, [5, 6]),
        (dict(interval=3), {}, [5, 6]),
        (dict(interval=-1), {}, [6]),
        (dict(max_keep_ckpts=1), dict(max_keep_ckpts=3), [4, 5, 6]),
        (dict(max_keep_ckpts=1), dict(max_keep_ckpts=-1), [1, 2, 3, 4, 5, 6]),
    ],
    ids=str,
)
def test_a_hook_keeps_as_many_files_as_checkpoint_hook_unless_it_is_told(swa, saver, hook, epochs):
    swa.train(hook=hook, **{f'default_hooks__checkpoint__{k}': v for k, v in saver.items()})
    assert numbered(swa) == epochs and swa.best.is_file()


def test_the_default_deletes_nothing_that_the_resumed_run_has_kept(swa):
    saver = dict(default_hooks__checkpoint__max_keep_ckpts=1)
    swa.train(hook=dict(max_keep_ckpts=-1), epochs=3, **saver)
    swa.train(resume=True, **saver)
    assert numbered(swa) == [1, 2, 3, 4, 5, 6]


def test_the_file_of_save_best_has_no_running_average_and_still_competes(every_case):
    every_case.train(default_hooks__checkpoint__save_best='auto')
    (best,) = every_case.folder.glob('best_*.pth')
    assert 'mmavg' not in load(best) and 'mmavg' in load(every_case.checkpoint(6))
    for path in (*every_case.folder.glob('[eis]*.pth'), *every_case.folder.glob('raw_*.pth')):
        path.unlink()
    assert report(every_case.folder).deploy.path == str(best)


def test_a_checkpoint_without_its_optimizer_still_resumes_the_average(case):
    saver = dict(default_hooks__checkpoint__save_optimizer=False)
    interrupt(case, 'after_train_iter', 14, **saver)
    assert 'resumed an average' in log_text(case.train(resume=True, **saver))


@pytest.mark.parametrize('kind', ['swa', 'lawa', 'ema', 'auto'])
def test_the_first_line_gives_the_memory_and_the_true_growth_of_a_checkpoint(kind, tmp_path):
    case, sizes = Case(kind, 'epoch', tmp_path / 'run'), []
    for hook in (None, {}):
        runner = case.runner(hook=hook)
        runner.model.ballast = torch.nn.Parameter(torch.zeros(250_000))
        runner.train()
        sizes.append(case.checkpoint(6).stat().st_size)
    line = r'Averaging takes [\d.]+MB on cpu.*, and each training checkpoint grows by ([\d.]+)MB'
    (megabytes,) = re.findall(line, log_text(runner))
    assert float(megabytes) == pytest.approx((sizes[1] - sizes[0]) / 1e6, rel=0.03)


def test_messages_have_the_setting_as_the_user_wrote_it(tmp_path, capsys):
    method = Exponential(decay=0.9)
    averager = Averager(torch.nn.Linear(1, 1), lambda _: {'loss': 1}, tmp_path, method=method)
    averager.step()
    averager.finish()
    output = capsys.readouterr().out
    assert output.count('EMA with decay 0.9') == 2 and 'momentum' not in output
    case = Case('ema', 'epoch', tmp_path / 'run')
    text = log_text(case.train(hook=dict(momentum=None, half_life=3))).partition('(swa_)')[2]
    assert text.count('EMA with half-life 3') == 2 and 'momentum' not in text
