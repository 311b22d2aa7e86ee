"""Which file mmavg names, replayed on a run's recorded scores."""

from __future__ import annotations

from study.design import Score

# The most final passes that each makes: the other two widths, and then the refresh.
SEARCHES = {'Middle width': 0, 'Best of three': 2, 'With the refresh': 3}
WHOLE_SEARCH = 'With the refresh'
_AUTOMATIC = 'auto_'


def final_passes(scores: list[Score], search: str) -> list[Score]:
    """List the final evaluations that a search makes.

    The recorded runs also tried mixed widths and further refreshes, which mmavg does not.
    """
    recorded = [each for each in scores if each.weights == _AUTOMATIC and each.candidate]
    refreshed = [each for each in recorded if each.candidate.endswith('refreshed')]
    return [*recorded[:2], *refreshed[:1]][: SEARCHES[search]]


def named(scores: list[Score], sign: int, search: str = WHOLE_SEARCH) -> Score:
    """Find the checkpoint with the best validation score. The raw weights win a tie."""
    raw = [each for each in scores if each.weights == 'raw']
    regular = [each for each in scores if each.weights == _AUTOMATIC and not each.candidate]
    # Of equal raw scores the later is named, and of equal averages the earlier.
    candidates = [*reversed(raw), *regular, *final_passes(scores, search)]
    return max(candidates, key=lambda each: sign * each.val)
