"""One start's rows and files in the work dir. Only rank 0 has them."""

from __future__ import annotations

import logging
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

from mmengine import fileio
from mmengine.logging import print_log

from mmavg.checkpoint.format import AveragedInfo, Checkpoint, write_weights
from mmavg.checkpoint.headers import Header
from mmavg.checkpoint.resuming import OutDir
from mmavg.checkpoint.work_dir import best_name
from mmavg.errors import WriteError, one_line
from mmavg.files import atomic_write, fingerprint, is_remote, remove_partial_files
from mmavg.hooks.plan import Plan
from mmavg.record.keeper import Keeper
from mmavg.record.metrics import Criterion, Metrics
from mmavg.record.rows import File, RunRecord, Start, Validation
from mmavg.record.verdict import in_words


class Position(NamedTuple):
    step: int
    epoch: int
    iteration: int


class RunFiles:
    def __init__(
        self,
        folder: Path,
        start: Start,
        resumed: Header | None,
        prefixes: Sequence[str],
        out_dirs: Sequence[OutDir],
    ) -> None:
        self._folder = folder
        self._remotes = [each for each in out_dirs if is_remote(each.path)]
        for prefix in prefixes:
            for name in (best_name(prefix), f'{prefix}model_[0-9]*.pth'):
                remove_partial_files(folder, name)
            self._fetch(folder / best_name(prefix))
        self.keeper = Keeper(folder)
        self.start = start if resumed is None else _continuing(start, resumed, self.keeper.record)
        self._resumed_at = resumed and resumed.iteration
        self.keeper.add(self.start)

    @property
    def knows_the_past(self) -> bool:
        """Whether the record would show a validation of the resumed checkpoint."""
        parent = self.keeper.record.starts.get(self.start.parent or '')
        return parent is not None and bool(parent.log)

    def _owner(self, at: Position) -> str:
        """The start that trained these weights, which until the first step is the resumed one."""
        return (at.iteration == self._resumed_at and self.start.parent) or self.start.id

    def scores_at(self, at: Position, weights: str) -> dict[str, Metrics]:
        """What was scored of these very weights: '' for a validation, or a closing pass's label."""
        return {
            row.label if row.closing else '': row.metrics
            for row in self.keeper.record.validations
            if (row.start, row.step, row.weights) == (self._owner(at), at.step, weights)
            and row.iteration in (None, at.iteration)
        }

    def note_validation(
        self, at: Position, weights: str, metrics: Metrics, label: str = '', closing: bool = False
    ) -> None:
        owners = (self._owner(at), self.start.run)
        self.keeper.add(Validation(*owners, weights, at.step, metrics, *at[1:], label, closing))

    def _note_file(self, path: str, at: Position, weights: str, info: AveragedInfo | None) -> None:
        place = self.keeper.record.stored_path(path), fingerprint(path) or ''
        row = File(self._owner(at), self.start.run, weights, at.step, *place, at.iteration)
        self.keeper.add(replace(row, label=in_words(info), metrics=info.metrics) if info else row)

    def has_file(self, at: Position, weights: str) -> bool:
        """Whether a numbered file or a checkpoint of these very weights is on disk."""
        return any(
            (row.start, row.weights) == (self._owner(at), weights)
            and (row.step == at.step if row.iteration is None else row.iteration == at.iteration)
            and row.path != best_name(weights)
            and self.keeper.row_of(self._folder / row.path) is not None
            for row in self.keeper.record.files
        )

    def make_way_for_checkpoint(self, path: Path) -> None:
        """A forgotten --resume must not cost the earlier run its best file."""
        row = self.keeper.row_of(path)
        if row is not None and row.run != self.start.run and self.keeper.is_best(path):
            self.keeper.set_aside(path)

    def note_checkpoint(self, path: str, at: Position, weights: str) -> None:
        if is_remote(path) or Path(path).is_file():  # Not a folder of shards.
            self._note_file(path, at, weights, None)

    def _own_row(self, path: Path) -> File | None:
        row = self.keeper.row_of(path)
        return row if row is not None and row.run == self.start.run else None

    def improves(self, prefix: str, metrics: Metrics, criterion: Criterion | None) -> bool:
        """Whether these scores belong in the best file. Without a criterion: if it has none."""
        best = self._own_row(self._folder / best_name(prefix))
        if criterion is None:
            return best is None or not best.metrics
        return criterion.merit(metrics) > criterion.merit(best.metrics if best else None)

    def write(
        self, checkpoint: Checkpoint, info: AveragedInfo, at: Position, names: Sequence[str]
    ) -> WriteError | None:
        """Try each name, and return a failure, so that one bad name costs only its own file."""
        failure = None
        for path in (self._folder / name for name in names):
            try:
                self._make_way(path, info)
                write_weights(checkpoint, path)
                self._note_file(str(path), at, info.prefix or '', info)
                self._upload(path)
            except WriteError as error:
                failure = error
        return failure

    def _make_way(self, path: Path, info: AveragedInfo) -> None:
        """A run replaces only its own files, and none that is its best with other weights."""
        row = self._own_row(path)
        is_numbered = path.name != best_name(info.prefix or '')
        differs = row and is_numbered and row.metrics != info.metrics
        if path.is_file() and (row is None or (differs and self.keeper.is_best(path))):
            self.keeper.set_aside(path)

    def prune(self, plan: Plan, step: int, criterion: Criterion | None) -> None:
        """Delete this run's older numbered files, but not one that the best file failed to take."""
        if plan.max_keep <= 0:
            return
        paths = self._folder.glob(f'{plan.prefix}model_[0-9]*.pth')
        rows = (row for row in map(self._own_row, paths) if row and row.weights == plan.prefix)
        # The latest first. What a resume from an earlier step has outdated comes last.
        own = sorted(rows, key=lambda row: ((row.step or 0) <= step, row.step), reverse=True)
        spare = None
        if plan.keeps_best and criterion is not None and own:
            leader = max(own, key=lambda row: criterion.merit(row.metrics))
            spare = leader if self.improves(plan.prefix, leader.metrics or {}, criterion) else None
        for row in own[plan.max_keep :]:
            if row is not spare:
                (self._folder / row.path).unlink()
                for remote in self._remotes:
                    with _reporting(f'remove {row.path} from {remote.path}'):
                        fileio.remove(f'{remote.path}/{row.path}', remote.backend_args)

    def _upload(self, path: Path) -> None:
        for remote in self._remotes:
            with _reporting(f'copy {path.name} to {remote.path}'):
                fileio.put(path.read_bytes(), f'{remote.path}/{path.name}', remote.backend_args)

    def _fetch(self, path: Path) -> None:
        """On a new machine, the score to beat is beside the remote checkpoints."""
        for remote in self._remotes:
            source = f'{remote.path}/{path.name}'
            with _reporting(f'fetch {source}'):
                if not path.exists() and fileio.exists(source, remote.backend_args):
                    with atomic_write(path) as stream:
                        stream.write(fileio.get(source, remote.backend_args))


@contextmanager
def _reporting(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each backend has errors of its own.
        print_log(f'Could not {action}: {one_line(error)}', 'current', logging.WARNING)


def _continuing(start: Start, resumed: Header, record: RunRecord) -> Start:
    """`start` as a part of the run that saved the resumed checkpoint."""
    # An imported start is named after its log folder, or without one after its run.
    names = (resumed.start, resumed.log, resumed.run_id)
    parent = next((record.starts[name] for name in names if name in record.starts), None)
    if parent is None:  # It was saved in another folder, or before there were records.
        return replace(start, run=resumed.run_id or start.run)
    return replace(start, run=parent.run, parent=parent.id)
