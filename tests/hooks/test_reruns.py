"""Resumes, reruns and kills of an MMEngine run, after which all commands must name one file."""

import random
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from mmengine.fileio import LocalBackend
from mmengine.runner import ValLoop
from support.commands import error_of, printed
from support.plain import Killed
from support.reference import assert_same
from support.runs import EPOCH, Case, averaged, deployed, interrupt, load, loader
from support.toy import At, Toy, scripted

from mmavg import compare, export, report


def killed_while_saving(monkeypatch, name):
    """Half of that checkpoint reaches the disk."""
    put = LocalBackend.put

    def put_half(backend, content, path):
        if name in Path(path).name:
            Path(path).write_bytes(content[: len(content) // 2])
            raise Killed
        put(backend, content, path)

    monkeypatch.setattr(LocalBackend, 'put', put_half)


def test_a_job_that_was_killed_before_its_first_checkpoint_starts_again(swa):
    settings = dict(
        default_hooks__checkpoint__interval=4, default_hooks__checkpoint__save_best='toy/mAP'
    )
    interrupt(swa, 'after_train_iter', 2 * EPOCH + 1, **settings)
    assert list(swa.folder.glob('best_*')) and not list(swa.folder.glob('epoch_*'))
    runner = swa.train(resume=True, **settings)
    assert min(runner.recorder.states) == 1 and report(swa.folder).status == 'finished'


def test_the_only_checkpoint_stays_until_the_next_one_is_whole(case, monkeypatch):
    settings = dict(default_hooks__checkpoint__max_keep_ckpts=1)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        killed_while_saving(patch, case.checkpoint(3).name)
        case.train(**settings)
    runner = case.train(resume=True, **settings)
    assert min(runner.recorder.states) == 2 * EPOCH + 1
    assert list(case.folder.glob(f'*{case.loop}_*')) == [case.checkpoint(6)]


def test_a_resume_from_an_earlier_checkpoint_leaves_the_best_file_outside_set_aside(swa):
    swa.train(epochs=5, val_evaluator=scripted([0.1, 0.2, 0.9, 0.2, 0.1], [0.1] * 5))
    best = load(swa.checkpoint(3))['state_dict']
    swa.train(
        At('after_train_iter', lambda runner: runner.model.head.bias.data.add_(1)),
        epochs=5,
        resume=True,
        load_from=str(swa.checkpoint(1)),
        val_evaluator=scripted([0.3] * 5, [0.1] * 5),
    )
    shutil.rmtree(swa.folder / 'set_aside', ignore_errors=True)
    found = report(swa.folder).deploy
    assert (found.score, found.step) == (0.9, 3)
    assert_same(load(found.path)['state_dict'], best)


@pytest.mark.parametrize('hook', [{}, None])
def test_a_second_loop_on_other_data_does_not_count(swa, tmp_path, hook):
    def validate_on_other_data(runner):
        if not running:
            running.append(True)
            ValLoop(runner, loader(seed=2), dict(type='Fit', script=[runner.epoch] * 2)).run()
            running.clear()

    running = []
    raw, average = [0.1, 0.9, 0.2], [0.3, 0.3, 0.3]
    evaluator = dict(type='Fit', script=raw) if hook is None else scripted(raw, average)
    swa.train(At('after_val', validate_on_other_data), hook=hook, epochs=3, val_evaluator=evaluator)
    found = report(swa.folder)
    assert {row['score'] for row in found.validations} <= {*raw, *average}
    shipped = export(swa.folder, tmp_path / 'model.pth')
    assert (Path(shipped.source), shipped.score) == (swa.checkpoint(2), 0.9)


def test_a_file_that_a_user_s_hook_saves_after_a_validation_has_that_score(swa):
    def save(runner):
        runner.save_checkpoint(runner.work_dir, 'best.pth', save_optimizer=False)

    swa.train(
        At('after_val_epoch', save, 2 * EPOCH),
        hook=None,
        epochs=4,
        val_evaluator=dict(type='Fit', script=[0.1, 0.9, 0.2, 0.3]),
        default_hooks__checkpoint__max_keep_ckpts=1,
    )
    found = report(swa.folder).deploy
    assert (Path(found.path).name, found.score, found.step) == ('best.pth', 0.9, 2)


def test_files_of_two_runs_are_averaged_only_on_request(swa, tmp_path, capsys):
    swa.train(hook=None, epochs=4)
    swa.train(hook=None, epochs=2, optim_wrapper__optimizer__lr=0.01)
    command = 'average', *swa.folder.glob('epoch_*.pth'), '-o', tmp_path / 'mean.pth'
    line = error_of(capsys, *command)
    assert 'mix two runs' in line and '--allow-mismatch' in line
    assert not (tmp_path / 'mean.pth').exists()
    assert 'mix two runs' in printed(capsys, *command, '--allow-mismatch')
    assert (tmp_path / 'mean.pth').exists()


def test_a_hook_with_the_prefix_of_the_raw_weights_is_refused(swa):
    with pytest.raises(ValueError, match='The prefix raw_ is that of the raw weights'):
        swa.train(hook=dict(prefix='raw_'))


class Life:
    """Trainings that follow each other in one folder, with and without mmavg."""

    def __init__(self, folder, seed, monkeypatch):
        self.case, self.draw = Case('swa', 'epoch', folder), random.Random(seed)
        self.monkeypatch = monkeypatch
        self.has_hook = True
        self.settings = dict(epochs=4, default_hooks__checkpoint__max_keep_ckpts=-1)

    def train(self, **more):
        """Train with a frozen first layer, and noise that no other training has."""
        stream = torch.Generator().manual_seed(self.draw.randrange(10**6))

        def disturb(runner):
            runner.model.head.bias.data += 0.3 * torch.randn(1, generator=stream).item()

        (model := Toy()).stem.requires_grad_(False)
        hook = {} if self.has_hook else None
        noise = At('after_train_iter', disturb)
        runner = self.case.train(noise, model=model, hook=hook, **{**self.settings, **more})
        if self.has_hook:
            assert deployed(runner) == Path(report(self.case.folder).deploy.path)

    def rerun(self):
        self.has_hook = True
        self.train()

    def rerun_without_mmavg(self):
        self.has_hook = False
        self.train()

    def resume_from_an_earlier_checkpoint(self):
        self.train(resume=True, load_from=str(self.case.checkpoint(self.draw.randint(1, 3))))

    def be_killed_while_saving_and_resume(self):
        self.has_hook = True
        few = dict(default_hooks__checkpoint__max_keep_ckpts=1)
        with self.monkeypatch.context() as patch, suppress(Killed):
            killed_while_saving(patch, self.case.checkpoint(self.draw.randint(2, 4)).name)
            self.train(**few)
        self.check()
        self.train(resume=True, **few)
        self.check()
        self.rerun()

    def check(self):
        best, out = report(self.case.folder).deploy, self.case.folder.parent / 'model.pth'
        assert 'set_aside' not in best.path
        assert export(self.case.folder, out, force=True).source == best.path
        assert_same(averaged(out)['state_dict'], load(best.path)['state_dict'])
        scored = compare(self.case.config(), self.case.folder, out)
        assert scored.scores == pytest.approx([best.score] * 2)


@pytest.mark.parametrize('seed', range(4))
def test_in_a_folder_s_life_all_commands_name_one_file_that_gives_its_score(
    tmp_path, monkeypatch, seed
):
    life = Life(tmp_path / 'run', seed, monkeypatch)
    events = [
        life.rerun,
        life.rerun_without_mmavg,
        life.resume_from_an_earlier_checkpoint,
        life.be_killed_while_saving_and_resume,
    ]
    for event in (life.rerun, *life.draw.sample(events, 4)):
        event()
        life.check()
