"""Which file mmavg names, replayed on a run's scores for each extent of the final search."""

from __future__ import annotations

from mmavg.workdir.advice import FEWEST_VALIDATIONS, rising_since
from mmavg.workdir.metrics import ALIKE
from mmavg.workdir.noise import is_clear_lead
from study.design import Score

# The final passes that each makes. The first two of a search are the other widths.
SEARCHES = {'Middle width': 0, 'Best of three': 2, 'Whole search': None}
AUTOMATIC = 'auto_'


def candidates(scores: list[Score], passes: int | None, prefix: str = AUTOMATIC) -> list[Score]:
    own = [each for each in scores if each.weights == prefix]
    return [s for s in own if not s.candidate] + [s for s in own if s.candidate][:passes]


def best(scores: list[Score], sign: int) -> Score:
    return max(scores, key=lambda each: sign * each.val)


def named(scores: list[Score], sign: int, passes: int | None) -> Score:
    raw, averages = candidates(scores, 0, 'raw'), candidates(scores, passes)
    at = {each.step: sign * each.val for each in raw}
    pairs = [(at[each.step], sign * each.val) for each in averages if not each.candidate]
    others = [sign * each.val for each in averages if each.candidate]
    return best(averages if is_clear_lead(max(at.values()), pairs, others) else raw, sign)


def advice_calls(scores: list[Score], sign: int) -> list[bool]:
    """For each place to cut the run at which it is said to rise: whether it then did."""
    curve = [sign * each.val for each in candidates(scores, 0)]
    return [
        max(curve[cut:]) > max(curve[:cut]) + ALIKE * abs(max(curve[:cut]))
        for cut in range(FEWEST_VALIDATIONS, len(curve))
        if rising_since(dict(enumerate(curve[:cut]))) is not None
    ]
