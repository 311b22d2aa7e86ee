"""Metric keys: their prefixed forms, which one decides, and in which direction."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, Mapping

from mmengine.hooks import CheckpointHook

from mmavg.errors import InputError


def prefixed(key: str, prefix: str) -> str:
    """'coco/swa_bbox_mAP' for 'coco/bbox_mAP'. analyze_logs.py reads only the part after '/'."""
    scope, slash, name = key.rpartition('/')
    return f'{scope}{slash}{prefix}{name}'


def has_prefix(key: str, prefix: str) -> bool:
    return key.rpartition('/')[2].startswith(prefix)


def scalars(metrics: Mapping[str, Any]) -> dict[str, float]:
    """The metrics that are single numbers."""
    return {
        key: float(value) if isinstance(value, Real) else float(value.item())
        for key, value in metrics.items()
        if isinstance(value, Real) or (hasattr(value, 'item') and math.prod(value.shape) == 1)
    }


@dataclass(frozen=True)
class Criterion:
    key: str
    rule: str

    def score(self, metrics: Mapping[str, Any]) -> float | None:
        value = scalars(metrics).get(self.key)
        return value if value is not None and math.isfinite(value) else None

    def merit(self, score: float | None) -> float:
        """Higher is better, and no score is worst."""
        if score is None:
            return -math.inf
        return score if self.rule == 'greater' else -score


def choose_criterion(
    metrics: Mapping[str, Any], wanted: str, rule: str | None, options: tuple[str, str]
) -> Criterion:
    """`options` are the caller's names for `wanted` and `rule`, which errors quote."""
    keys = list(scalars(metrics))
    if wanted == 'auto':
        matches = ([key for key in keys if key.endswith('mAP')] or keys)[:1]
    else:
        matches = [wanted] if wanted in keys else [k for k in keys if k.endswith(f'/{wanted}')]
    existing = f'The keys are: {", ".join(keys) or "none"}.'
    if len(matches) != 1:
        raise InputError(f'{options[0]} {wanted!r} does not name one metric. {existing}')
    rule = rule or _infer_rule(matches[0])
    if rule is None:
        raise InputError(
            f'Cannot tell whether a greater {matches[0]} is better. Set {options[1]} to '
            f"'greater' or 'less', or {options[0]} to another key. {existing}"
        )
    return Criterion(matches[0], rule)


def _infer_rule(key: str) -> str | None:
    try:
        return CheckpointHook(save_best=key).rules[0]
    except ValueError:
        return None
