"""Two files on the same images: the difference, and whether it is more than noise."""

from __future__ import annotations

import io
import math
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Sequence

import numpy as np
import torch
from mmengine.config import Config

from mmavg.compat.patching import replaced
from mmavg.compat.runners import ground_truth_of
from mmavg.errors import InputError, check_int
from mmavg.offline.average import read_source
from mmavg.offline.offline_scorer import open_scorer, require_split, score_quietly
from mmavg.offline.progress import Progress
from mmavg.offline.report import file_to_use
from mmavg.record.importing import wanted_by
from mmavg.record.metrics import Criterion, Metrics, Wanted
from mmavg.record.verdict import choose_criterion
from mmavg.scoring import coco_matches
from mmavg.scoring.coco_matches import ClassMatches, Detections
from mmavg.scoring.passes import metrics_of
from mmavg.scoring.scorer import Scorer
from mmavg.scoring.weights import Saved
from mmavg.tables import format_table


@dataclass(frozen=True)
class Comparison:
    paths: Sequence[str]
    criterion: Criterion
    scores: Sequence[float]
    interval: tuple[float, float] | None = None
    # The two scores of each class that has objects.
    classes: dict[str, tuple[float, float]] = field(default_factory=dict)

    @property
    def difference(self) -> float:
        return self.scores[1] - self.scores[0]

    def as_json(self) -> dict[str, object]:
        return {
            'key': self.criterion.key,
            'scores': self.scores,
            'difference': self.difference,
            'interval': self.interval,
            'classes': {name: b - a for name, (a, b) in self.classes.items()},
        }

    def as_text(self) -> str:
        rows = {self.criterion.key: (self.scores[0], self.scores[1]), **self.classes}.items()
        table = format_table(
            ['', 'A', 'B', 'B - A'], [(n, a, b, f'{b - a:+.4f}') for n, (a, b) in rows]
        )
        text = f'A: {self.paths[0]}\nB: {self.paths[1]}\n{table}\nB - A is {self.difference:+.4f}'
        if self.interval is None:
            lower = ' Lower is better.' * (self.criterion.rule == 'less')
            return (
                f'{text}.{lower} That is the plain difference: only COCO box and mask AP get an '
                'interval.'
            )
        low, high = self.interval
        reading = 'B is better' if low > 0 else 'A is better' if high < 0 else 'it may be noise'
        return (
            f'{text}, with the 95% interval {low:+.4f} to {high:+.4f} over the images: {reading}.'
        )


def compare(
    cfg: Config, targets: Sequence[str], split: str, wanted: Wanted, draws: int, trust: bool = False
) -> Comparison:
    check_int('--draws', draws, 40)
    require_split(cfg, split)
    paths = list(map(file_to_use, targets))
    both = [Saved(read_source(Path(path), trust, raw=False).weights, path) for path in paths]
    with open_scorer(cfg) as scorer:
        with redirect_stdout(io.StringIO()):
            metrics = metrics_of(getattr(scorer.runner, f'{split}_loop'))
        if any(getattr(metric, 'format_only', False) for metric in metrics):
            raise InputError(
                f'The {split} evaluator has format_only=True. Use a split with labels.'
            )
        if coco := _coco_criterion(metrics, wanted, wanted_by(cfg)):
            return _compare_coco(scorer, split, both, *coco, draws)
        scores, progress = [], Progress(2)
        for weights in both:
            scores.append(score_quietly(scorer, weights, split))
            progress.advance(f'Scored {weights.source}')
    criterion = choose_criterion(scores, wanted, wanted_by(cfg))
    for path, each in zip(paths, scores):
        if criterion is None or criterion.score(each) is None:
            raise InputError(
                f'The evaluator returned no score for {path}. Check it with `mmavg test`.'
            )
    assert criterion is not None
    return Comparison(paths, criterion, [each[criterion.key] for each in scores])


