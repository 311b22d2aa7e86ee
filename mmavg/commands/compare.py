"""Two files on the same images: the difference, and whether it is more than noise."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Mapping, NamedTuple, Sequence

import torch

from mmavg.averaging.weights import Saved
from mmavg.commands.coco_matches import (
    Matches,
    bootstrap_counts,
    collected_evaluations,
    matches_behind,
)
from mmavg.commands.combining import read_source
from mmavg.commands.result import Result, preference
from mmavg.commands.similarity import Similarity
from mmavg.commands.targets import Target, resolve
from mmavg.utils.errors import InputError, check_choice, check_int
from mmavg.utils.files import PathLike
from mmavg.utils.text import format_difference, format_table, notices
from mmavg.workdir.metrics import Criterion, Metrics, Preference, choose_criterion
from mmavg.workdir.rows import Evaluation

if TYPE_CHECKING:
    from mmavg.integrations.mmengine.scoring import Config, ConfigHost

_MOST_DRAWS = 100_000


@dataclass
class Comparison(Result):
    """Each difference is B minus A."""

    key: str
    scores: list[float]
    difference: float
    interval: list[float] | None
    classes: dict[str, float]


class _Scored(NamedTuple):
    metrics: Metrics
    matches: Matches | None


def compare(
    config: Config | PathLike,
    a: PathLike,
    b: PathLike,
    *,
    split: str = 'val',
    draws: int = 1000,
    metric: str = 'auto',
    rule: str | None = None,
    cfg_options: Mapping[str, object] | None = None,
    trust_checkpoints: bool = False,
    allow_mismatch: bool = False,
) -> Comparison:
    """Score two checkpoints on the same images, and tell a difference from noise.

    COCO's box and mask AP get a paired bootstrap interval, and other metrics the difference alone.

    Args:
        config: An MMEngine config, or its path.
        a, b: Checkpoints, or work dirs for their best files. The difference is `b` minus `a`.
        split: `'val'` or `'test'`.
        draws: Of the bootstrap.
        metric, rule: The key that ranks files, and `'greater'` or `'less'`. Both are inferred.
        cfg_options: Settings that override the config's, such as `{'model.test_cfg.nms_pre': 500}`.
        trust_checkpoints: Load files with any objects, which runs any code that they hold.
        allow_mismatch: Go on although the files differ in their classes or settings.
    """
    from mmavg.integrations.mmengine.scoring import config_for, open_host, require_split

    if check_int('--draws', draws, 40) > _MOST_DRAWS:
        raise InputError(f'--draws takes up to {_MOST_DRAWS}, not {draws}. 1000 are enough.')
    cfg, asked = config_for(config, cfg_options), preference(metric, rule)
    require_split(cfg, check_choice('--split', split, ('val', 'test')))
    targets = [resolve(each, asked) for each in (a, b)]
    weights, similarity = [], Similarity(allow_mismatch, are_scored=True)
    for path in (Path(each.path) for each in targets):
        source = read_source(path, trust_checkpoints, raw=False)
        similarity.check(path, source, is_averaged=False)
        weights.append(Saved(source.weights, path))
    with open_host(cfg, trust_checkpoints, [split]) as host:
        if host.only_formats(split):
            raise InputError(
                f'The {split} evaluator has format_only=True. Use a split with labels.'
            )
        configured = host.preference.over(targets[1].preference.over(targets[0].preference))
        criterion, both = _score(host, weights, split, asked, configured)
    key, interval, classes = criterion.key, None, {}
    scores = [each.metrics[key] for each in both]
    first, second = (each.matches for each in both)
    if first is not None and second is not None:
        if first.miscounts:
            notices.warning(
                'An annotation has the id 0, and pycocotools counts a detection of it as false. '
                "These scores do too, as the log's do. Number the annotations from 1."
            )
        of_classes = [each.precisions()[0] for each in (first, second)]
        scores = [each.nanmean().item() for each in of_classes]
        pairs = zip(first.names, zip(*(each.tolist() for each in of_classes)))
        classes = {name: pair for name, pair in pairs if not math.isnan(pair[0])}
        interval = paired_interval(first, second, draws)
    _note(targets, [{**s.metrics, key: y} for s, y in zip(both, scores)], split, key, interval)
    return Comparison(
        _text(targets, criterion, {key: scores, **classes}, interval),
        key,
        scores,
        scores[1] - scores[0],
        interval,
        {name: of_b - of_a for name, (of_a, of_b) in classes.items()},
    )


def _score(
    host: ConfigHost,
    weights: Sequence[Saved],
    split: str,
    asked: Preference,
    configured: Preference,
) -> tuple[Criterion, list[_Scored]]:
    criterion, both = None, []
    for each in weights:
        with collected_evaluations() as evaluations:
            metrics = host.score(each, split)
        criterion = criterion or choose_criterion([metrics], asked, configured)
        if criterion is None or criterion.score(metrics) is None:
            files = ', '.join(host.annotation_files(split)) or f'the {split} split'
            raise InputError(
                f'The evaluator returned no score for {each.source}. Check that it detects '
                f'anything with `mmavg test`, and that {files} has annotations.'
            )
        both.append(_Scored(metrics, matches_behind(criterion.key, metrics, evaluations)))
        notices.info(f'Scored {each.source}')
    assert criterion is not None
    if criterion.warning:
        notices.warning(criterion.warning)
    return criterion, both


def paired_interval(first: Matches, second: Matches, draws: int) -> list[float]:
    """The middle 95% of the second's AP minus the first's, on images drawn with replacement."""
    differences = [
        second.precisions(counts).nanmean(1) - first.precisions(counts).nanmean(1)
        for counts in bootstrap_counts(first.images, draws)
    ]
    return torch.cat(differences).nanquantile(torch.tensor([0.025, 0.975]).double()).tolist()


def _note(
    targets: list[Target],
    metrics: list[Metrics],
    split: str,
    key: str,
    interval: list[float] | None,
) -> None:
    """In each file's run, from that file's side."""
    for own, other, sign in ((0, 1, -1), (1, 0, 1)):
        difference = metrics[own][key] - metrics[other][key]
        ends = interval and sorted(sign * end for end in interval)
        row = Evaluation('', '', split, key, metrics[own], targets[other].path, difference, ends)
        targets[own].note(row)


def _text(
    targets: list[Target],
    criterion: Criterion,
    scores: Mapping[str, Sequence[float]],
    interval: list[float] | None,
) -> str:
    rows = [(name, a, b, format_difference(b - a)) for name, (a, b) in scores.items()]
    table = format_table(['', 'A', 'B', 'B - A'], rows)
    text = f'A: {targets[0].path}\nB: {targets[1].path}\n{table}\nB - A is {rows[0][-1]}'
    if interval is None:
        lower = ' Lower is better.' if criterion.rule == 'less' else ''
        return (
            f'{text}.{lower} That is the plain difference: only COCO box and mask AP get an '
            'interval.'
        )
    low, high = interval
    reading = 'B is better' if low > 0 else 'A is better' if high < 0 else 'it may be noise'
    ends = ' to '.join(map(format_difference, interval))
    return f'{text}, with the 95% interval {ends} over the images: {reading}.'
