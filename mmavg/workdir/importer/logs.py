"""Reading what MMEngine logged in one start. Nothing else parses a log."""

from __future__ import annotations

import os
import re
import time
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Mapping, NamedTuple

from mmavg.checkpoint.config_text import (
    ConfigValues,
    hook_configs,
    is_averaging_hook,
    parse_settings,
    type_name,
)
from mmavg.utils.files import check_size, is_remote
from mmavg.workdir.checkpoints import DEFAULT_SERIES, MAX_LOG_BYTES
from mmavg.workdir.metrics import Metrics, Preference, infer_rule
from mmavg.workdir.rows import json_rows
from mmavg.workdir.validation_id import ValidationSetup, setup_of

_TIMES = ('time', 'data_time')
_MAX_RATES = 4000
_TAIL_BYTES = 1 << 16
# What MMEngine's EarlyStoppingHook logs when it ends a training.
_EARLY_STOP = re.compile(rb'the monitored metric did not improve|Stopping threshold reached')


class TrainingRow(NamedTuple):
    """One line that the training logged."""

    iteration: int
    epoch: int | None
    rate: float | None


@dataclass
class LoggedValidation:
    """One logged validation, with the training's rows around it."""

    step: int  # 0 in an iteration-based loop, unless LoggerHook was told otherwise.
    metrics: Metrics
    before: TrainingRow | None
    after: TrainingRow | None = None


@dataclass
class Log:
    """All that one start's log folder tells."""

    name: str  # The start's time stamp.
    folder: Path | None = None
    settings: ConfigValues = field(default_factory=dict)
    validations: list[LoggedValidation] = field(default_factory=list)
    progress: list[TrainingRow] = field(default_factory=list)  # Thinned out in a long log.
    resumed: TrainingRow | None = None
    epoch_length: int | None = None
    prefixes: set[str] = field(default_factory=set)
    mmengine_ema: bool = False
    rate_factor: float = 1  # Of `auto_scale_lr`.
    stopped_early: bool = False

    @property
    def out_dirs(self) -> list[str]:
        """The local folders that its CheckpointHooks saved to, if not the work dir."""
        named = (saver.get('out_dir') for saver in _savers(self.settings))
        return [each for each in named if isinstance(each, str) and not is_remote(each)]

    @property
    def series(self) -> set[str]:
        """The names of its checkpoints, such as `epoch_N`."""
        templates = [saver.get('filename_tmpl') for saver in _savers(self.settings)]
        own = {re.sub(r'\{.*?\}', 'N', os.path.splitext(each)[0]) for each in templates if each}
        return own if own and all(templates) else own | DEFAULT_SERIES


def _savers(settings: ConfigValues) -> list[ConfigValues]:
    return [hook for hook in hook_configs(settings) if type_name(hook) == 'CheckpointHook']


def preference_of(settings: ConfigValues) -> Preference:
    """Return the key and the rule that a config ranks its checkpoints by."""
    wanted = Preference(scope=shipped_half(settings.get('model')))
    for hook in filter(is_averaging_hook, hook_configs(settings)):
        own = hook.get('eval_hook') or {}
        wanted = wanted.over(Preference(own.get('save_best') or 'auto', own.get('rule')))
    for saver in _savers(settings):
        key, rule = (_first(saver.get(name)) for name in ('save_best', 'rule'))
        for direction in ('less', 'greater'):
            words = saver.get(f'{direction}_keys') or ()
            words = [words] if isinstance(words, str) else words
            if any(word.lower() in str(key).lower() for word in words):
                rule = rule or direction
        wanted = wanted.over(Preference(key or 'auto', rule))
    return wanted


def shipped_half(model: object) -> str:
    """Name the half of a teacher and its student that predicts.

    `model` is built, or is its settings. The name is empty for any other model.
    """
    semi = (model if isinstance(model, Mapping) else getattr(model, '__dict__', {})).get(
        'semi_test_cfg'
    )
    return str(semi.get('predict_on', 'teacher')) if isinstance(semi, Mapping) else ''


def _first(value: str | list[str] | None) -> str | None:
    return next(iter(value), None) if isinstance(value, list) else value


def log_folders(work_dir: Path) -> dict[str, Path]:
    """Find the log folders of a work dir by their time stamps, oldest first."""
    found: dict[str, Path] = {}
    for folder in sorted(filter(Path.is_dir, work_dir.glob('*'))):
        inside = (*folder.glob('*.log'), *folder.glob('vis_data/*.json'), folder)
        stamps = [match[0] for path in inside if (match := re.match(r'\d{8}_\d{6}', path.name))]
        if _scalars(folder).is_file():
            stamps.append(
                time.strftime('%Y%m%d_%H%M%S', time.localtime(_scalars(folder).stat().st_mtime))
            )
        if stamps and not any(folder.glob('*.pth')):
            found.setdefault(stamps[0], folder)
    return dict(sorted(found.items()))


def _scalars(folder: Path) -> Path:
    return folder / 'vis_data' / 'scalars.json'


def _settings(path: Path) -> ConfigValues:
    return parse_settings(path.read_text('utf-8-sig', 'replace')) if path.is_file() else {}


