"""Metric keys: their prefixed forms, which one decides, and in which direction."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from numbers import Real
from typing import Any, Dict, Iterable, Mapping

from mmavg.errors import InputError

Metrics = Dict[str, float]

# The toolboxes' headline keys, without their scope. The first pattern that fits any key decides.
_HEADLINES = (
    r'PQ|HOTA|NDS',
    r'.*mAP',
    r'(bbox_|segm_|Total )?AP|mIoU|miou|MOTA|hmean',
    r'mDice|mFscore|top-?1(_acc)?|accuracy|word_acc|Recall@1|AR@100|CIDEr',
    r'PCKh?|NME|MPJPE(_all)?|PSNR|fid|FID|SAD|rmse',
    r'[fF]1([-_]score)?|AUC|acc',
)
_LESS = re.compile(
    r'loss|(?<![a-z])(err|error|fid|kid|mae|r?mse|epe|nme|mpjpe|mrrpe|lpips|niqe|swd|sad|wer|cer|'
    r'ppl|perplexity|silog|rel)(?![a-z])'
)
_GREATER = re.compile(
    r'acc|top|ar@|auc|precision|recall|map|dice|iou|fscore|psnr|ssim|pck|hmean|cider|bleu|'
    r'(?<![a-z])(ap|ar|pq|f1|hota|mota|idf1|nds)(?![a-z])'
)


def prefixed(key: str, prefix: str) -> str:
    """'coco/swa_bbox_mAP' for 'coco/bbox_mAP'. analyze_logs.py reads only the part after '/'."""
    scope, slash, name = key.rpartition('/')
    return f'{scope}{slash}{prefix}{name}'


def has_prefix(key: str, prefix: str) -> bool:
    return key.rpartition('/')[2].startswith(prefix)


def unprefixed(key: str, prefix: str) -> str:
    scope, slash, name = key.rpartition('/')
    return f'{scope}{slash}{name[len(prefix) :]}'


def scalars(metrics: Mapping[str, Any]) -> Metrics:
    """The metrics that are single numbers."""
    return {
        str(key): float(value) if isinstance(value, Real) else float(value.item())
        for key, value in metrics.items()
        if isinstance(value, Real)
        or (math.prod(getattr(value, 'shape', [0])) == 1 and isinstance(value.item(), Real))
    }


@dataclass(frozen=True)
class Criterion:
    key: str
    rule: str

    def score(self, metrics: Metrics | None) -> float | None:
        value = (metrics or {}).get(self.key)
        return value if value is not None and math.isfinite(value) else None

    def merit(self, metrics: Metrics | None) -> float:
        """Higher is better, and no score is worst."""
        score = self.score(metrics)
        if score is None:
            return -math.inf
        return score if self.rule == 'greater' else -score


@dataclass(frozen=True)
class Wanted:
    """The key and the direction that a config or a command asks for, if any."""

    key: str = 'auto'
    rule: str | None = None

    def over(self, other: Wanted) -> Wanted:
        """This, with its gaps filled from `other`."""
        if self.key == 'auto' or _names(self.key, other.key):
            return Wanted(other.key if self.key == 'auto' else self.key, self.rule or other.rule)
        return self

    def resolve(
        self, keys: Iterable[str], names: tuple[str, str] = ('--metric', '--rule')
    ) -> Criterion:
        """`names` are the caller's names for the key and the rule, which errors quote."""
        keys = list(keys)
        if self.key == 'auto':
            matches = _by_prominence(keys, self.rule)[:1]
        else:
            matches = [self.key] if self.key in keys else [k for k in keys if _names(self.key, k)]
        existing = f'The keys are: {", ".join(keys) or "none"}.'
        if len(matches) != 1:
            raise InputError(f'{names[0]} {self.key!r} does not name one metric. {existing}')
        rule = self.rule or infer_rule(matches[0])
        if rule is None:
            raise InputError(
                f'Cannot tell whether a greater {matches[0]} is better. Set {names[1]} to '
                f"'greater' or 'less', or {names[0]} to another key. {existing}"
            )
        return Criterion(matches[0], rule)


def _names(short: str, key: str) -> bool:
    return key == short or key.endswith(f'/{short}')


def _by_prominence(keys: list[str], rule: str | None) -> list[str]:
    def rank(key: str) -> tuple[bool, int, bool]:
        name, direction = key.rpartition('/')[2], infer_rule(key)
        tiers = (tier for tier, pattern in enumerate(_HEADLINES) if re.fullmatch(pattern, name))
        contradicts = rule is not None and direction not in (None, rule)
        return contradicts, next(tiers, len(_HEADLINES)), not (rule or direction)

    return sorted(keys, key=rank)


def infer_rule(key: str) -> str | None:
    # The metric's own name comes before its scope, as in `loss/accuracy`.
    for text in (key.rpartition('/')[2].lower(), key.lower()):
        if _LESS.search(text):
            return 'less'
        if _GREATER.search(text):
            return 'greater'
    return None
