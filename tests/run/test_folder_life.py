"""Random lives of a work dir, against a model of what it should hold.

The weights are one vector, and each validation set scores it by its distance from a point.
MMAVG_LIVES=5000 runs many more of them.
"""

import logging
import os
import shutil
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from unittest import mock

import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from support.plain import Killed

import mmavg
from mmavg.averaging.weights import Saved
from mmavg.checkpoint.format import KEY, ROWS_KEY, START_KEY, save_torch, track_states, weights_file
from mmavg.checkpoint.headers import header_of
from mmavg.checkpoint.reading import read_checkpoint
from mmavg.commands.search import candidates_of
from mmavg.commands.searching import SearchSettings, run_search
from mmavg.training.cadence import ThinningCadence
from mmavg.training.course import Extent
from mmavg.training.host import Host
from mmavg.training.run import Plan, Run
from mmavg.training.tracks import WidthsTrack
from mmavg.workdir import record as rows
from mmavg.workdir.checkpoints import RECORD_NAME
from mmavg.workdir.folder import Position, new_start
from mmavg.workdir.importer import load_record
from mmavg.workdir.metrics import AUTO
from mmavg.workdir.ranking import rank_files
from mmavg.workdir.validation_id import ValidationSetup

POINTS = {'near': 0.0, 'far': 3.0}
QUIET = logging.getLogger('folder life')
QUIET.disabled = True


def accuracy(vector, data):
    return 1 / (1 + (vector.double() - POINTS[data]).norm().item())


def accuracy_of(path, data):
    return accuracy(read_checkpoint(path)['state_dict']['weight'], data)