def _logged_config(work_dir: Path, stamp: str) -> Path:
    return log_folders(work_dir).get(stamp, work_dir) / 'vis_data' / 'config.py'


def logged_settings(work_dir: Path, stamp: str) -> ConfigValues:
    """Read the config that the start with this time stamp dumped."""
    return _settings(_logged_config(work_dir, stamp))


def logged_setup(work_dir: Path, stamp: str) -> ValidationSetup:
    """Find what a start validated on, as far as its dumped config tells."""
    path = _logged_config(work_dir, stamp)
    settings = _settings(path)
    if not settings.get('val_dataloader'):
        return ValidationSetup()
    measure = setup_of(*map(settings.get, ('val_dataloader', 'val_evaluator', 'model')))
    if measure.labels and any(os.stat(f).st_mtime > path.stat().st_mtime for f in measure.files):
        return replace(measure, labels='changed since')
    return measure


def read_log(folder: Path, stamp: str) -> Log:
    """Read a start's log. It is kept while its files stay the same."""
    files = (*folder.glob('*.log'), *folder.glob('vis_data/*'), *folder.parent.glob('*.py'))
    state = tuple(
        (path, path.stat().st_size, path.stat().st_ctime_ns) for path in filter(Path.is_file, files)
    )
    return _read_log(folder, stamp, state)


@lru_cache(maxsize=8)
def _read_log(folder: Path, stamp: str, state: object) -> Log:
    """Read a log. `state` serves only to tell changed files in the cache."""
    log = Log(stamp, folder)
    # Only the local backend dumps a config for each start.
    for path in (folder / 'vis_data' / 'config.py', *sorted(folder.parent.glob('*.py'))):
        if 'train_cfg' not in log.settings:
            log.settings = _settings(path)
    for path, read in (
        (folder / f'{stamp}.log', _read_preamble),
        (folder / f'{stamp}.log', _read_end),
        (_scalars(folder), _read_scalars),
    ):
        if path.is_file():
            check_size(path, MAX_LOG_BYTES, 'Remove its older training rows.')
            read(path, log)
    for hook in hook_configs(log.settings):
        if is_averaging_hook(hook):
            log.prefixes.add(str(hook.get('prefix') or 'swa_'))
        elif type_name(hook) == 'EMAHook':
            log.mmengine_ema = True
    return log


def _read_scalars(path: Path, log: Log) -> None:
    """Read the training's rows and the validations from `scalars.json`."""
    untimed: list[LoggedValidation] = []
    waiting: list[LoggedValidation] = []
    latest, count, stride = None, 0, 1
    with open(path, 'rb') as stream:
        for logged in json_rows(stream):
            row = {_bare(key): v for key, v in logged.items() if isinstance(v, (int, float))}
            step = int(row.pop('step', 0))
            rate = _rate_in(row, log.rate_factor)
            if ('iter' in row or rate is not None) and not row.keys().isdisjoint(('loss', *_TIMES)):
                epoch = int(row['epoch']) if 'epoch' in row else None
                latest = TrainingRow(int(row.get('iter', step)), epoch, rate)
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


def _rate_in(row: Mapping[str, float], factor: float) -> float | None:
    """Find the optimizer's learning rate in a row of the log.

    `lr` is the first parameter group's, which may have a multiplier. `base_lr` has none, but it
    also lacks the `factor` of `auto_scale_lr`.
    """
    if 'base_lr' in row:
        return factor * row['base_lr']
    return next((row[key] for key in row if key == 'lr' or key.endswith('.lr')), None)


def _look_like_scores(metrics: Metrics) -> bool:
    return any(infer_rule(key) and 'loss' not in key for key in metrics)


def _read_preamble(path: Path, log: Log) -> None:
    """Read what the text log says before training, for runs whose config is gone."""
    ema_hooks = our_ema_hooks = 0
    stage = ''
    with open(path, encoding='utf-8', errors='replace') as stream:
        for line in iter(partial(stream.readline, 1 << 16), ''):
            if '(train)' in line:
                match = re.search(r'\(train\)\s+\[\d+\]\[\s*\d+/(\d+)\]', line)
                log.epoch_length = int(match[1]) if match else None
                break
            if match := re.search(r'resumed epoch: (\d+), iter: (\d+)', line):
                log.resumed = TrainingRow(int(match[2]), int(match[1]), None)
            if match := re.search(r'Scaling the original LR by (\d[\d.e+-]*)\.$', line):
                log.rate_factor = float(match[1])
            if re.fullmatch(r'\w+:\s*', line):
                stage = line.strip()
            if stage == 'before_train:' and re.match(r'\(.*\) EMAHook\b', line):
                ema_hooks += 1
            if re.search(r'EMAHook \(\S+\): .*the average goes to', line):
                our_ema_hooks += 1
            log.prefixes.update(re.findall(r'the average goes to (\S+) keys', line))
    log.mmengine_ema = ema_hooks > our_ema_hooks


def _read_end(path: Path, log: Log) -> None:
    """Find out from the text log's last lines whether early stopping ended the training."""
    with open(path, 'rb') as stream:
        stream.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        after_training = stream.read().rpartition(b'(train)')[2]
    log.stopped_early = bool(_EARLY_STOP.search(after_training))
