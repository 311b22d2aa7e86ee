"""The product's own rules for stopping and for noise, replayed on a run's recorded scores."""

from __future__ import annotations

import re
from typing import Iterator

from mmavg.training.averager import PASSES_AFTER_A_DECAY
from mmavg.training.search import Width, pick_width
from mmavg.training.tracks import DEFAULT_WIDTH, OTHER_WIDTHS
from mmavg.workdir.advice import FEWEST_VALIDATIONS, rising_since
from mmavg.workdir.metrics import ALIKE
from mmavg.workdir.noise import is_clear_lead
from study.results import Result


def shortened_search(result: Result, has_decayed: bool) -> tuple[int, float]:
    """The closing passes that are spent, and the validation AP that the verdict loses by that."""
    scores = {Width(DEFAULT_WIDTH): result.averaged[-1][1]}
    for label, score in result.closing.items():
        scores[Width(float(re.findall(r'\d\.\d+', label)[0]), 'refreshed' in label)] = score
    tried = []

    def goodness(width: Width) -> float:
        tried.append(scores[width])
        return scores[width]

    budget = 1 + (PASSES_AFTER_A_DECAY if has_decayed else 8)
    can_refresh = any(width.refreshed for width in scores)
    pick_width(goodness, (DEFAULT_WIDTH, *OTHER_WIDTHS), can_refresh, budget, ALIKE)
    return len(tried) - 1, result.best - max(*tried, *(y for _, y in result.raw + result.averaged))


def advice_calls(result: Result) -> Iterator[bool]:
    """For each place to cut the run at which it is said to rise: whether it then did."""
    scores = [score for _, score in result.averaged]
    for cut in range(FEWEST_VALIDATIONS, len(scores)):
        if rising_since(dict(enumerate(scores[:cut]))) is not None:
            yield max(scores[cut:]) > (1 + ALIKE) * max(scores[:cut])


def gains_on_test(result: Result) -> tuple[float, float]:
    """Over the last raw model: of the highest-scoring file, and of the one that mmavg names.

    Of the raw models only the last was tested, so it stands for the best one.
    """
    pairs = [(raw, average) for (_, raw), (_, average) in zip(result.raw, result.averaged)]
    gain = result.files['verdict'][1] - result.files['last raw'][1]
    is_clear = is_clear_lead(max(raw for raw, _ in pairs), pairs, list(result.closing.values()))
    return gain, gain * is_clear