def _coco_criterion(
    metrics: Sequence[Any], wanted: Wanted, configured: Wanted
) -> tuple[Any, Criterion] | None:
    """The metric and the key, if the one to compare by is COCO's box or mask AP."""
    owners = {
        f'{metric.prefix}/{kind}_mAP' if metric.prefix else f'{kind}_mAP': metric
        for metric in metrics
        # Subclasses that compute otherwise (LVIS, panoptic) have other keys or rules.
        if type(metric).compute_metrics.__qualname__ == 'CocoMetric.compute_metrics'
        and 100 in getattr(metric, 'proposal_nums', ())
        for kind in metric.metrics
        if kind in ('bbox', 'segm')
    }
    has_headline = any('Panoptic' in type(metric).__name__ for metric in metrics)
    wanted = wanted.over(configured)
    if wanted.key == 'auto' and has_headline:
        return None
    try:
        criterion = wanted.resolve(owners)
    except InputError:
        return None
    return owners[criterion.key], criterion


def _compare_coco(
    scorer: Scorer, split: str, both: Sequence[Saved], metric: Any, criterion: Criterion, draws: int
) -> Comparison:
    progress, precisions = Progress(4), []
    for weights in both:
        results = _results_of(scorer, split, weights, metric)
        progress.advance(f'Ran {weights.source}')
        names, matches = _matches(metric, results, masks=criterion.key.endswith('segm_mAP'))
        images = len(matches[0].objects)
        counts = torch.cat([torch.ones(1, images), coco_matches.bootstrap_counts(images, draws)])
        precisions.append(coco_matches.class_precisions(matches, counts))
        progress.advance(f'Resampled its {images} images {draws} times')
    first, second = (each.nanmean(1) for each in precisions)
    if first[0].isnan():
        raise InputError(f'The {split} split has no objects. Use a split with labels.')
    low, high = (second - first)[1:].nanquantile(torch.tensor([0.025, 0.975]).double()).tolist()
    pairs = zip(names, zip(precisions[0][0].tolist(), precisions[1][0].tolist()))
    classes = {name: pair for name, pair in pairs if not math.isnan(pair[0])}
    scores = [round(each[0].item(), 3) for each in (first, second)]  # As MMDetection logs them.
    return Comparison([str(w.source) for w in both], criterion, scores, (low, high), classes)


def _results_of(scorer: Scorer, split: str, weights: Saved, metric: object) -> list[Any]:
    """What `metric` collects in a pass. Its own matching would take longer than all the draws."""
    collected: dict[object, list[Any]] = {}

    def collect(owner: object, results: list[Any]) -> Metrics:
        collected[owner] = list(results)
        return {}

    with ExitStack() as stack:
        for each in metrics_of(getattr(scorer.runner, f'{split}_loop')):
            stack.enter_context(replaced(each, 'compute_metrics', partial(collect, each)))
        score_quietly(scorer, weights, split)
    return collected[metric]


def _matches(metric: Any, results: list[Any], masks: bool) -> tuple[list[str], list[ClassMatches]]:
    truths, found = zip(*results)
    coco = ground_truth_of(metric)
    if coco is None:
        from mmdet.datasets.api_wrappers import COCO

        with TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
            coco = COCO(metric.gt_to_coco_json(truths, f'{folder}/truth'))
    ids = metric.cat_ids or coco.get_cat_ids(cat_names=metric.dataset_meta['classes'])
    detections = []
    for each in found:
        boxes = each['bboxes'].astype(np.float64)
        boxes[:, 2:] -= boxes[:, :2]
        scores = each.get('mask_scores', each['scores']) if masks else each['scores']
        shapes = each.get('masks', []) if masks else boxes
        detections.append(Detections(each['img_id'], np.array(ids)[each['labels']], scores, shapes))
    matches = coco_matches.match(coco, detections, ids, np.array(metric.iou_thrs), masks)
    return [coco.cats[each]['name'] for each in ids], matches
