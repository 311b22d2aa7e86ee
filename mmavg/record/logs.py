"""Reading what MMEngine logged in one start. Nothing else parses a log."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from mmavg.checkpoint.config_text import Settings, parse_settings
from mmavg.errors import InputError
from mmavg.files import format_size
from mmavg.record.metrics import Metrics, infer_rule
from mmavg.record.rows import json_rows

MAX_LOG_BYTES = 4 * 10**9
_TIMES = ('time', 'data_time')
_MAX_RATES = 4000


class Progress(NamedTuple):
    """A training row."""

    iteration: int
    epoch: int | None
    rate: float | None


@dataclass
class LoggedValidation:
    step: int  # 0 in an iteration-based loop, unless LoggerHook was told otherwise.
    metrics: Metrics
    before: Progress | None
    after: Progress | None = None


@dataclass
class Log:
    name: str
    settings: Settings = field(default_factory=dict)
    validations: list[LoggedValidation] = field(default_factory=list)
    progress: list[Progress] = field(default_factory=list)  # Thinned out in a long log.
    resumed: Progress | None = None
    prefixes: set[str] = field(default_factory=set)
    stock_ema: bool = False


def log_folders(work_dir: Path) -> list[Path]:
    """One for each start of a runner, oldest first."""
    folders = (path for path in work_dir.glob('*') if path.is_dir())
    return sorted(
        path
        for path in folders
        if re.fullmatch(r'\d{8}_\d{6}', path.name) or _scalars(path).exists()
    )


def _scalars(folder: Path) -> Path:
    return folder / 'vis_data' / 'scalars.json'


def read_log(folder: Path) -> Log:
    log = Log(folder.name)
    # Only the local backend dumps a config for each start.
    for path in (folder / 'vis_data' / 'config.py', *sorted(folder.parent.glob('*.py'))):
        if path.is_file() and 'train_cfg' not in log.settings:
            log.settings = parse_settings(path.read_text(encoding='utf-8-sig', errors='replace'))
    if _scalars(folder).is_file():
        _read_scalars(_scalars(folder), log)
    for path in folder.glob(f'{folder.name}.log'):
        _read_preamble(path, log)
    return log


def _read_scalars(path: Path, log: Log) -> None:
    if path.stat().st_size > MAX_LOG_BYTES:
        raise InputError(
            f'{path} has {format_size(path.stat().st_size)}, and mmavg reads logs up to '
            f'{format_size(MAX_LOG_BYTES)}. Remove its older training rows.'
        )
    untimed: list[LoggedValidation] = []
    waiting: list[LoggedValidation] = []
    latest, count, stride = None, 0, 1
    with open(path, 'rb') as stream:
        for logged in json_rows(stream):
            row = {_bare(key): v for key, v in logged.items() if isinstance(v, (int, float))}
            step = int(row.pop('step', 0))
            # `lr` is the first parameter group's, which may have a multiplier.
            rate = row.get('base_lr', next((row[key] for key in row if _is_rate(key)), None))
            if ('iter' in row or rate is not None) and not row.keys().isdisjoint(('loss', *_TIMES)):
                epoch = int(row['epoch']) if 'epoch' in row else None
                latest = Progress(int(row.get('iter', step)), epoch, rate)
                while waiting:
                    waiting.pop().after = latest
                if count % stride == 0:
                    log.progress.append(latest)
                if len(log.progress) > _MAX_RATES:
                    log.progress, stride = log.progress[::2], stride * 2
                count += 1
                continue
            metrics = {key: float(value) for key, value in row.items() if key not in _TIMES}
            # LoggerHook adds the times, which `visualizer.add_scalar` and old releases do not.
            if row.keys() >= set(_TIMES):
                kept = log.validations
            elif not log.validations and _look_like_scores(metrics):
                kept = untimed
            else:
                continue
            waiting.append(LoggedValidation(step, metrics, latest))
            kept.append(waiting[-1])
    log.validations = log.validations or untimed


def _bare(key: str) -> str:
    return key.partition('/')[2] if key.startswith(('train/', 'val/')) else key


def _is_rate(key: str) -> bool:
    return key == 'lr' or key.endswith('.lr')


def _look_like_scores(metrics: Metrics) -> bool:
    return any(infer_rule(key) and 'loss' not in key for key in metrics)


def _read_preamble(path: Path, log: Log) -> None:
    """What the text log says before training, for runs whose config and files are gone."""
    ema_hooks = our_ema_hooks = 0
    stage = ''
    with open(path, encoding='utf-8', errors='replace') as stream:
        for line in stream:
            if '(train)' in line:
                break
            if match := re.search(r'resumed epoch: (\d+), iter: (\d+)', line):
                log.resumed = Progress(int(match[2]), int(match[1]), None)
            stage = line.strip() if re.fullmatch(r'\w+:\s*', line) else stage
            ema_hooks += stage == 'before_train:' and bool(re.match(r'\(.*\) EMAHook\b', line))
            our_ema_hooks += bool(re.search(r'EMAHook \(\S+\): .*the average goes to', line))
            log.prefixes.update(re.findall(r'the average goes to (\S+) keys', line))
    log.stock_ema = ema_hooks > our_ema_hooks
