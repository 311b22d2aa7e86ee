"""Scores as text. A metric has the same number of decimals in every line and table."""

from __future__ import annotations

import re

# MMDetection rounds COCO's AP to three decimals, so a fourth would always be 0.
_COCO_KEY = re.compile(r'(bbox|segm)_mAP(_[a-z0-9]+)?$')
_SMALLEST_PLAIN_SCORE = 0.001


def format_score(score: float | None, key: str) -> str:
    """Write a score of the metric `key`. A tiny one, such as a late loss, gets an exponent."""
    if score is None:
        return 'no score'
    notation = 'e' if 0 < abs(score) < _SMALLEST_PLAIN_SCORE else 'f'
    return f'{score:.{_decimals(key)}{notation}}'


def format_difference(difference: float, key: str) -> str:
    """Write the difference of two scores with its sign. Only an exact tie reads as zero."""
    decimals = _decimals(key)
    would_vanish = difference != 0 and round(difference, decimals) == 0
    notation = 'e' if would_vanish else 'f'
    return f'{difference:+.{decimals}{notation}}'


def _decimals(key: str) -> int:
    return 3 if _COCO_KEY.search(key) else 4
