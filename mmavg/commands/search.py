"""Finding the best average of a run's checkpoints, or the best soup of several runs."""

from __future__ import annotations

import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Mapping, Sequence

from mmavg.checkpoint import layouts
from mmavg.checkpoint.reading import DamagedFileError, read_trained
from mmavg.commands.candidates import Candidate, explore, explore_runs
from mmavg.commands.combining import Average
from mmavg.commands.rebuilding import stored_averages
from mmavg.commands.result import preference
from mmavg.commands.scorers import host_for
from mmavg.commands.searching import Candidates, SearchResult, SearchSettings, run_search
from mmavg.commands.selection import by_score, checkpoints_in
from mmavg.commands.similarity import Similarity
from mmavg.commands.sources import NonFiniteError, Source, check_finite, read_source
from mmavg.commands.targets import resolve
from mmavg.training.budget import BudgetedSearch
from mmavg.utils.errors import InputError, check_int
from mmavg.utils.files import PathLike
from mmavg.utils.ranks import on_rank_zero
from mmavg.utils.text import notices
from mmavg.workdir.checkpoints import RECORD_NAME, UNPUSHED, run_folder, weight_files
from mmavg.workdir.rows import MMENGINE_EMA, RAW


def search(
    config: Any,
    *work_dirs: PathLike,
    out_dir: PathLike | None = None,
    budget: int = 40,
    metric: str = 'auto',
    rule: str | None = None,
    update_bn: int = 0,
    cfg_options: Mapping[str, object] | None = None,
    trust_checkpoints: bool = False,
    allow_mismatch: bool = False,
    test_dataset: object = None,
) -> SearchResult:
    """Score averages of a finished run's checkpoints on the validation set, and name the best.

    In order, it scores:

    1. The baseline: the last checkpoint, the best by its logged score, and their trainer's own EMA.
    2. Power EMAs, rebuilt from the stored ones if there are any, with a third of the budget.
    3. Means of the last 2, 3, 4, 6, 8, 12, ... checkpoints, with another third.
    4. Single checkpoints, the best first, and a greedy soup of them.
    5. The best average with a BatchNorm refresh, if such layers train and the budget is 4 or more.

    The best average is written as `swa_search_best`, also where a checkpoint beats it.

    Truncated and non-finite checkpoints are left out. A config's scores are kept for the next call,
    unless it, a checkpoint or an annotation file changes.

    The winner competes with the run's files if it was scored on the run's validation, also with
    corrected annotations. Where the run does not tell its validation, its best file must score here
    as it did, to within 0.002 or 0.2%. That also shows a Scorer's own name for the run's key. If it
    has no such score, its own key ranks the run's files from then on.

    The result has the `baseline`, the `winner`, their `difference` and the run's best file as
    `deploy`.

    Args:
        config: What to score with: an MMEngine config or its path, a `Scorer` or a Hugging Face
            Trainer.
        work_dirs: One run, or several for a soup of their best files.
        out_dir: For the results. The default is the one work dir.
        budget: The most candidates to score. The last and the best checkpoint always are.
        metric, rule: The key that ranks files, and `'greater'` or `'less'`. Both are inferred.
        update_bn: The training batches on which to estimate each average's BatchNorm statistics.
        cfg_options: Settings that override the config's, such as `{'model.test_cfg.nms_pre': 500}`.
        trust_checkpoints: Load files with any objects, which runs any code that they hold.
        allow_mismatch: Go on although the files differ in their classes or settings.
        test_dataset: For a Trainer: a test split, on which the winner and the baseline are scored.
    """
    folders = [run_folder(each) for each in work_dirs]
    if not folders:
        raise InputError('Give the work dir of a run, or several for a soup.')
    if len(folders) > 1 and out_dir is None:
        raise InputError('A soup belongs to none of its runs. Say where it goes with --out-dir.')
    settings = SearchSettings(
        Path(out_dir or _own_folder(folders[0])).expanduser(),
        check_int('--budget', budget, 1),
        preference(metric, rule),
        check_int('--update-bn', update_bn, 0),
        trust_checkpoints,
        allow_mismatch,
    )
    opening = host_for(config, cfg_options, trust_checkpoints, ('val', 'test'), test_dataset)
    sources = candidates_of(folders, settings)
    with opening as host:
        return run_search(host, sources, settings)


def _own_folder(run: Path) -> Path:
    """For the record and the results. A trainer that saves folders may push what lies beside."""
    has_folders = any(path.is_dir() for path in weight_files(run))
    return run / UNPUSHED if has_folders and not (run / RECORD_NAME).is_file() else run


def candidates_of(folders: Sequence[Path], settings: SearchSettings) -> Candidates:
    return _Checkpoints(folders[0], settings) if len(folders) == 1 else _Runs(folders, settings)


class _Checkpoints:
    """A run's usable checkpoints, and the averages inside them."""

    def __init__(self, folder: Path, settings: SearchSettings) -> None:
        notices.info(f'Checking the checkpoints in {folder}')
        self.run_folder: Path | None = _own_folder(folder)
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
        self._has_own_ema = layouts.has_own_ema(read_trained(self.paths[-1], trust))
        self._logged: list[Path] = []
        with suppress(InputError):  # The logged scores only say which checkpoints to try first.
            self._logged = on_rank_zero(lambda: by_score(self.paths, folder, settings.asked))

    def _remedy_for_too_few(self, folder: Path) -> str:
        remedy = "Have the next training keep more, as with CheckpointHook's max_keep_ckpts."
        if self.paths and layouts.running_averages(read_trained(self.paths[-1], self._trust)):
            return f'This run kept an average, which `mmavg report {folder}` ranks. {remedy}'
        return remedy

    def _opens(self, path: Path) -> bool:
        try:
            check_finite(self._read(path).weights, path)
        except (DamagedFileError, NonFiniteError, layouts.UnclearLayoutError) as error:
            notices.info(f'Left out: {error}')
            return False
        return True

    def _read(self, path: Path) -> Source:
        """Unpickling is slow, so mapped files stay open. The system can drop their pages."""
        source = self._mapped.get(path) or read_source(path, self._trust)
        if zipfile.is_zipfile(path):
            self._mapped[path] = source
        return source

    def build(self, candidate: Candidate) -> Average:
        return candidate.build(self._read, self._stored, self._trust)

    def explore(self, search: BudgetedSearch[Candidate]) -> None:
        widths = list(dict.fromkeys(each.profile.sigma_rel for each in self._stored))
        explore(self.paths, self._logged, widths, self._has_own_ema, search)

    def tag_of_its_file(self, candidate: Candidate) -> str | None:
        kind, tag = ('stock', MMENGINE_EMA) if self._has_own_ema else ('single', RAW)
        return tag if candidate.kind == kind else None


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

    def build(self, candidate: Candidate) -> Average:
        return candidate.build(self._read, (), trust=False)

    def explore(self, search: BudgetedSearch[Candidate]) -> None:
        explore_runs(self.paths, search)

    def tag_of_its_file(self, candidate: Candidate) -> str | None:
        return self._tags[candidate.paths[0]] if candidate.is_one_file else None
