"""Whether an average's lead is more than noise. docs/accuracy.md says how often that is right."""

from __future__ import annotations

import statistics
from decimal import Decimal
from typing import Sequence

_STEADY_OVER = 4  # Validations. By chance, an average is ahead at so many in one run of 16.
# Of the baseline's score. On small validation sets, leads up to about this share did not hold.
_UNMEASURED_NOISE = 0.03
# Also of that score. Larger leads nearly always held, however much the run's scores had moved.
_LARGEST_NOISE = 0.08
_DIGITS = 7  # Of float32, in which most scores are computed.


def is_clear_lead(
    baseline: float, pairs: Sequence[tuple[float, float]], others: Sequence[float] = ()
) -> bool:
    """Whether the best of an average's scores beats `baseline` by more than the scores' noise.

    All scores are signed so that higher is better.

    Args:
        baseline: The best score without averaging.
        pairs: The raw and the averaged score of each validation, oldest first.
        others: Further scores of averages, such as those of other widths.
    """
    if pairs and pairs[0][0] == pairs[0][1]:  # The average of one sample is the raw model.
        pairs = pairs[1:]
    scores = sorted([*(averaged for _, averaged in pairs), *others], reverse=True)
    if not scores:
        return False
    unmeasured = _UNMEASURED_NOISE * abs(baseline)
    # The best scores are of nearly the same weights, so they differ by little but chance.
    noise = 2 * (scores[0] - scores[:3][-1]) if len(scores) > 1 else unmeasured
    # While a run improves, that gap is mostly progress. The gains over the raw model lack it.
    gains = [averaged - raw for raw, averaged in pairs[-_STEADY_OVER:]]
    if len(gains) >= 3 and min(gains) > 0:
        noise = min(noise, statistics.stdev(gains))
    # Steep progress and an unstable run's swings are changes of the weights, and no chance.
    noise = min(noise, _LARGEST_NOISE * abs(baseline))
    # A few round scores, such as 0.2 and 0.3, suggest a coarser step than they have.
    step = min(_rounding_step([baseline, *scores]), max(unmeasured, _UNMEASURED_NOISE * scores[0]))
    return scores[0] - baseline > (noise + step) * (1 + 1e-3)


def _rounding_step(scores: Sequence[float]) -> float:
    """The least by which two such scores can differ."""
    decimals = [Decimal(f'{score:.{_DIGITS}g}').normalize() for score in scores if score]
    step = 10.0 ** min((int(each.as_tuple().exponent) for each in decimals), default=0)
    distinct = sorted(set(decimals))
    is_rounded = all(len(each.as_tuple().digits) < _DIGITS - 1 for each in decimals)
    if is_rounded or len(distinct) == len(decimals):
        return step
    # Long scores tie only if they count something, such as the right answers among 87.
    return float(min((b - a for a, b in zip(distinct, distinct[1:])), default=0))
