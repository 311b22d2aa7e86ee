"""Random lives of a work dir, against a model of what it should hold.

The weights are one vector, and each validation set scores it by its distance from a point.
MMAVG_LIVES=5000 runs many more of them.
"""

import logging
import os
import shutil
import tempfile
from contextlib import ExitStack, closing, suppress
from itertools import count
from pathlib import Path
from unittest import mock

import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from support.plain import Killed

import mmavg
from mmavg.commands.search.inputs import SearchSettings, inputs_of
from mmavg.commands.search.job import run_search
from mmavg.training.scoring import Scoring
from mmavg.workdir import rows
from mmavg.workdir.validation_id import ValidationSetup

POINTS = {'near': 0.0, 'far': 3.0}
RECORD = 'mmavg_record.jsonl'
QUIET = logging.getLogger('folder life')
QUIET.disabled = True


def accuracy(vector, data):
    return 1 / (1 + (vector.double() - POINTS[data]).norm().item())


def accuracy_of(path, data):
    return accuracy(torch.load(path, weights_only=True)['state_dict']['weight'], data)


class Trainer(mmavg.Host):
    """A host that knows what it validates on. A search can score with it too."""

    def __init__(self, data):
        super().__init__(torch.nn.Linear(2, 1, bias=False), self.measure)
        self.data, self.scores, self.logger = data, [], QUIET

    def measure(self, model):
        self.scores.append(accuracy(model.weight.detach(), self.data))
        return {'accuracy': self.scores[-1]}

    def validation_setup(self):
        return ValidationSetup(self.data, self.data, 'accuracy', 'vector', files=[self.data])

    def train(self, folder, is_plain, resumed, epochs, keeps_all, seed, secured):
        """As a plain loop, or as a trainer whose checkpoints compete. It saves before it validates.

        `secured` is called whenever all scores so far must be safe on disk.
        """
        parts = (self.model, self.measure) if is_plain else (self,)
        averager, done = mmavg.Averager(*parts, work_dir=folder, budget=2), 0
        averager.host.logger, stream = QUIET, torch.Generator().manual_seed(seed)
        if resumed:
            checkpoint = torch.load(resumed, weights_only=True)
            done = checkpoint['averager']['step'] // 8
            self.model.load_state_dict(checkpoint['state_dict'])
            averager.load_state_dict(checkpoint['averager'])
        with closing(averager):
            run = None if is_plain else averager.open()
            for epoch in range(done + 1, done + epochs + 1):
                for _ in range(8):
                    self.model.weight.data = torch.randn(1, 2, generator=stream)
                    averager.step()
                path, state = folder / f'epoch_{epoch}.pth', averager.state_dict()
                with ExitStack() if is_plain else run.saving_checkpoint(path):
                    meta = {} if is_plain else {'iter': 8 * epoch, 'mmavg_start': state['start']}
                    weights = self.model.state_dict()
                    torch.save({'meta': meta, 'state_dict': weights, 'averager': state}, path)
                    (folder / 'last_checkpoint').write_text(str(path))
                if not keeps_all and epoch > 1:
                    (folder / f'epoch_{epoch - 1}.pth').unlink(missing_ok=True)
                averager.validate()
                secured()
            best = averager.finish()
        secured()
        found = mmavg.report(folder)
        assert found.deploy == best and not found.problems


def dying_at(last_write):
    """From that write on, nothing reaches the disk. The record gets half a row."""
    writes, stack = count(), ExitStack()

    def guarded(action, last_words=lambda *_: None):
        def act(*arguments, **keywords):
            if (number := next(writes)) < last_write:
                return action(*arguments, **keywords)
            if number == last_write:
                last_words(*arguments)
            raise Killed

        return act

    def half_a_row(folder, new):
        with open(folder / RECORD, 'a') as stream:
            stream.write(rows.format_rows(new)[:40])

    stack.enter_context(suppress(Killed))
    for owner, name in ((os, 'replace'), (Path, 'rename'), (Path, 'unlink'), (torch, 'save')):
        stack.enter_context(mock.patch.object(owner, name, guarded(getattr(owner, name))))
    appending = guarded(rows.append_rows, half_a_row)
    stack.enter_context(mock.patch('mmavg.workdir.folder.append_rows', appending))
    return stack


deaths = st.one_of(st.just(10**6), st.integers(0, 30))


