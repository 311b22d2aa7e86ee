"""Nothing good is overwritten, and averaging never ends a training."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from mmengine import fileio
from support import ROOT, reference
from support.commands import saved
from support.forking import forked
from support.reference import assert_close, assert_same
from support.runs import Case, averaged, deployed, load, log_text
from support.toy import At, Toy, scripted

from mmavg import AveragedModel, Uniform, report


def best_score(path):
    return averaged(path)['meta']['mmavg']['metrics']['toy/mAP']


def contents(folder):
    return {path: path.read_bytes() for path in folder.glob('*.pth')}


@pytest.mark.parametrize('pointer', ['kept', 'lost'])
def test_a_resume_without_a_usable_checkpoint_stops(swa, pointer):
    swa.train(epochs=4, default_hooks__checkpoint__max_keep_ckpts=1)
    swa.checkpoint(4).rename(swa.checkpoint(5))
    swa.checkpoint(5).write_bytes(b'PK')
    if pointer == 'lost':
        (swa.folder / 'last_checkpoint').unlink()
    before = contents(swa.folder)
    with pytest.raises(ValueError, match='no checkpoint that can be resumed'):
        swa.train(resume=True)
    assert contents(swa.folder) == before


def test_a_forgotten_resume_sets_the_earlier_files_aside(swa):
    swa.train(epochs=2, val_evaluator=scripted([0.95, 0.1], [0.2, 0.9]))
    before = contents(swa.folder)
    runner = swa.train(epochs=2, val_evaluator=scripted([0.1] * 2, [0.2] * 2))
    for path in (swa.best, swa.file(1), swa.file(2), swa.checkpoint(1)):
        (kept,) = swa.folder.glob(f'set_aside/*/{path.name}')
        assert kept.read_bytes() == before[path] and str(kept) in log_text(runner)
    assert deployed(runner) == swa.best
    (earlier,) = swa.folder.glob('set_aside/*/epoch_1.pth')
    assert f'scored better on the same validation: 0.9500, in {earlier}.' in log_text(runner)


class Bucket(fileio.LocalBackend):
    """A remote store, kept in a local folder."""

    root = None

    def _local(self, path):
        return self.root / str(path).partition('://')[2]

    def put(self, content, path):
        super().put(content, self._local(path))

    def get(self, path):
        return super().get(self._local(path))

    def exists(self, path):
        return self._local(path).exists()

    isfile = exists

    def remove(self, path):
        self._local(path).unlink()

    def list_dir_or_file(self, path, *arguments, **options):
        return iter(os.listdir(self._local(path)))


fileio.register_backend('bucket', Bucket, prefixes='bucket')
fileio.FileClient.register_backend('bucket', Bucket, prefixes='bucket')


@pytest.mark.parametrize('machine', ['same', 'new'])
def test_a_run_on_a_remote_backend_resumes_and_has_its_averages_there(swa, tmp_path, machine):
    Bucket.root = tmp_path
    settings = dict(
        default_hooks__checkpoint__out_dir='bucket://store', hook=dict(max_keep_ckpts=1)
    )
    swa.train(epochs=3, val_evaluator=scripted([0] * 3, [0.1, 0.9, 0.1]), **settings)
    if machine == 'new':
        shutil.rmtree(swa.folder)
    raw = [0] * (machine == 'new') + [0, 0, 0.95]  # Without its record, epoch 3 is scored again.
    runner = swa.train(resume=True, val_evaluator=scripted(raw, [0.2] * 4), **settings)
    assert min(runner.recorder.states) == 13
    assert best_score(tmp_path / 'store/run/swa_best.pth') == 0.9
    assert averaged(tmp_path / 'store/run/swa_model_6.pth')['meta']['mmavg']['n_averaged'] == 6
    assert 'Use bucket://store/run/epoch_6.pth: ' in log_text(runner)


def test_an_infinite_variance_late_in_the_run_is_left_out(tmp_path):
    case = Case('swa', 'iter', tmp_path)
    poison = At('after_train_iter', lambda r: r.model.norm.running_var[:1].fill_(torch.inf), 22)
    states = case.train(poison, hook=dict(interval=1)).recorder.states
    expected = reference.combine(list(states.values()), reference.uniform(24))
    expected['norm.running_var'][0] = (
        sum(states[t]['norm.running_var'][0] for t in range(1, 22)) / 21
    )
    assert_close(averaged(case.file(6))['state_dict'], expected)
    assert load(case.checkpoint(6))['mmavg']['swa_']['average'] is not None


def test_after_a_nan_a_new_average_starts(ema):
    healthy = {}

    def poison(runner):
        healthy['bias'] = runner.model.head.bias.detach().clone()
        runner.model.head.bias.data.fill_(torch.nan)

    heal = At(
        'after_train_iter', lambda r: r.model.head.bias.data.copy_(healthy['bias']), 10, 'LOW'
    )
    runner = ema.train(At('after_train_iter', poison, 10), heal)
    assert not ema.file(3).exists() and 'a new average starts' in log_text(runner)
    assert_close(averaged(ema.file(6))['state_dict'], ema.expected(runner.recorder.states, begin=3))


class Failing(Toy):
    """Runs out of memory in the second batch of the third pass, which is an average's."""

    batches = []

    def forward(self, x, y, mode='tensor'):
        self.batches.append(mode)
        if mode == 'predict' and self.batches.count(mode) == 6:
            raise RuntimeError('CUDA out of memory')
        return super().forward(x, y, mode)


