"""One hook's files in the work dir. Only rank 0 touches them."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable, Mapping

from mmengine.logging import print_log
from mmengine.runner import Runner

from mmavg.checkpoint.format import averaged_info, write_averaged
from mmavg.checkpoint.work_dir import averaged_files, best_name, model_name, peek_info
from mmavg.errors import WriteError
from mmavg.files import partial_name
from mmavg.ranks import on_rank_zero
from mmavg.scoring.metrics import Criterion, scalars


class AveragedFiles:
    """A file says which run wrote it, so what an earlier run left is not beaten or pruned."""

    def __init__(self, work_dir: str, prefix: str, max_keep: int) -> None:
        self._folder = Path(work_dir)
        self._prefix = prefix
        self._max_keep = max_keep
        self._run_id = ''
        self.best_path = self._folder / best_name(prefix)
        # What the best and the latest file of this run say of themselves.
        self.best: dict[str, Any] | None = None
        self.latest: dict[str, Any] | None = None

    def model_path(self, step: int) -> Path:
        return self._folder / model_name(self._prefix, step)

    def recorded_run_id(self) -> str | None:
        return on_rank_zero(lambda: (peek_info(self.best_path) or {}).get('run_id'))

    def start(self, runner: Runner, run_id: str, resumed_at: int) -> None:
        self._run_id = run_id
        self.best, self.latest = on_rank_zero(lambda: self._take_stock(runner, resumed_at))

    def _take_stock(self, runner: Runner, resumed_at: int) -> tuple[Any, Any]:
        for name in (best_name(self._prefix), f'{self._prefix}model_[0-9]*.pth'):
            for leftover in filter(Path.is_file, self._folder.glob(partial_name(name))):
                leftover.unlink()
        if not resumed_at:
            return None, None
        if self.best_path.is_file() and peek_info(self.best_path) is None:
            aside = self.best_path.with_name(f'{self.best_path.name}.{runner.timestamp}.unread')
            self.best_path.rename(aside)
            runner.logger.warning(f'Cannot read the score to beat; the file is now {aside}.')
        return self._own(self.best_path), self._own(self.model_path(resumed_at))

    def _own(self, path: Path) -> dict[str, Any] | None:
        info = peek_info(path)
        return info if info is not None and info.get('run_id') == self._run_id else None

    def write(
        self,
        make_checkpoint: Callable[[], dict[str, Any]],
        step: int,
        scores: Mapping[str, Any],
        criterion: Criterion | None,
    ) -> None:
        self.best, self.latest, failure = on_rank_zero(
            lambda: self._write(make_checkpoint(), step, scalars(scores), criterion)
        )
        if failure is not None:
            raise failure

    def _write(
        self, checkpoint: dict[str, Any], step: int, scores: Any, criterion: Criterion | None
    ) -> tuple[Any, Any, WriteError | None]:
        info, failure = averaged_info(checkpoint), None
        # The best file first: after a kill, a numbered file then shows that both are done.
        if criterion is not None and self._improves(scores, criterion):
            try:
                write_averaged(checkpoint, self.best_path)
                self.best = info
                print_log(
                    f'The best {self._prefix} average so far, with {criterion.key} '
                    f'{criterion.score(scores):.4f}, is saved to {self.best_path.name}.',
                    'current',
                )
            except WriteError as error:
                failure = error
        try:
            write_averaged(checkpoint, self.model_path(step))
            self.latest = info
            self._prune(step)
        except WriteError as error:
            failure = error
        return self.best, self.latest, failure

    def _improves(self, scores: Mapping[str, float], criterion: Criterion) -> bool:
        to_beat = criterion.score(self.best['metrics']) if self.best else None
        return criterion.merit(criterion.score(scores)) > criterion.merit(to_beat)

    def _prune(self, step: int) -> None:
        if self._max_keep > 0:
            files = averaged_files(self._folder, self._prefix)
            own = [path for number, path in files.items() if number <= step and self._own(path)]
            for path in own[: -self._max_keep]:
                path.unlink()
