"""Rows for a run that another trainer than MMEngine made without mmavg."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from mmavg.checkpoint.format import KEY
from mmavg.checkpoint.reading import read_trained
from mmavg.utils.errors import InputError
from mmavg.utils.fingerprints import fingerprint
from mmavg.workdir.checkpoints import trainer_folder
from mmavg.workdir.reading import recover_from_files
from mmavg.workdir.record import RunRecord
from mmavg.workdir.rows import MMENGINE_EMA, RAW, File, Milestone, Start, Validation
from mmavg.workdir.trainers import TrainerRun, trainer_run
from mmavg.workdir.validation_id import digest


def complete_from_trainer(record: RunRecord) -> bool:
    """Add the folder's newest run, unless the record has it. False if no layout fits.

    These rows are never stored, so a run that goes on is read anew.
    """
    try:
        run = trainer_run(trainer_folder(record.folder))
    except InputError:
        if not record.trainings:
            raise
        return False  # The record tells its own run without them.
    if run is None:
        return False
    recover_from_files(record)
    if not _is_recorded(run, record):
        if run.flaw:
            raise InputError(run.flaw)
        _add(run, record)
    return True


def _is_recorded(run: TrainerRun, record: RunRecord) -> bool:
    """Tell whether the record has that run already.

    A recorded run's checkpoints do not compete: `raw_best` has the weights that were scored.
    """
    newest, scores = run.saved[-1].path, run.scores.get(max(run.scores, default=0), {})
    if not record.trainings:
        return False
    has_state = False
    with suppress(InputError):
        has_state = KEY in read_trained(newest)
    rows = (row.metrics for row in record.validations if row.tag == RAW)
    is_scored = any(row.get(key) == value for row in rows for key, value in scores.items())
    is_older = newest.stat().st_mtime < (record.trainings[-1].time or 0)
    return bool(has_state or is_scored or is_older or not scores)


def _add(run: TrainerRun, record: RunRecord) -> None:
    """Add a start for the run, with its scores, its checkpoints and its progress."""
    name = digest(sorted(run.scores.items())[:1])  # It stays when the run goes on.
    tag, label = (MMENGINE_EMA, f'average of {run.own_ema}') if run.own_ema else (RAW, '')
    searches = [each.time or 0 for each in record.starts.values() if each.run == name]
    time = min(searches) - 1e-4 if searches else record.next_time(0)
    record.add(Start(name, name, run.unit, time=time, validation_id=name, **vars(run.preference)))
    for step, metrics in run.scores.items():
        epoch, iteration = (step, None) if run.unit == 'epoch' else (None, step)
        record.add(Validation(name, name, tag, step, metrics, epoch, iteration, label, False, name))
    for path, step in run.saved:
        file = File(name, name, tag, step, record.stored_path(path), fingerprint(path) or '')
        scored = replace(file, metrics=run.scores.get(step), validation_id=name)
        is_best = step == run.best_step
        record.add(
            replace(scored if scored.metrics else file, label=label, is_trainers_best=is_best)
        )
    if run.total:
        done = max([run.saved[-1].step, *run.scores])
        record.add(Milestone(name, done, done, run.total, run.unit, is_end=done >= run.total))
