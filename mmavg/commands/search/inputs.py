"""What a search starts from: the checkpoints of one run, or the best files of several."""

from __future__ import annotations

import zipfile
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol, Sequence

from mmavg.checkpoint import layouts
from mmavg.checkpoint.reading import DamagedFileError, read_trained
from mmavg.commands.combining import Average
from mmavg.commands.rebuilding import stored_averages
from mmavg.commands.search.budget import BudgetedSearch
from mmavg.commands.search.recipes import Recipe, explore, explore_runs
from mmavg.commands.selection import by_score, checkpoints_in
from mmavg.commands.similarity import Similarity
from mmavg.commands.sources import NonFiniteError, Source, check_finite, read_source
from mmavg.commands.targets import resolve
from mmavg.utils.errors import InputError
from mmavg.utils.ranks import on_rank_zero
from mmavg.utils.text import notices
from mmavg.workdir.checkpoints import RECORD_NAME, UNPUSHED, weight_files
from mmavg.workdir.metrics import AUTO, Preference
from mmavg.workdir.rows import MMENGINE_EMA, RAW


@dataclass(frozen=True)
class SearchSettings:
    """The arguments of `search`, once they are checked."""

    out_dir: Path
    budget: int = 40
    asked: Preference = AUTO
    update_bn: int = 0
    trust: bool = False
    allow_mismatch: bool = False


class Inputs(Protocol):
    """The files that a search makes its candidates from."""

    paths: tuple[Path, ...]
    run_folder: Path | None  # None for a soup.
    most: int  # How many candidates it may try.

    def build(self, recipe: Recipe) -> Average:
        """Make a candidate's weights."""

    def explore(self, search: BudgetedSearch[Recipe]) -> None:
        """Try candidates, the most promising first."""

    def tag_of_its_file(self, recipe: Recipe) -> str | None:
        """Tell which weights a candidate is, if testing its one file gives its score."""

    def label_of_its_file(self, recipe: Recipe) -> str:
        """Say what those weights are, where their tag does not."""


def own_folder(run: Path) -> Path:
    """Choose the folder for the record and the results, which no trainer pushes to a hub."""
    has_folders = any(path.is_dir() for path in weight_files(run))
    return run / UNPUSHED if has_folders and not (run / RECORD_NAME).is_file() else run


def inputs_of(folders: Sequence[Path], settings: SearchSettings) -> Inputs:
    """Read what a search of one run, or a soup of several, starts from."""
    return _Checkpoints(folders[0], settings) if len(folders) == 1 else _Runs(folders, settings)


class _Checkpoints:
    """A run's usable checkpoints, and the averages inside them."""

    def __init__(self, folder: Path, settings: SearchSettings) -> None:
        notices.info(f'Checking the checkpoints in {folder}')
        self.run_folder: Path | None = own_folder(folder)
        self.most = settings.budget
        self._trust = trust = settings.trust
        self._mapped: dict[Path, Source] = {}
        self.paths = tuple(filter(self._opens, on_rank_zero(lambda: checkpoints_in(folder))))
        self._stored = stored_averages(self.paths, trust) if self.paths else []
        if len(self.paths) < 2 and len(self._stored) < 2:
            raise InputError(
                f'A search needs 2 or more checkpoints, and {folder} has {len(self.paths)}. '
                f'{self._remedy_for_too_few(folder)}'
            )
        self._own_ema = layouts.own_ema_name(read_trained(self.paths[-1], trust))
        self._logged: list[Path] = []
        with suppress(InputError):  # The logged scores only say which checkpoints to try first.
            self._logged = on_rank_zero(lambda: by_score(self.paths, folder, settings.asked))

    def _remedy_for_too_few(self, folder: Path) -> str:
        remedy = "Have the next training keep more, as with CheckpointHook's max_keep_ckpts."
        if self.paths and layouts.running_averages(read_trained(self.paths[-1], self._trust)):
            return f'This run kept an average, which `mmavg report {folder}` ranks. {remedy}'
        return remedy

    def _opens(self, path: Path) -> bool:
        """Tell whether a checkpoint is whole and finite, and say so if it is not."""
        try:
            check_finite(self._read(path).weights, path)
        except (DamagedFileError, NonFiniteError, layouts.UnclearLayoutError) as error:
            notices.info(f'Left out: {error}')
            return False
        return True

    def _read(self, path: Path) -> Source:
        """Read a checkpoint. Mapped files stay open, since unpickling is slow."""
        source = self._mapped.get(path) or read_source(path, self._trust)
        if zipfile.is_zipfile(path):
            self._mapped[path] = source
        return source

    def build(self, recipe: Recipe) -> Average:
        """Make a candidate's weights."""
        return recipe.build(self._read, self._stored, self._trust)

    def explore(self, search: BudgetedSearch[Recipe]) -> None:
        """Try the checkpoints and their averages, the most promising first."""
        widths = list(dict.fromkeys(each.profile.sigma_rel for each in self._stored))
        explore(self.paths, self._logged, widths, bool(self._own_ema), search)

    def tag_of_its_file(self, recipe: Recipe) -> str | None:
        """Tell which weights a candidate is, if testing its one file gives its score."""
        kind, tag = ('stock', MMENGINE_EMA) if self._own_ema else ('single', RAW)
        return tag if recipe.kind == kind else None

    def label_of_its_file(self, recipe: Recipe) -> str:
        """Say what testing a candidate's one file scores, unless that is its raw weights."""
        return f'average of {self._own_ema}' if self._own_ema else ''


class _Runs:
    """The best file of each of several runs."""

    def __init__(self, runs: Sequence[Path], settings: SearchSettings) -> None:
        places = [run.resolve() for run in runs]
        if len(set(places)) < len(places):
            raise InputError('A run is given twice. Name each once.')
        if settings.out_dir.resolve() in places:
            raise InputError(
                f'--out-dir {settings.out_dir} is one of the runs. Choose another folder.'
            )
        if settings.budget < len(runs):
            raise InputError(f'--budget {settings.budget} cannot score {len(runs)} runs. Raise it.')
        self.run_folder: Path | None = None
        self.most = min(settings.budget, 2 * len(runs) - 1)
        targets = on_rank_zero(lambda: [resolve(run, settings.asked) for run in runs])
        self.paths = tuple(Path(each.path) for each in targets)
        self._tags = {Path(each.path): each.row.tag if each.row else RAW for each in targets}
        self._read = partial(read_source, trust=settings.trust, raw=False)
        similarity = Similarity(settings.allow_mismatch, are_scored=True)
        for path in self.paths:
            similarity.check(path, source := self._read(path))
            check_finite(source.weights, path)

    def build(self, recipe: Recipe) -> Average:
        """Make a candidate's weights."""
        return recipe.build(self._read, (), trust=False)

    def explore(self, search: BudgetedSearch[Recipe]) -> None:
        """Score each run's file, and make a greedy soup of them."""
        explore_runs(self.paths, search)

    def tag_of_its_file(self, recipe: Recipe) -> str | None:
        """Tell which weights a candidate is, if it is one run's file."""
        return self._tags[recipe.paths[0]] if recipe.is_one_file else None

    def label_of_its_file(self, recipe: Recipe) -> str:
        """Name the run's file that a candidate is."""
        return recipe.label
