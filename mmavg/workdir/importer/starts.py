"""The starts that a record lacks, how they follow from each other, and their validations."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Mapping

from mmavg.checkpoint.headers import Header, read_header
from mmavg.workdir import checkpoints
from mmavg.workdir.importer import log_repair
from mmavg.workdir.importer.logs import Log, TrainingRow, logged_setup, preference_of
from mmavg.workdir.metrics import Metrics, has_prefix, prefixed, unprefixed
from mmavg.workdir.record import RunRecord, time_of
from mmavg.workdir.rows import (
    MMENGINE_EMA,
    RAW,
    RAW_TAGS,
    TRAINING,
    File,
    Start,
    Validation,
    parse_rows,
)


def is_imported(start: Start) -> bool:
    """Tell whether a start was read from a log, and not recorded by mmavg."""
    return start.old_setup is None and start.setup is None


def saver_of(record: RunRecord, header: Header) -> Start | None:
    """Return the start that a checkpoint's meta names."""
    named = record.starts.get(header.start or '')
    alike = (s for s in record.trainings if header.log and header.log in (s.log, s.id))
    return named or next((s for s in alike if is_imported(s) or not header.start), None)


def import_starts(
    record: RunRecord, logs: list[Log], headers: Mapping[Path, Header], has_logs: bool
) -> None:
    """Add the starts that logs and files tell of, and their validations."""
    recorded, is_blank = set(record.starts), not record.trainings or record.is_damaged
    described = {
        row.id: row
        for path, header in headers.items()
        for row in parse_rows(header.rows, str(path))
        if isinstance(row, Start) and row.id not in recorded
    }
    # A stranger's file describes its start too, so the folder must bear it out.
    named = {row.start for row in _rows(record)} | {log.name for log in logs}
    savers = {header.log for header in headers.values()}
    is_unclaimed = not any(log.progress or log.validations or log.name in savers for log in logs)
    for start in described.values():
        if {start.id, start.log} & named or (is_blank and is_unclaimed):
            record.add(start)
    pointed = read_header(Path(checkpoints.last_checkpoint(record.folder) or ''))
    # Whatever its clock said, the start that saved last may go on from any other that saved.
    latest = max(savers, default='') + '+'
    for log in sorted(logs, key=lambda log: latest if log.name == pointed.log else log.name):
        _import_log(record, log, headers)
    stamps = {h.log for h in headers.values() if not has_logs and is_blank} | {pointed.log}
    for stamp in sorted(stamps - {''}):  # Of starts whose logs are gone.
        own = [header for header in headers.values() if header.log == stamp]
        if own and saver_of(record, own[0]) is None:
            _import_log(record, Log(stamp), headers)
    for start in described.values():
        is_related = any(start.run == each.run for each in record.trainings)
        if start.kind != TRAINING and (is_blank or is_related):
            record.add(start)
    unexplained = {path: each for path, each in headers.items() if not each.rows}
    if unexplained and not record.trainings:
        _import_nameless(record, unexplained)
    _put_last(record, saver_of(record, pointed), recorded, headers)


def _rows(record: RunRecord) -> list[Validation | File]:
    return [*record.validations, *record.files]


def _put_last(
    record: RunRecord, start: Start | None, recorded: set[str], headers: Mapping[Path, Header]
) -> None:
    """Order the start that `last_checkpoint` names after all others that saved one.

    Clocks can go backwards, so the times alone do not tell.
    """
    if start is None or start.id in recorded:
        return
    savers = [saver_of(record, header) for header in headers.values()]
    savers += [record.starts.get(file.start) for file in record.files if file.metrics is None]
    if any((each.time or 0) > (start.time or 0) for each in savers if each):
        record.add(replace(start, time=record.next_time(0)))


def _import_nameless(record: RunRecord, headers: Mapping[Path, Header]) -> None:
    """Add one start for all files that name none."""
    newest = max(headers, key=lambda path: (headers[path].info is None, path.stat().st_mtime))
    header, info = headers[newest], headers[newest].info
    name = (info.run_id if info else header.run_id) or 'unknown'
    by_epoch = info.by_epoch is not False if info else bool(header.epoch or not header.iteration)
    record.add(Start(name, name, 'epoch' if by_epoch else 'iteration'))


def _import_log(record: RunRecord, log: Log, headers: Mapping[Path, Header]) -> None:
    """Add a log's start, unless the record has it, and the validations that it lacks."""
    own = {path: header for path, header in headers.items() if header.log == log.name}
    trained = log.progress or any(row.step for row in log.validations)
    if not (own or (trained and log.validations)):
        return  # A test, or a start that left nothing.
    unplaced = [header for header in headers.values() if not header.log and header.has_position]
    evidence = list(own.values()) or unplaced
    start = next((each for each in record.trainings if each.log == log.name), None)
    by_epoch = start.unit == 'epoch' if start else log_repair.counts_epochs(log, evidence)
    steps = log_repair.true_steps(log, by_epoch, evidence)
    if start is None:
        start = _start_of(record, log, by_epoch, steps, own, headers)
        record.add(start)

    ema = log.mmengine_ema or any(header.mmengine_ema for header in own.values())
    prefixes = {'swa_', *log.prefixes}
    for header in headers.values():
        prefixes.update(
            header.prefixes, filter(None, [header.info.prefix if header.info else None])
        )
    inherited = [(v.step, _as_logged(v)) for v in record.history(start) if v.start != start.id]
    earlier = [metrics for step, metrics in inherited if step < start.step]
    boundary = {k: v for step, each in inherited if step == start.step for k, v in each.items()}
    known = {(v.tag, v.step) for v in record.validations if v.start == start.id and not v.is_final}
    scores = log_repair.true_scores(log, earlier, boundary, list(own.values()))
    for step, logged in zip(steps, scores):
        for prefix, metrics in _by_prefix(logged, prefixes).items():
            tag = prefix or (MMENGINE_EMA if ema else RAW)
            epoch, iteration = (step, None) if by_epoch else (None, step)
            if (tag, step) not in known:  # A hook may have validated on other data afterwards.
                known.add((tag, step))
                record.add(Validation(start.id, start.run, tag, step, metrics, epoch, iteration))


