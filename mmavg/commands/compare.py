"""Two files on the same examples: the difference, and whether it is more than noise."""

from __future__ import annotations

import math
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from mmavg.commands.coco_matches import (
    Matches,
    bootstrap_counts,
    collected_evaluations,
    matches_behind,
)
from mmavg.commands.result import Result, preference
from mmavg.commands.scorers import scoring_with, weights_for
from mmavg.commands.similarity import Similarity
from mmavg.commands.sources import Source, check_finite, read_source
from mmavg.commands.targets import Target, resolve
from mmavg.training.scoring import Scoring
from mmavg.utils.errors import InputError, check_choice, check_int
from mmavg.utils.files import PathLike
from mmavg.utils.text import format_table, notices
from mmavg.workdir.metrics import AUTO, Criterion, Metrics, Preference, choose_criterion, keys_named
from mmavg.workdir.numbers import format_difference, format_score
from mmavg.workdir.rows import Evaluation
from mmavg.workdir.validation_id import ValidationSetup

_MOST_DRAWS = 100_000


@dataclass
class Comparison(Result):
    """What `compare` found. Each difference is B minus A."""

    key: str
    scores: list[float]
    difference: float
    interval: list[float] | None
    classes: dict[str, float]


class _Scored(NamedTuple):
    """One file's scores, with what an interval can be computed from."""

    metrics: Metrics
    criterion: Criterion
    setup: ValidationSetup
    matches: Matches | None
    examples: Tensor | None


def compare(
    config: Any,
    a: PathLike,
    b: PathLike,
    *,
    config_b: Any = None,
    split: str = 'val',
    draws: int = 1000,
    metric: str = 'auto',
    rule: str | None = None,
    cfg_options: Mapping[str, object] | None = None,
    trust_checkpoints: bool = False,
    allow_mismatch: bool = False,
    test_dataset: object = None,
) -> Comparison:
    """Score two checkpoints on the same examples, and tell a difference from noise.

    COCO's box and mask AP get a paired bootstrap interval, as does a score that comes with a value
    for each example. Other metrics get the difference alone.

    It scores as a training does, so the scores are the log's before rounding, and are kept in the
    record of each file's run. Files that were trained with other validation pipelines or model
    settings need `config_b`, which must have the same annotations.

    The result has `key`, `scores`, `difference`, `interval` (or None) and each of the `classes`'
    difference.

    Args:
        config: What to score with: an MMEngine config or its path, a `Scorer` or a Hugging Face
            Trainer.
        a: A checkpoint, or a work dir for its best checkpoint.
        b: Another. The difference is `b` minus `a`.
        config_b: Likewise for `b`, if that needs another model or pipeline.
        split: `'val'` or `'test'`.
        draws: How many times the bootstrap resamples the examples.
        metric: The key of the score that ranks checkpoints. By default it is inferred.
        rule: Whether a `'greater'` or a `'less'` score is better. By default it is inferred.
        cfg_options: Settings that override the config's, such as `{'model.test_cfg.nms_pre': 500}`.
        trust_checkpoints: Load files with any objects, which runs any code that they hold.
        allow_mismatch: Go on although the files differ in their classes or settings.
        test_dataset: For a Trainer: the test split.

    Examples:
        >>> result = mmavg.compare('config.py', 'run/epoch_1.pth', 'run/epoch_6.pth')
        >>> result.difference > 0
        True
    """
    if check_int('--draws', draws, 40) > _MOST_DRAWS:
        raise InputError(f'--draws takes up to {_MOST_DRAWS}, not {draws}. 1000 are enough.')
    splits, asked = [check_choice('--split', split, ('val', 'test'))], preference(metric, rule)
    configs = [config] if config_b is None else [config, config_b]
    openings = [
        scoring_with(each, cfg_options, trust_checkpoints, splits, test_dataset) for each in configs
    ]
    targets = [resolve(each, asked) for each in (a, b)]
    sources, similarity = [], Similarity(allow_mismatch, are_scored=config_b is None)
    for target in targets:
        path = Path(target.path)
        sources.append(source := read_source(path, trust_checkpoints, raw=False))
        check_finite(source.weights, path)
        similarity.check(path, source, is_averaged=False)
    of_runs = targets[1].preference.over(targets[0].preference)
    both: list[_Scored] = []
    with ExitStack() as stack:
        for target, source, opening in zip_longest(targets, sources, openings):
            if opening is not None:
                stack.close()  # One model at a time.
                scoring = stack.enter_context(opening)
            if both:
                asked = Preference(both[0].criterion.key, both[0].criterion.rule)
                _check_same_data(both[0].setup, scoring.split_setup(split), split, allow_mismatch)
            both.append(_score(scoring, source, target.path, split, asked, of_runs))
    criterion = both[0].criterion
    if criterion.warning:
        notices.warning(criterion.warning)
    is_paired = not _differences(*(each.setup for each in both))
    key, interval, classes = criterion.key, None, {}
    scores = [each.metrics[key] for each in both]
    first, second = (each.matches for each in both)
    ours, theirs = (each.examples for each in both)
    if ours is not None and theirs is not None:
        interval = _interval_of_means(ours, theirs, draws)
    elif first is not None and second is not None and is_paired and first.images == second.images:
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
    scoring: Scoring, source: Source, path: str, split: str, asked: Preference, of_runs: Preference
) -> _Scored:
    """Score one file, and choose the key to compare by."""
    if scoring.only_formats(split):
        raise InputError(f'The {split} evaluator has format_only=True. Use a split with labels.')
    with collected_evaluations() as evaluations:
        metrics = scoring.score(weights_for(scoring, source, path), split)
    # A function need not have the run's key, and then gives no cause for a warning.
    setup = scoring.split_setup(split)
    is_known = keys_named(of_runs.key, metrics) or setup.data
    criterion = choose_criterion(
        [metrics], asked, scoring.preference.over(of_runs if is_known else AUTO)
    )
    if criterion is None or criterion.score(metrics) is None:
        files = ', '.join(setup.files) or f'the {split} split'
        raise InputError(
            f'The evaluator returned no score for {path}. Check that it detects anything with '
            f'`mmavg test`, and that {files} has annotations.'
        )
    notices.info(f'Scored {path}')
    matches = matches_behind(criterion.key, metrics, evaluations)
    return _Scored(metrics, criterion, setup, matches, scoring.examples(criterion.key))