class FolderLife(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack = ExitStack()
        self.root = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        self.stack.enter_context(mock.patch('os.fsync'))
        self.stack.enter_context(mock.patch('mmavg.commands.search.job.find_spec', lambda _: None))
        self.names = count()
        self.folder, self.data = self.root / 'run', 'near'
        self.folder.mkdir()
        self.may_rule = set()  # After a kill, two validation sets may.
        self.floors = {}  # By validation set, the best score that must be on disk.
        self.own = None  # The scores of the run that must be named, if that is known.
        self.originals = []
        self.may_lack_scores = False  # A new run was killed before its first validation.

    @initialize(is_plain=st.booleans())
    def choose_the_trainer(self, is_plain):
        self.is_plain = is_plain

    def teardown(self):
        self.stack.close()

    def best(self, folder=None):
        with suppress(mmavg.InputError):  # Nothing has been recorded yet.
            return mmavg.report(folder or self.folder).deploy

    def data_of(self, best):
        return [data for data in POINTS if accuracy_of(best.path, data) == best.score]

    def raise_floor(self, scores):
        self.floors[self.data] = max([self.floors.get(self.data, 0), *scores])

    @rule(
        resumes=st.booleans(),
        epochs=st.integers(1, 3),
        keeps_all=st.booleans(),
        seed=st.integers(0, 99),
        last_write=deaths,
    )
    def train(self, resumes, epochs, keeps_all, seed, last_write):
        pointer, trainer = self.folder / 'last_checkpoint', Trainer(self.data)
        newest = self.folder / Path(pointer.read_text()).name if pointer.is_file() else None
        resumed = newest if resumes and newest and newest.is_file() else None
        self.may_rule.add(self.data)
        self.own = None
        self.may_lack_scores |= resumed is None

        def secured():
            self.may_lack_scores = False
            self.own = None if resumed else trainer.scores
            self.raise_floor(trainer.scores)
            self.may_rule = {self.data}

        with dying_at(last_write):
            seed += 100 * next(self.names)
            trainer.train(self.folder, self.is_plain, resumed, epochs, keeps_all, seed, secured)

    @precondition(lambda self: not self.is_plain)
    @rule()
    def change_the_validation_data(self):
        (self.data,) = POINTS.keys() - {self.data}

    @rule(index=st.integers(0, 9))
    def prune(self, index):
        best = self.best()
        spare = [p for p in sorted(self.folder.glob('*.pth')) if not best or str(p) != best.path]
        for path in spare[index : index + 1]:
            lost = {(data, accuracy_of(path, data)) for data in POINTS}
            self.floors = dict(self.floors.items() - lost)
            path.unlink()

    @rule(keeps_the_original=st.booleans())
    def copy_or_rename(self, keeps_the_original):
        old, self.folder = self.folder, self.root / f'moved_{next(self.names)}'
        (shutil.copytree if keeps_the_original else shutil.move)(old, self.folder)
        if keeps_the_original:
            self.originals.append((old, sorted(old.rglob('*'))))

    @rule(name=st.sampled_from(['resnet50.pth', 'model_2.pth', 'best.pth', 'epoch_v9.pth']))
    def drop_in_a_stranger_s_file(self, name):
        torch.save({'state_dict': {'weight': torch.full((1, 2), 50.0)}}, self.folder / name)

    @precondition(lambda self: self.floors and self.best())
    @rule(name=st.sampled_from(['model_v1.pth', 'model_v2.pth', 'epoch_77.pth']))
    def export_into_it(self, name):
        before = self.best()
        exported = mmavg.export(self.folder, self.folder / name, force=True)
        assert (exported.source, exported.score) == (before.path, before.score)
        assert self.best() == before

    def searched(self, folders, out_dir):
        request = SearchSettings(out_dir, budget=3)
        return run_search(Scoring(Trainer(self.data)), inputs_of(folders, request), request)

    @precondition(lambda self: self.floors and not self.is_plain)
    @rule(last_write=deaths)
    def search(self, last_write):
        self.own = None
        with dying_at(last_write):
            try:
                result = self.searched([self.folder], self.folder)
            except mmavg.InputError as error:
                assert 'checkpoints' in str(error)  # The run has too few.
                return
            assert result.deploy == self.best()
            if self.may_rule == {self.data}:
                self.raise_floor([result.winner['val']['accuracy']])

    @precondition(lambda self: self.floors and not self.is_plain)
    @rule()
    def make_a_soup(self):
        other, soup = self.root / 'other', self.root / 'soup'
        if not other.exists():
            Trainer('near').train(other, False, None, 1, True, 0, dict)
        result = self.searched([self.folder, other], soup)
        assert result.deploy == self.best(soup) and self.data in self.data_of(result.deploy)
        alone = (each for each in result.candidates if len(each['sources']) == 1)
        assert result.deploy.score >= max(each['val']['accuracy'] for each in alone)

    @precondition(lambda self: self.floors)
    @rule(index=st.integers(0, 999), how=st.sampled_from(['cut', 'no field', 'text']))
    def damage_a_row(self, index, how):
        path = self.folder / RECORD
        lines = path.read_text().splitlines()
        index %= len(lines)
        line = lines[index]
        lines[index] = {
            'cut': line[: len(line) // 2],
            'no field': line.replace('"step"', '"stop"'),
            'text': line.replace('"step": ', '"step": "1", "was": '),
        }[how]
        path.unlink()
        without = self.best()
        path.write_text('\n'.join(lines) + '\n')
        self.floors, self.may_rule, self.own = {}, set(POINTS), None
        assert self.best() is not None or without is None or self.may_lack_scores

    @invariant()
    def the_best_file_is_true_and_nothing_better_is_lost(self):
        files = list(self.folder.rglob('[!.]*.pth'))
        for data, floor in self.floors.items():
            assert any(accuracy_of(path, data) >= floor for path in files)
        if (best := self.best()) is None:
            assert not self.floors or self.may_lack_scores
            return
        (data,) = self.data_of(best)
        assert self.folder in Path(best.path).parents and data in self.may_rule
        assert self.own is None or best.score in self.own

    @invariant()
    def a_copy_leaves_its_original_alone(self):
        for folder, content in self.originals:
            assert sorted(folder.rglob('*')) == content


def test_a_run_s_file_that_a_second_soup_moves_aside_still_competes():
    life = FolderLife()
    life.choose_the_trainer(is_plain=False)
    try:
        for epochs, seed in ((3, 69), (1, 18)):
            life.change_the_validation_data()
            if epochs == 1:
                life.make_a_soup()
            life.train(resumes=True, epochs=epochs, keeps_all=False, seed=seed, last_write=10**6)
        life.make_a_soup()
    finally:
        life.teardown()


TestFolderLife = FolderLife.TestCase
TestFolderLife.settings = settings(
    max_examples=int(os.environ.get('MMAVG_LIVES', 100)),
    stateful_step_count=12,
    derandomize=True,
    phases=[Phase.generate],  # Shrinking takes minutes.
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
