"""What `mmavg average` is asked for, and carrying it out."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Sequence

from mmengine.config import Config

from mmavg.averaging.methods import Method, Power, Uniform, Weighted, format_method
from mmavg.checkpoint.format import write_weights
from mmavg.errors import InputError, check_int
from mmavg.offline import selection
from mmavg.offline.average import Average, Source, average_files, average_from_state, read_source
from mmavg.offline.export import check_output
from mmavg.offline.kinship import Kinship
from mmavg.offline.offline_scorer import open_scorer, refreshed
from mmavg.offline.progress import Progress
from mmavg.offline.rebuilding import rebuild, stored_averages
from mmavg.record.metrics import Wanted
from mmavg.record.verdict import NO_WISH


@dataclass(frozen=True)
class AverageRequest:
    """The fields are the command's flags. `sources` are checkpoints, or one work dir."""

    sources: Sequence[Path]
    last: int | None = None
    range: Sequence[int] | None = None
    best: int | None = None
    wanted: Wanted = NO_WISH
    from_state: str | None = None
    sigma_rel: float | None = None
    weights: Sequence[float] | None = None
    copy: Sequence[str] = ()
    cfg: Config | None = None
    update_bn: int = 0
    trust: bool = False

    @property
    def _folder(self) -> Path | None:
        return self.sources[0] if len(self.sources) == 1 and self.sources[0].is_dir() else None

    def write(self, out: Path, force: bool = False) -> str:
        """Return a line that says what was written."""
        check_output(out, force)
        if check_int('--update-bn', self.update_bn, 0) and self.cfg is None:
            raise InputError('--update-bn needs the model and its training data. Add --config.')
        if self._folder is not None:
            paths = selection.checkpoints_in(self._folder)
        else:
            paths = selection.in_training_order(self.sources)
        if any(out.resolve() == path.resolve() for path in paths):
            raise InputError(f'{out} is one of the checkpoints. Choose another file name.')
        average = self._average(paths)
        if self.cfg is not None:
            average = self._fitted(average, self.cfg)
        write_weights(average.as_checkpoint(), out)
        info, method = average.info, format_method(average.info.method)
        sources = selection.span(list(map(Path, info.sources or ())))
        return f'Wrote {out}: {method} over {info.n_averaged} samples, from {sources}.'

    def _average(self, paths: list[Path]) -> Average:
        if self.from_state is not None:
            if self.sigma_rel is not None or self.weights or not (self._folder or len(paths) == 1):
                raise InputError(
                    '--from-state takes one checkpoint, and no --sigma-rel or --weights.'
                )
            return average_from_state(paths[-1], self.from_state or None, self.trust)
        if self.sigma_rel is not None and (self.last, self.range, self.best) == (None, None, None):
            stored = stored_averages(paths, self.trust)
            if len({each.path.parent for each in stored}) == 1 and len(stored) > 1:
                return rebuild(stored, self.sigma_rel, self.trust, self.copy)
        paths = self._select(paths)
        kinship, progress = Kinship(), Progress(len(paths), quiet_seconds=3)

        def read(path: Path) -> Source:
            source = read_source(path, self.trust)
            kinship.meet(path, source)
            progress.advance(path.name)
            return source

        return average_files(paths, self._method(paths), read, self.copy)

    def _select(self, paths: list[Path]) -> list[Path]:
        if self.last is not None:
            return selection.last(paths, self.last)
        if self.range is not None:
            return selection.in_range(paths, *self.range)
        if self.best is not None:
            return selection.best(paths, self.best, self._folder or paths[0].parent, self.wanted)
        if self._folder and self.sigma_rel is None:
            raise InputError(
                f'Say which of {selection.span(paths)} to average: --last K, --range A B or '
                '--best K. Or let `mmavg search` choose.'
            )
        if len(paths) < 2:
            raise InputError(
                f'{paths[0]} is the only checkpoint. Give two or more, or --from-state.'
            )
        return paths

    def _method(self, paths: list[Path]) -> Method:
        if self.weights is None:
            return Uniform() if self.sigma_rel is None else Power(self.sigma_rel)
        if len(self.weights) != len(paths):
            raise InputError(
                f'--weights has {len(self.weights)} values for {len(paths)} files: '
                f'{selection.span(paths)}. Give one for each.'
            )
        as_given = [path for path in self.sources if path in paths] or paths
        return Weighted([self.weights[as_given.index(path)] for path in paths])

    def _fitted(self, average: Average, cfg: Config) -> Average:
        """Checked against the config's model, and refreshed if that was asked for."""
        with open_scorer(cfg) as scorer:
            average.weights.copy_to(scorer.runner.model)
            if self.update_bn:
                average = refreshed(scorer, average, self.update_bn)
        weights, meta = average.source
        return replace(average, source=Source(weights, {'cfg': cfg.pretty_text, **meta}))