def _differences(first: ValidationSetup, second: ValidationSetup) -> list[str]:
    """Name what differs between the examples of two configs. Their pipelines may differ."""
    return first.differences(ValidationSetup(labels=second.labels, files=second.files))


def _check_same_data(
    first: ValidationSetup, second: ValidationSetup, split: str, is_allowed: bool
) -> None:
    """Refuse a second config that scores other examples, unless that is allowed."""
    if (differences := _differences(first, second)) and not is_allowed:
        raise InputError(
            f'--config-b has {differences[0]} in its {split} split, so the scores would not '
            'compare. To go on all the same, pass --allow-mismatch.'
        )


def _interval_of_means(first: Tensor, second: Tensor, draws: int) -> list[float]:
    """Compute the interval as `paired_interval` does, for a mean over the examples."""
    if len(first) != len(second):
        raise InputError(
            f'A was scored on {len(first)} examples and B on {len(second)}. Give both the same, in '
            'the same order.'
        )
    means = [
        each.double() @ (second - first) / len(first)
        for each in bootstrap_counts(len(first), draws)
    ]
    return _middle(torch.cat(means))


def _middle(differences: Tensor) -> list[float]:
    return differences.nanquantile(torch.tensor([0.025, 0.975]).double()).tolist()


def paired_interval(first: Matches, second: Matches, draws: int) -> list[float]:
    """Compute the middle 95% of the difference in AP, on images drawn with replacement."""
    differences = [
        second.precisions(counts).nanmean(1) - first.precisions(counts).nanmean(1)
        for counts in bootstrap_counts(first.images, draws)
    ]
    return _middle(torch.cat(differences))


def _note(
    targets: list[Target],
    metrics: list[Metrics],
    split: str,
    key: str,
    interval: list[float] | None,
) -> None:
    """Keep the result in each file's run, as seen from that file."""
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
    """Write the table of scores, and the sentence on their difference."""
    key = criterion.key
    rows = [
        (name, format_score(a, key), format_score(b, key), format_difference(b - a, key))
        for name, (a, b) in scores.items()
    ]
    table = format_table(['', 'A', 'B', 'B - A'], rows)
    text = f'A: {targets[0].path}\nB: {targets[1].path}\n{table}\nB - A is {rows[0][-1]}'
    if interval is None:
        lower = ' Lower is better.' if criterion.rule == 'less' else ''
        return (
            f"{text}.{lower} That is the plain difference: an interval needs COCO's box or mask "
            'AP, or a value for each example.'
        )
    low, high = interval if criterion.rule == 'greater' else (-interval[1], -interval[0])
    if low > 0:
        reading = 'B is better'
    elif high < 0:
        reading = 'A is better'
    else:
        reading = 'it may be noise'
    ends = ' to '.join(format_difference(end, key) for end in interval)
    return f'{text}, with the 95% interval {ends} over the examples: {reading}.'
