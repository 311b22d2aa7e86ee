"""What a runner that is training adds to `RunnerHost`: its files, its trackers and its resume."""

from __future__ import annotations

import math
import os
import shlex
from dataclasses import replace
from typing import Mapping, Sequence

from mmengine.runner import Runner
from mmengine.visualization import LocalVisBackend

from mmavg.checkpoint.headers import Header
from mmavg.integrations.mmengine import checks, facts
from mmavg.integrations.mmengine.host import RunnerHost
from mmavg.integrations.mmengine.internals import visual_backends
from mmavg.integrations.mmengine.schedules.phase import phase_settings
from mmavg.integrations.trackers import add_texts
from mmavg.training.tracks import Track
from mmavg.utils.errors import one_line
from mmavg.utils.ranks import is_rank_zero, world_size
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
        self.preference = facts.preference(runner, (track.asked for track in tracks))
        is_name_taken = any(best_stem(each.prefix) == best_stem(self.raw_tag) for each in tracks)
        self.can_save_raw = not (is_name_taken or checks.unsaveable_part(runner))
        savers = facts.checkpoint_hooks(runner)
        self.keeps_checkpoints = all(s.max_keep_ckpts <= 0 and not s.save_best for s in savers)

    @property
    def can_validate(self) -> bool:  # type: ignore[override]
        runner = self.runner
        return runner.val_loop is not None and facts.file_step(runner) >= facts.val_begin(runner)

    def generators(self) -> Sequence[object]:
        return [getattr(self.runner.val_loop, 'dataloader', None)]

    def new_start(self, record: RunRecord, at: Position) -> Start:
        start = replace(super().new_start(record, at), log=self.runner.timestamp)
        if (resumed := self._resumed) is None:
            return start
        parent = saver_of(record, resumed) or record.starts.get(resumed.run_id or '')
        if parent is None:  # It was saved in another folder, or before there were records.
            return replace(start, run=resumed.run_id or start.run)
        return replace(start, run=parent.run, parent=parent.id)

    def how_to_go_on(self, at: Position) -> tuple[str, str]:
        """Commands that start from the config which the run has dumped."""
        cfg, ranks, total = self.runner.cfg, world_size(), at.total or 0
        name = os.path.basename(cfg.filename) if cfg.filename else f'{self.runner.timestamp}.py'
        program = 'mmavg' if ranks == 1 else f'torchrun --nproc-per-node {ranks} -m mmavg'
        config = shlex.quote(name).replace('$', '$$')
        resume = f'{program} train $folder/{config} --work-dir $folder --resume'
        added = math.ceil(total / 2)
        if cfg.get('train_cfg') and (phase := phase_settings(cfg)):
            return resume, f'{resume} --swa {phase["epochs"] + added}'
        key = 'max_epochs' if at.unit == 'epoch' else 'max_iters'
        return resume, f'{resume} --cfg-options train_cfg.{key}={total + added}'

    def log_best(self, numbers: Metrics, texts: Mapping[str, str]) -> None:
        step = facts.file_step(self.runner)
        for backend in visual_backends(self.runner) if is_rank_zero() else ():
            try:
                # The local log holds validations, and tools would take this row for one.
                if not isinstance(backend, LocalVisBackend):
                    backend.add_scalars(dict(numbers), step)
                    add_texts(backend.experiment, texts, step)
            except Exception as error:  # Each backend has errors of its own.
                name = type(backend).__name__
                self.logger.warning(f'{name} refused the best file: {one_line(error)}')
