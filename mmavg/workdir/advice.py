"""What to do next, from a run's own figures. docs/accuracy.md says how often that is right."""

from __future__ import annotations

import math
import shlex
from string import Template
from typing import Mapping

from mmavg.utils.text import format_score
from mmavg.workdir.metrics import ALIKE, Criterion
from mmavg.workdir.ranking import Ranking, best_raw, is_baseline
from mmavg.workdir.rows import RAW_TAGS, Start
from mmavg.workdir.status import FINISHED, STOPPED, RunState, state_of
from mmavg.workdir.wording import format_ranking

FEWEST_VALIDATIONS = 3
_HELD = 0.95  # Of the highest learning rate.


def rising_since(curve: Mapping[int, float]) -> int | None:
    """The step from which a curve of signed scores has risen, if it is still rising."""
    steps, best = sorted(curve), max(curve.values())
    good = next(step for step in steps if curve[step] >= best - ALIKE * abs(best))
    earlier = steps[: -math.ceil(len(steps) / 4)]
    if good not in earlier and curve[steps[-1]] > max(curve[step] for step in earlier):
        return earlier[-1]
    # A loss gains little at each validation, but three like gains in a row add up.
    last = [curve[step] for step in steps[-4:]]
    if len(last) == 4 and last[-1] == best and good > steps[-4]:
        gains = [after - before for before, after in zip(last, last[1:])]
        if min(gains) > sum(gains) / 10:
            return steps[-4]
    return None


def advice(result: Ranking, state: RunState) -> str | None:
    """None where the figures suggest nothing."""
    start, criterion = result.start, result.criterion
    if start is None or criterion is None or not result.history:
        return None
    if start != result.record.latest:
        return 'The newest training has no scored file yet, so the table is of an earlier one.'
    if result.files and result.winner is None:  # Every score is 0.
        return None
    if state.status == FINISHED and state.has_decayed:
        return _after_a_decay(result, criterion, state.rate_left or 0)
    name, scores = _leading_curve(result, criterion)
    resume = _how(result, start.resume) if state.status == STOPPED else ''
    finish = resume and f' To finish the run{resume}'
    if len(scores) < FEWEST_VALIDATIONS:
        return (
            f'With {len(scores)} validation(s), mmavg cannot tell whether more training would '
            f'help: that takes {FEWEST_VALIDATIONS}.{finish}'
        )
    since = rising_since({s: criterion.signed_score({criterion.key: y}) for s, y in scores.items()})
    if since is None:
        return finish.strip() or None
    then = f'{format_score(scores[since])} at {start.unit} {since}'
    now = f'{format_score(scores[max(scores)])} at {start.unit} {max(scores)}'
    verb = 'rising' if criterion.rule == 'greater' else 'improving'
    rising = f'The {name} is still {verb}, from {then} to {now}'
    if state.status != FINISHED:
        return f'{rising}.{finish or " Let the run finish."}'
    if state.rate_left is not None and state.rate_left < _HELD:
        return (
            f'{rising}, but the learning rate is down to {state.rate_left:.0%} of its peak. To '
            'train longer, start a new run with a longer schedule.'
        )
    longer = _how(result, start.longer)
    return (
        f'{rising}. To train longer{longer}' if longer else f'{rising}, so a longer run may gain.'
    )


def _how(result: Ranking, template: str) -> str:
    folder = shlex.quote(str(result.record.folder))
    return template and f': {Template(template).safe_substitute(folder=folder)}'


def _leading_curve(result: Ranking, criterion: Criterion) -> tuple[str, dict[int, float]]:
    """The best score of each validation, whichever weights had it."""
    rows = [r for r in result.history if not r.is_final and criterion.score(r.metrics) is not None]
    leaders = {
        row.step: row for row in sorted(rows, key=lambda r: criterion.signed_score(r.metrics))
    }
    is_averaged = bool(leaders) and all(row.tag not in RAW_TAGS for row in leaders.values())
    curve = {step: row.metrics[criterion.key] for step, row in leaders.items()}
    return 'average' if is_averaged else 'score', curve


def _after_a_decay(result: Ranking, criterion: Criterion, rate_left: float) -> str:
    decayed = f'The learning rate had decayed to {rate_left:.1%} of its peak'
    raw = best_raw(result.history, criterion)
    averages = [criterion.signed_score(r.metrics) for r in result.history if r.tag not in RAW_TAGS]
    if raw is None or max(averages, default=-math.inf) == -math.inf:
        return f'{decayed}, so a longer run needs a new schedule.'
    gain = max(averages) - criterion.signed_score(raw.metrics)
    if result.winner is not None and not is_baseline(result.winner):
        return f'{decayed}, and averaging still gained. A longer run needs a new schedule.'
    if gain >= -ALIKE * abs(raw.metrics[criterion.key]):
        return f'{decayed}, which left nothing to average.{_hold_it(result.start)}'
    return (
        f'{decayed}, and the best average is worse than the raw model by {format_score(-gain)}. '
        'Next time, average later samples or refresh BatchNorm.'
    )


def _hold_it(start: Start | None) -> str:
    if start and ' --swa ' in start.longer:  # The cycles of an SWA phase end low on purpose.
        return ''
    flag = '--hold-lr' if start and start.log else 'hold_lr'
    return f' A new run at a constant learning rate ({flag}) leaves more to average.'


def closing_text(result: Ranking) -> str:
    text = format_ranking(result, advice(result, state_of(result.record)))
    return f'Weight averaging results\n{text}'