def _start_of(
    record: RunRecord,
    log: Log,
    by_epoch: bool,
    steps: list[int],
    own: Mapping[Path, Header],
    headers: Mapping[Path, Header],
) -> Start:
    """Make the row of the start that wrote a log, linked to its run."""
    time, wanted = time_of(log.name), preference_of(log.settings)
    identity = next((header.start for header in own.values() if header.start), None)
    # Where only its row is lost, a later start or a row with one of its scores still names it.
    child = next((s for s in record.trainings if (s.time or 0) > time), None)
    child = child if child and child.parent and child.parent not in record.starts else None
    logged = [row.metrics for row in log.validations]
    orphan = next(
        (
            row
            for row in _rows(record)
            if row.start not in record.starts
            if row.start == identity
            or (row.metrics and any(row.metrics.items() <= each.items() for each in logged))
        ),
        None,
    )
    identity = identity or (orphan and orphan.start) or (child and child.parent) or log.name
    run_ids = [each.run for each in (orphan, child) if each] + [h.run_id for h in own.values()]
    start = Start(
        id=identity,
        run=next(filter(None, run_ids), log.name),
        unit='epoch' if by_epoch else 'iteration',
        log=log.name if log.folder else '',
        time=time,
        **vars(wanted),
    )
    parent, step = _parent_of(record, start, log, steps, own, headers)
    if parent is not None:
        start = replace(start, run=parent.run, parent=parent.id, step=step)
    if orphan is not None:
        return replace(start, validation_id=orphan.validation_id)
    if (relative := parent or child) is None:
        return start
    ours, theirs = (logged_setup(record.folder, each.log) for each in (start, relative))
    is_alike = not ours.differences(relative.setup or theirs)
    return replace(start, validation_id=relative.validation_id if is_alike else log.name)


def _parent_of(
    record: RunRecord,
    start: Start,
    log: Log,
    steps: list[int],
    own: Mapping[Path, Header],
    headers: Mapping[Path, Header],
) -> tuple[Start | None, int]:
    """Return the start that this one resumed, and the step at which it did."""
    by_epoch = start.unit == 'epoch'
    begun = _first_step(log, by_epoch, steps, list(own.values()))
    if saver := saver_of(record, _ancestor(log, own, headers) or Header()):
        return saver, begun
    earlier = [each for each in record.trainings if (each.time or 0) <= (start.time or 0)]
    parent = earlier[-1] if earlier else None
    goes_on = parent is not None and (
        log.resumed is not None
        or start.run == parent.run
        or any(row.step <= begun for row in record.history(parent))
    )
    return parent if goes_on else None, begun


def _ancestor(
    log: Log, own: Mapping[Path, Header], headers: Mapping[Path, Header]
) -> Header | None:
    """Find the checkpoint that a start resumed: by its log, or else the newest that fits."""
    others = [header for header in headers.values() if header.log not in ('', log.name)]
    if log.resumed is not None:
        return next((each for each in others if each.iteration == log.resumed.iteration), None)
    first = min(own.values(), key=lambda each: each.iteration or 0, default=None)
    earlier = (
        header
        for header in others
        if first and header.log < first.log and header.seed == first.seed
        if (header.iteration or 0) < (first.iteration or 0)
    )
    return max(earlier, key=lambda each: each.iteration or 0, default=None)


def _as_logged(row: Validation) -> Metrics:
    prefix = '' if row.tag in RAW_TAGS else row.tag
    return {prefixed(key, prefix): value for key, value in row.metrics.items()}


def _first_step(log: Log, by_epoch: bool, steps: list[int], own: list[Header]) -> int:
    """Find the step that a start went on from. Without word in the log, take the latest."""
    if log.resumed is not None:
        return (log.resumed.epoch or 0) if by_epoch else log.resumed.iteration
    positions: list[TrainingRow | Header] = [*log.progress[:1], *own]
    known = [each.epoch if by_epoch else each.iteration for each in positions]
    return max(0, min([*filter(None, known), *steps[:1]], default=0) - 1)


def _by_prefix(logged: Metrics, prefixes: set[str]) -> dict[str, Metrics]:
    """Sort one logged row's scores by the average that they are of; '' for the raw ones."""
    groups: dict[str, Metrics] = {}
    for key, value in logged.items():
        prefix = max((each for each in prefixes if has_prefix(key, each)), key=len, default='')
        groups.setdefault(prefix, {})[unprefixed(key, prefix)] = value
    return groups
