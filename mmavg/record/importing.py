"""Completing a record from logs and checkpoints: those of runs without one, or of a lost row."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path
from typing import Iterator

from mmavg.checkpoint import work_dir
from mmavg.checkpoint.config_text import Settings, hook_configs, is_averaging_hook, type_name
from mmavg.checkpoint.format import AveragedInfo
from mmavg.checkpoint.headers import Header, read_header
from mmavg.errors import InputError
from mmavg.files import fingerprint, is_remote
from mmavg.record import log_repair
from mmavg.record.logs import Log, Progress, log_folders, read_log
from mmavg.record.metrics import Metrics, Wanted, has_prefix, prefixed, unprefixed
from mmavg.record.rows import (
    PLAIN,
    RAW,
    STOCK_EMA,
    File,
    Row,
    RunRecord,
    Start,
    Validation,
    read_record,
)
from mmavg.record.verdict import in_words


def load_record(folder: Path) -> RunRecord:
    """All that is known of a work dir, with only the files that exist."""
    if not folder.is_dir():
        raise InputError(f'The folder {folder} does not exist. Check the path.')
    record = read_record(folder)
    complete(record)
    return record.on_disk()


def complete(record: RunRecord) -> list[Row]:
    """Add the rows that the record lacks, and return them."""
    sizes = len(record.starts), len(record.validations), len(record.files)
    newest = max((start.log for start in record.starts.values()), default='')
    logs = [read_log(path) for path in log_folders(record.folder) if path.name > newest]
    known = {(file.path, file.fingerprint) for file in record.files}
    paths = work_dir.weight_files(record.folder, _out_dirs(record.folder, logs))
    headers = {
        path: read_header(path)
        for path in paths
        if (record.stored_path(path), fingerprint(path)) not in known
    }
    headers = {path: header for path, header in headers.items() if not header.damage}
    for log in logs:
        _import_start(record, log, headers)
    if headers and not record.starts:
        _import_start_without_logs(record, headers)
    for path, header in headers.items():
        if header.info is not None:
            _import_averaged_file(record, path, header.info, headers)
    plain = {(v.start, v.step): v for v in record.validations if v.weights in PLAIN}
    for path, header in headers.items():
        if header.info is None:
            _import_checkpoint(record, path, header, plain)
    starts = list(record.starts.values())
    return [*starts[sizes[0] :], *record.validations[sizes[1] :], *record.files[sizes[2] :]]


def _savers(settings: Settings) -> Iterator[Settings]:
    return (hook for hook in hook_configs(settings) if type_name(hook) == 'CheckpointHook')


def _out_dirs(folder: Path, logs: list[Log]) -> set[Path]:
    named = (hook.get('out_dir') for log in logs for hook in _savers(log.settings))
    return {Path(each, folder.resolve().name) for each in named if each and not is_remote(each)}


def wanted_by(settings: Settings) -> Wanted:
    """The key and the rule that a config ranks its checkpoints by."""
    wanted = Wanted()
    for hook in filter(is_averaging_hook, hook_configs(settings)):
        own = hook.get('eval_hook') or {}
        wanted = wanted.over(Wanted(own.get('save_best') or 'auto', own.get('rule')))
    for saver in _savers(settings):
        key, rule = (_first(saver.get(name)) for name in ('save_best', 'rule'))
        for direction in ('less', 'greater'):
            words = saver.get(f'{direction}_keys') or ()
            words = [words] if isinstance(words, str) else words
            if any(word.lower() in str(key).lower() for word in words):
                rule = rule or direction
        wanted = wanted.over(Wanted(key or 'auto', rule))
    return wanted


def _first(value: str | list[str] | None) -> str | None:
    return next(iter(value), None) if isinstance(value, list) else value


def _import_start(record: RunRecord, log: Log, headers: dict[Path, Header]) -> None:
    own = [header for header in headers.values() if header.log == log.name]
    trained = log.progress or any(row.step for row in log.validations)
    if not (own or (trained and log.validations)):
        return  # A test, or a start that left nothing.
    unplaced = [header for header in headers.values() if not header.log and header.info is None]
    by_epoch = log_repair.counts_epochs(log, own or unplaced)
    steps = log_repair.true_steps(log, by_epoch, own or unplaced)
    parent = record.latest
    begun = _first_step(log, by_epoch, steps, own)
    run_id = next((header.run_id for header in own if header.run_id), None)
    same_run = parent is not None and (
        log.resumed is not None
        or run_id == parent.run
        or any(row.step <= begun for row in record.history())
    )
    wanted, unit = wanted_by(log.settings), 'epoch' if by_epoch else 'iteration'
    start = Start(log.name, run_id or log.name, unit, log.name, key=wanted.key, rule=wanted.rule)
    if parent is not None and same_run:
        start = replace(start, run=parent.run, parent=parent.id, step=begun)
    record.add(start)

    hooks = list(hook_configs(log.settings))
    stock = log.stock_ema or any(header.stock_ema for header in own)
    stock = stock or any(type_name(h) == 'EMAHook' and not is_averaging_hook(h) for h in hooks)
    prefixes = {'swa_', *log.prefixes, *(h.get('prefix') for h in hooks if is_averaging_hook(h))}
    for header in headers.values():
        prefixes.update(header.prefixes, [header.info and header.info.prefix])
    inherited = [(row.step, _as_logged(row)) for row in record.history()]
    earlier = [metrics for step, metrics in inherited if step < begun]
    boundary = {k: v for step, metrics in inherited if step == begun for k, v in metrics.items()}
    for step, logged in zip(steps, log_repair.true_scores(log, earlier, boundary, own)):
        for prefix, metrics in _by_prefix(logged, set(filter(None, prefixes))).items():
            weights = prefix or (STOCK_EMA if stock else RAW)
            epoch, iteration = (step, None) if by_epoch else (None, step)
            record.add(Validation(start.id, start.run, weights, step, metrics, epoch, iteration))


def _as_logged(row: Validation) -> Metrics:
    prefix = '' if row.weights in PLAIN else row.weights
    return {prefixed(key, prefix): value for key, value in row.metrics.items()}


def _first_step(log: Log, by_epoch: bool, steps: list[int], own: list[Header]) -> int:
    """The step that a start went on from, or where the log does not say, the latest possible."""
    if log.resumed is not None:
        return (log.resumed.epoch or 0) if by_epoch else log.resumed.iteration
    positions: list[Progress | Header] = [*log.progress[:1], *own]
    known = [each.epoch if by_epoch else each.iteration for each in positions]
    return max(0, min([*filter(None, known), *steps[:1]], default=0) - 1)


def _by_prefix(logged: Metrics, prefixes: set[str]) -> dict[str, Metrics]:
    groups: dict[str, Metrics] = {}
    for key, value in logged.items():
        prefix = max((each for each in prefixes if has_prefix(key, each)), key=len, default='')
        groups.setdefault(prefix, {})[unprefixed(key, prefix)] = value
    return groups


def _import_start_without_logs(record: RunRecord, headers: dict[Path, Header]) -> None:
    """One start, for the run that wrote the newest checkpoint, or else the newest file."""
    newest = max(headers, key=lambda path: (headers[path].info is None, path.stat().st_mtime))
    header, info = headers[newest], headers[newest].info
    name = (info.run_id if info else header.run_id) or 'unknown'
    by_epoch = info.by_epoch is not False if info else header.epoch != 0
    record.add(Start(name, name, 'epoch' if by_epoch else 'iteration'))


def _import_averaged_file(
    record: RunRecord, path: Path, info: AveragedInfo, headers: dict[Path, Header]
) -> None:
    prefix = info.prefix or work_dir.SEARCH_PREFIX
    # Under any other name it is a user's own file, which may have been edited.
    if path.name not in (work_dir.best_name(prefix), work_dir.model_name(prefix, info.step)):
        return
    start = _start_of_averaged(record, prefix, info, headers)
    if start is None:
        return
    place = record.stored_path(path), fingerprint(path) or ''
    label = in_words(info)
    record.add(File(start.id, start.run, prefix, info.step, *place, None, label, info.metrics))
    # A run that logged to another backend still has these scores in its files.
    steps = {(row.weights, row.step) for row in record.validations if row.run == start.run}
    if info.prefix and info.metrics and info.step and (prefix, info.step) not in steps:
        record.add(Validation(start.id, start.run, prefix, info.step, info.metrics, label=label))
    if (best := info.plain_best) and not steps & {(plain, best.step) for plain in PLAIN}:
        plain = STOCK_EMA if any(header.stock_ema for header in headers.values()) else RAW
        record.add(Validation(start.id, start.run, plain, best.step, {best.key: best.score}))
        record.starts[start.id] = replace(start, key=best.key, rule=best.rule)


def _start_of_averaged(
    record: RunRecord, prefix: str, info: AveragedInfo, headers: dict[Path, Header]
) -> Start | None:
    if info.run_id is None:
        return record.latest
    savers = [header for header in headers.values() if info.run_id in header.run_ids]
    names = {info.run_id, *(name for header in savers for name in (header.log, header.run_id))}
    for start in reversed(record.starts.values()):
        if names & {start.run, start.id}:
            return start
    for row in reversed(record.validations):
        if (row.weights, row.step) == (prefix, info.step) and any(
            math.isclose(value, row.metrics.get(key, math.nan), rel_tol=1e-6)
            for key, value in list(info.metrics.items())[:1]
        ):
            return record.starts[row.start]
    has_evidence = any(s.log for s in record.starts.values()) or any(
        h.run_ids for h in headers.values()
    )
    return record.latest if info.prefix and not has_evidence else None


def _import_checkpoint(
    record: RunRecord, path: Path, header: Header, plain: dict[tuple[str, int], Validation]
) -> None:
    name = work_dir.split_name(path)
    if name is None:
        return
    starts = [s for s in record.starts.values() if header.start == s.id]
    starts = starts or [s for s in record.starts.values() if s.log == header.log and s.id == s.log]
    # A file without meta is the newest start's that reached it, if that start kept no record.
    if not starts and not (header.log and any(start.log for start in record.starts.values())):
        starts = [s for s in record.starts.values() if s.id in (s.log, s.run)]
    if not starts:
        return
    start = next((s for s in reversed(starts) if (s.id, name.step) in plain), starts[-1])
    if header.epoch is None:
        numbers_epochs = 'iter' not in name.before
    else:
        numbers_epochs = name.step != header.iteration or name.step == header.epoch
    row = plain.get((start.id, name.step)) if numbers_epochs == (start.unit == 'epoch') else None
    if row is None and start.id == start.log:  # Known only from a hook's file, maybe a later one.
        of_run = (v for v in plain.values() if v.run == start.run and v.step == name.step)
        row = next((v for v in of_run if v.epoch is None and v.iteration is None), None)
    weights = row.weights if row else STOCK_EMA if header.stock_ema else RAW
    place = record.stored_path(path), fingerprint(path) or ''
    metrics = row.metrics if row else None
    record.add(File(start.id, start.run, weights, name.step, *place, header.iteration, '', metrics))
