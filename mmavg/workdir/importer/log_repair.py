"""The steps and the scores of validations, where MMEngine's log has them wrong."""

from __future__ import annotations

import math
import re
from typing import Iterator, Sequence

from mmavg.checkpoint.config_text import ConfigValues, type_name
from mmavg.checkpoint.headers import Header
from mmavg.utils.text import notices
from mmavg.workdir.importer.logs import Log, LoggedValidation
from mmavg.workdir.metrics import Metrics

_MEAN_PATTERN = r'.*(loss|time|data_time|grad_norm).*'


def counts_epochs(log: Log, headers: Sequence[Header]) -> bool:
    """Tell whether a start's loop counted epochs: by its config, its files or its rows."""
    if loop := log.settings.get('train_cfg'):
        return 'max_iters' not in loop and 'Iter' not in type_name(loop)
    if epochs := [header.epoch for header in headers if header.epoch is not None]:
        return any(epochs)
    for row in log.validations:
        if row.before is not None:
            return row.step == row.before.epoch or 0 < row.step < row.before.iteration
    return True


def true_steps(log: Log, by_epoch: bool, headers: Sequence[Header]) -> list[int]:
    """Find the epoch or the iteration of each logged validation."""
    if by_epoch:
        return [_epoch_of(row, log, headers) for row in log.validations]
    if all(row.step for row in log.validations):
        return [row.step for row in log.validations]
    # Each is logged at step 0, so it has to be placed between the training rows around it.
    begun = log.resumed.iteration if log.resumed else 0
    loop = log.settings.get('train_cfg') or {}
    saved = sorted({header.iteration for header in headers if header.iteration})
    plans = [_planned(loop)] if loop else []
    for plan in (*plans, saved):
        steps = _placed(log.validations, (step for step in plan if step > begun))
        if steps is not None:
            return steps
    notices.warning(
        f'The log in {log.folder} does not say at which iterations it validated, so its scores '
        'are left out. `mmavg search` can score the checkpoints.'
    )
    return []


def _epoch_of(row: LoggedValidation, log: Log, headers: Sequence[Header]) -> int:
    """Find a validation's epoch, which LoggerHook may have logged as an iteration."""
    if row.before is None or row.step < row.before.iteration or row.step == row.before.epoch:
        return row.step
    saved = next((h for h in headers if h.epoch and h.iteration), None)
    if saved is not None and saved.epoch and saved.iteration:
        return round(row.step * saved.epoch / saved.iteration)
    return row.before.epoch or log.validations.index(row) + 1


def _planned(loop: ConfigValues) -> Iterator[int]:
    """Yield the iterations at which an iteration-based loop with these settings validates."""
    last = int(loop.get('max_iters') or 0)
    intervals = [(0, loop.get('val_interval') or 1000), *(loop.get('dynamic_intervals') or ())]
    for step in range(loop.get('val_begin') or 1, last + 1):
        interval = [value for milestone, value in intervals if milestone <= step + 1][-1]
        if step % interval == 0 or step == last:
            yield step


def _placed(rows: Sequence[LoggedValidation], plan: Iterator[int]) -> list[int] | None:
    """Give each validation the next planned step, or return None if the plan does not fit."""
    steps = []
    for row in rows:
        low = row.before.iteration if row.before else 0
        step = next((each for each in plan if each >= low), None)
        if step is None or (row.after is not None and step >= row.after.iteration):
            return None
        steps.append(step)
    return steps


def true_scores(
    log: Log, earlier: Sequence[Metrics], boundary: Metrics, headers: Sequence[Header]
) -> list[Metrics]:
    """Undo the running mean that the logger takes of keys such as `loss`.

    The mean goes on from the `earlier` scores of a resumed run. Those of the resumed step itself,
    `boundary`, are part of it only if the checkpoint was saved again after its validation.
    """
    processor = log.settings.get('log_processor') or {}
    window = processor.get('window_size') or 10
    pattern = processor.get('mean_pattern') or _MEAN_PATTERN
    scores = [dict(row.metrics) for row in log.validations]
    for key in filter(re.compile(pattern).search, {key for each in scores for key in each}):
        history = [each[key] for each in earlier if key in each]
        saved = max((h.validation_history.get(key, []) for h in headers), key=len, default=[])
        has_one_more = len(saved) > len(history) and key in boundary
        if has_one_more and math.isclose(saved[len(history)], boundary[key]):
            history.append(boundary[key])
        for each in scores:
            if key not in each:
                continue
            others = history[len(history) - min(window - 1, len(history)) :]
            each[key] = float(f'{each[key] * (len(others) + 1) - math.fsum(others):.11g}')
            history.append(each[key])
    return scores
