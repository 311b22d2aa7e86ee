"""How far a training came and at which learning rates, as its log tells."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress

from mmavg.checkpoint.config_text import ConfigValues, saved_settings
from mmavg.checkpoint.reading import read_checkpoint
from mmavg.utils.errors import InputError
from mmavg.workdir.importer.logs import Log, log_folders, read_log
from mmavg.workdir.record import RunRecord
from mmavg.workdir.rows import Milestone, Start


def logged_milestone(record: RunRecord, start: Start) -> Milestone | None:
    """Work out from its log how far a start came. None if nothing tells its length."""
    log = _log_of(record, start)
    loop = (log.settings or _settings_in_files(record, start)).get('train_cfg') or {}
    total = loop.get('max_epochs' if start.unit == 'epoch' else 'max_iters')
    if not isinstance(total, int):
        return None
    steps = [row.step for row in record.history(start)]
    steps += [file.step or 0 for file in record.files if file.start == start.id]
    if log.progress:
        row = log.progress[-1]
        steps.append((row.epoch or 1) - 1 if start.unit == 'epoch' else row.iteration)
    done = max([start.step, *steps])
    is_end = done >= total or log.stopped_early
    return Milestone(start.id, done, done, total, start.unit, is_end=is_end)


def early_end(record: RunRecord, run: str) -> int | None:
    """Find the epoch at which a run without an SWA phase ended, if that was before its last."""
    plain = [each for each in record.trainings if each.run == run and each.phase_begin is None]
    if not plain:
        return None
    noted = [row for row in record.milestones if row.start == plain[-1].id]
    last = noted[-1] if noted else logged_milestone(record, plain[-1])
    if last is not None and last.is_end and last.done < (last.total or 0):
        return last.done
    return None


def _log_of(record: RunRecord, start: Start) -> Log:
    folder = log_folders(record.folder).get(start.log)
    return read_log(folder, start.log) if folder else Log(start.log)


def _settings_in_files(record: RunRecord, start: Start) -> ConfigValues:
    """Return the config in the start's latest file, for a run whose log is gone."""
    files = (file for file in record.files if file.start == start.id)
    if latest := max(files, key=lambda file: file.step or 0, default=None):
        with suppress(InputError):
            checkpoint = read_checkpoint(record.locate(latest), lazy=True, skip_objects=True)
            return saved_settings(checkpoint)
    return {}


def learning_rates(record: RunRecord, start: Start) -> list[tuple[float, float]]:
    """List the learning rates by step, of a start and of those that it goes on from."""
    rates: list[tuple[float, float]] = []
    for name, limit in reversed(record.lineage(start).items()):
        noted = [
            (float(row.step), row.rate)
            for row in record.milestones
            if row.start == name and row.rate is not None
        ]
        own = _logged_rates(record, record.starts[name]) or noted
        rates += [(step, rate) for step, rate in own if step <= limit]
    return rates


def _logged_rates(record: RunRecord, start: Start) -> list[tuple[float, float]]:
    """List the learning rates that a start logged, each at its epoch or iteration."""
    rows = [row for row in _log_of(record, start).progress if row.rate is not None]
    if start.unit == 'iteration':
        positions = [float(row.iteration) for row in rows]
    elif all(row.epoch for row in rows):  # The log omits the epoch length.
        totals = Counter(row.epoch for row in rows)
        seen: Counter[int] = Counter()
        positions = []
        for row in rows:
            epoch = row.epoch or 0
            seen[epoch] += 1
            positions.append(epoch - 1 + seen[epoch] / totals[epoch])
    else:
        last = max((row.step for row in record.history(start)), default=1)
        positions = [row.iteration * last / rows[-1].iteration for row in rows]
    return [(position, row.rate or 0) for position, row in zip(positions, rows)]