class Trainer(Host):
    """It saves before it validates, as MMEngine does. It is a search's judge too."""

    ending, logger, refresh_batches, preference = '.pth', QUIET, 0, AUTO

    def __init__(self, data):
        self.model, self.data, self.scores = torch.nn.Linear(2, 1, bias=False), data, []

    def measure(self):
        return ValidationSetup(self.data, self.data, 'accuracy', 'vector', files=[self.data])

    def conditions(self, is_refreshed):
        return ''

    def why_not_test(self):
        return 'there is no test split'

    def score(self, weights=None, prefix=''):
        if weights is not None:
            weights.copy_to(self.model)
        self.scores.append(accuracy(self.model.weight.detach(), self.data))
        return {'accuracy': self.scores[-1]}

    def writer(self):
        weights = self.model.state_dict()
        return lambda path, meta: save_torch(weights_file(weights, meta), path)

    def read(self, path):
        return Saved(read_checkpoint(path)['state_dict'], path)

    def train(self, folder, resumed, epochs, keeps_all, seed, secured):
        """`secured` is called whenever all scores so far must be safe on disk."""
        cadence, stream = ThinningCadence(1, 1, 999), torch.Generator().manual_seed(seed)
        track = WidthsTrack(self.model, mmavg.Power(0.05), cadence, False, budget=2)
        done, header = 0, None
        if resumed:
            checkpoint = read_checkpoint(resumed)
            header, done = header_of(checkpoint), checkpoint['meta']['epoch']
            self.model.load_state_dict(checkpoint['state_dict'])
            track.resume(track_states(checkpoint)['swa_'], 8 * done)
        plan, end = Plan('', 'swa_', track, max_keep=1), done + epochs
        start = replace(new_start('epoch', AUTO, self.measure()), step=done)
        run = Run(self, [plan], folder, start, Extent(done, end, 'epoch'), header)
        self.run = run.start.run
        try:
            for epoch in range(done + 1, end + 1):
                for step in range(8 * epoch - 7, 8 * epoch + 1):
                    self.model.weight.data = torch.randn(1, 2, generator=stream)
                    run.sample(plan, step)
                run.advance(epoch, Extent(epoch, end, 'epoch'))
                at = Position(epoch, epoch, step)
                self._save(run, folder / f'epoch_{epoch}.pth', at)
                if not keeps_all and epoch > 1:
                    (folder / f'epoch_{epoch - 1}.pth').unlink(missing_ok=True)
                run.validate(at, self.score())
                secured()
            run.finish(at, validates=True)
            secured()
            assert not rank_files(load_record(folder)).problems
        finally:
            run.close()

    def _save(self, run, path, at):
        meta = {'epoch': at.epoch, 'iter': at.iteration, START_KEY: run.start.id}
        checkpoint = {
            'meta': {**meta, ROWS_KEY: rows.format_rows([run.start])},
            'state_dict': self.model.state_dict(),
            KEY: {prefix: state.stored() for prefix, state in run.states().items()},
        }
        with run.saving_checkpoint(path, at):
            torch.save(checkpoint, path)
            (path.parent / 'last_checkpoint').write_text(str(path))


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
        with open(folder / RECORD_NAME, 'a') as stream:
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
        self.stack.enter_context(mock.patch('mmavg.commands.searching.find_spec', lambda _: None))
        self.names = count()
        self.folder, self.data = self.root / 'run', 'near'
        self.folder.mkdir()
        self.may_rule = set()  # After a kill, two yardsticks may.
        self.floors = {}  # By yardstick, the best score that must be on disk.
        self.newest = set()  # The run that must be named, unless a kill has left that open.
        self.originals = []

    def teardown(self):
        self.stack.close()

    def best(self, folder=None):
        return rank_files(load_record(folder or self.folder)).best

    def yardstick_of(self, best):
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

        self.newest = set()

        def secured():
            self.newest = {trainer.run}
            self.raise_floor(trainer.scores)
            self.may_rule = {self.data}

        with dying_at(last_write):
            seed += 100 * next(self.names)
            trainer.train(self.folder, resumed, epochs, keeps_all, seed, secured)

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

    @precondition(lambda self: self.floors)
    @rule(name=st.sampled_from(['model_v1.pth', 'model_v2.pth', 'epoch_77.pth']))
    def export_into_it(self, name):
        before = self.best()
        exported = mmavg.export(self.folder, self.folder / name, force=True)
        assert (exported.source, exported.score) == (before.path, before.score)
        assert self.best() == before

    def searched(self, folders, out_dir):
        request = SearchSettings(out_dir, budget=3)
        return run_search(Trainer(self.data), candidates_of(folders, request), request)

    @precondition(lambda self: self.floors)
    @rule(last_write=deaths)
    def search(self, last_write):
        if not any(self.folder.glob('epoch_?.pth')):
            return
        with dying_at(last_write):
            result = self.searched([self.folder], self.folder)
            assert result.deploy == self.best()
            if self.may_rule == {self.data}:
                self.raise_floor([result.winner['val']['accuracy']])

    @precondition(lambda self: self.floors)
    @rule()
    def make_a_soup(self):
        other, soup = self.root / 'other', self.root / 'soup'
        if not other.exists():
            Trainer('near').train(other, None, 1, True, 0, dict)
        result = self.searched([self.folder, other], soup)
        assert result.deploy == self.best(soup) and self.data in self.yardstick_of(result.deploy)
        alone = (each for each in result.candidates if len(each['sources']) == 1)
        assert result.deploy.score >= max(each['val']['accuracy'] for each in alone)

    @precondition(lambda self: self.floors)
    @rule(index=st.integers(0, 999), how=st.sampled_from(['cut', 'no field', 'text']))
    def damage_a_row(self, index, how):
        path = self.folder / RECORD_NAME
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
        known_without, self.newest = {file.path for file in load_record(self.folder).files}, set()
        path.write_text('\n'.join(lines) + '\n')
        damaged, self.floors, self.may_rule = self.best(), {}, set(POINTS)
        if without and without.score is not None:
            assert damaged is not None
        assert known_without <= {file.path for file in load_record(self.folder).files}

    @invariant()
    def the_verdict_is_true_and_nothing_better_is_lost(self):
        result = rank_files(record := load_record(self.folder))
        for data, floor in self.floors.items():
            assert any(accuracy_of(record.locate(file), data) >= floor for file in record.files)
        if (best := result.best) is None:
            assert not self.floors
            return
        assert self.folder in Path(best.path).parents and self.newest <= {result.file.run}
        if best.score is None:
            assert not self.newest and accuracy_of(best.path, 'near') > 0.1  # No stranger.
            return
        (data,) = self.yardstick_of(best)
        assert data in self.may_rule
        raw = [file for file in result.ranking if file.tag == 'raw']
        assert all(best.score >= accuracy_of(record.locate(file), data) for file in raw)

    @invariant()
    def a_copy_leaves_its_original_alone(self):
        for folder, content in self.originals:
            assert sorted(folder.rglob('*')) == content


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
