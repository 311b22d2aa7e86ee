"""What a runner that is training adds to `RunnerHost`: its files, its trackers and its resume."""

from __future__ import annotations

from dataclasses import replace
from typing import Mapping, Sequence

from mmengine.runner import Runner
from mmengine.visualization import LocalVisBackend

from mmavg.checkpoint.headers import Header
from mmavg.integrations.mmengine import checks, runner_state
from mmavg.integrations.mmengine.host import RunnerHost
from mmavg.integrations.mmengine.internals import visual_backends
from mmavg.integrations.trackers import add_texts
from mmavg.training.tracks import Track
from mmavg.utils.errors import one_line
from mmavg.utils.ranks import is_rank_zero
from mmavg.workdir.folder import Position
from mmavg.workdir.importer.starts import saver_of
from mmavg.workdir.metrics import Metrics
from mmavg.workdir.record import RunRecord
from mmavg.workdir.rows import Start, best_stem


class TrainingHost(RunnerHost):
    """`resumed` is of the checkpoint that the runner goes on from."""

    def __init__(self, runner: Runner, tracks: Sequence[Track], resumed: Header | None) -> None:
        super().__init__(runner)
        self._resumed = resumed
        self.preference = runner_state.preference(runner, (track.asked for track in tracks))
        is_name_taken = any(best_stem(each.prefix) == best_stem(self.raw_tag) for each in tracks)
        self.can_save_raw = not (is_name_taken or checks.unsaveable_part(runner))
        savers = runner_state.checkpoint_hooks(runner)
        self.keeps_checkpoints = all(s.max_keep_ckpts <= 0 and not s.save_best for s in savers)

    @property
    def can_validate(self) -> bool:  # type: ignore[override]
        runner = self.runner
        return runner.val_loop is not None and runner_state.file_step(
            runner
        ) >= runner_state.val_begin(runner)

    def generators(self) -> Sequence[object]:
        return [getattr(self.runner.val_loop, 'dataloader', None)]

    def new_start(self, record: RunRecord, at: Position) -> Start:
        start = replace(super().new_start(record, at), log=self.runner.timestamp)
        begin, shift = runner_state.phase_begin(self.runner), runner_state.phase_shift(self.runner)
        start = replace(start, phase_begin=begin, phase_shift=shift)
        if (resumed := self._resumed) is None:
            return start
        parent = saver_of(record, resumed) or record.starts.get(resumed.run_id or '')
        if parent is None:  # It was saved in another folder, or before there were records.
            return replace(start, run=resumed.run_id or start.run)
        return replace(start, run=parent.run, parent=parent.id)

    def log_best(self, numbers: Metrics, texts: Mapping[str, str]) -> None:
        step = runner_state.file_step(self.runner)
        for backend in visual_backends(self.runner) if is_rank_zero() else ():
            try:
                # The local log holds validations, and tools would take this row for one.
                if not isinstance(backend, LocalVisBackend):
                    backend.add_scalars(dict(numbers), step)
                    add_texts(backend.experiment, texts, step)
            except Exception as error:  # Each backend has errors of its own.
                name = type(backend).__name__
                self.logger.warning(f'{name} refused the best file: {one_line(error)}')