def test_a_failure_in_the_averaged_pass_leaves_the_raw_run_alone(case, tmp_path):
    settings = dict(default_hooks__checkpoint__save_best='toy/mAP', epochs=3)
    plain = case.train(hook=None, folder=tmp_path / 'plain', **settings).recorder
    Failing.batches = []
    runner = case.train(model=Failing(), **settings)
    assert 'scoring failed' in log_text(runner) and 'out of memory' in log_text(runner)
    assert [seen['toy/mAP'] for seen in runner.recorder.metrics] == [
        s['toy/mAP'] for s in plain.metrics
    ]
    assert ['toy/swa_mAP' in seen for seen in runner.recorder.metrics] == [True, False, True]
    assert_same(runner.recorder.states[12], plain.states[12])
    assert_close(averaged(case.file(2))['state_dict'], case.expected(plain.states, 2))


def test_a_failure_in_sampling_is_logged_once(ema, monkeypatch):
    def fail(*arguments):
        raise MemoryError('no room')

    monkeypatch.setattr(AveragedModel, 'update_parameters', fail)
    runner = ema.train()
    assert log_text(runner).count('Traceback') == 1
    (problem,) = report(ema.folder).problems
    assert 'MemoryError: no room' in problem and f'Survived a failure. {problem}' in log_text(
        runner
    )
    assert deployed(runner).name.startswith('iter_') and not ema.best.exists()


def test_the_numbered_copy_stays_if_the_best_file_could_not_take_it(swa, monkeypatch):
    replace, bests = os.replace, []

    def fail_once(source, target):
        bests.append(Path(target) == swa.best)
        if bests[-1] and sum(bests) == 2:
            raise OSError('No space left on device')
        replace(source, target)

    monkeypatch.setattr(os, 'replace', fail_once)
    evaluator = scripted([0] * 6, [0.1, 0.9, 0.2, 0.3, 0.1, 0.1])
    runner = swa.train(hook=dict(max_keep_ckpts=1), val_evaluator=evaluator)
    assert set(swa.folder.glob('swa_*')) == {swa.best, swa.file(2), swa.file(6)}
    assert deployed(runner) == swa.file(2)


@pytest.mark.slow
def test_a_second_run_in_the_folder_is_refused(swa, tmp_path):
    config, outputs = saved(swa.config(), tmp_path / 'config.py'), []

    def start_another(runner):
        before = set(swa.folder.rglob('*'))
        shutil.copytree(swa.folder, tmp_path / 'backup')  # This opens and closes the lock's file.
        outputs.extend(forked(ROOT / 'tools/train.py', config, succeeds=False))
        assert set(swa.folder.rglob('*')) == before

    swa.train(At('after_train_iter', start_another, 6), epochs=2)
    assert 'Another training is writing' in outputs[0] and not swa.checkpoint(3).exists()


@pytest.mark.parametrize(
    'monitor',
    [
        dict(custom_hooks=[dict(type='EarlyStoppingHook', monitor='toy/swa_mAP', rule='greater')]),
        dict(param_scheduler=dict(type='ReduceOnPlateauLR', monitor='toy/swa_mAP')),
    ],
    ids=['early stopping', 'plateau'],
)
def test_a_follower_of_the_average_sits_out_its_failed_pass(swa, monitor):
    Failing.batches = []
    runner = swa.train(model=Failing(), epochs=3, **monitor)
    assert ['toy/swa_mAP' in seen for seen in runner.recorder.metrics] == [True, False, True]


class Breaking(Uniform):
    def update(self, store, n_averaged):
        store.lerp(self.weight(n_averaged) / (n_averaged < 3))


def test_a_method_that_breaks_late_shows_in_the_log_the_table_and_the_report(swa):
    hook = dict(type='mmavg.AveragingHook', method=Breaking())
    runner = swa.train(hook=None, custom_hooks=[hook])
    (problem,) = report(swa.folder).problems
    assert problem.startswith('At epoch 4') and 'ZeroDivisionError' in problem
    assert 'in update' in log_text(runner) and f'Survived a failure. {problem}' in log_text(runner)
