"""COCO's AP from the matches of a real evaluation, for any weighting of the images."""

from __future__ import annotations

import re
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Iterator, Sequence

import numpy as np
import torch

from mmavg.utils.patching import replaced
from mmavg.workdir.metrics import Metrics

_RECALLS = torch.from_numpy(np.linspace(0, 1, 101))
_TRUE, _IGNORED = 1, 2  # A false detection is 0.
_DRAWS_AT_ONCE = 50
# By a key's ending: its one IoU threshold, and the index of its range of areas.
_SUBSETS = {'50': (0.5, 0), '75': (0.75, 0), 's': (None, 1), 'm': (None, 2), 'l': (None, 3)}


@dataclass(frozen=True)
class ClassMatches:
    """One class's detections by falling score."""

    images: torch.Tensor  # The index of each one's image.
    outcomes: torch.Tensor  # For each IoU threshold and detection.
    objects: torch.Tensor  # For each image, the number of objects to find.

    def average_precision(self, counts: torch.Tensor) -> torch.Tensor:
        """Compute the AP for each row of `counts`, which says how often each image is drawn."""
        total = (counts * self.objects).sum(1, keepdim=True).double()
        repeats = counts[:, self.images]
        ranks = repeats.cumsum(1, dtype=counts.dtype)
        sums = torch.zeros(len(counts), dtype=torch.float64)
        recalls = _RECALLS.expand(len(counts), -1).contiguous()
        for outcomes in self.outcomes:
            # Precision peaks only at true positives, so the others need no column of their own.
            (hits,), (ignored,) = torch.where(outcomes == _TRUE), torch.where(outcomes == _IGNORED)
            found = repeats[:, hits].cumsum(1).double()
            skipped = torch.nn.functional.pad(repeats[:, ignored].cumsum(1), (1, 0))
            judged = ranks[:, hits] - skipped[:, torch.searchsorted(ignored, hits)]
            precision = torch.nn.functional.pad(found / judged.clamp(min=1), (0, 1))
            envelope = precision.flip(1).cummax(1).values.flip(1)
            sums += envelope.gather(
                1, torch.searchsorted(found / total.clamp(min=1), recalls)
            ).mean(1)
        return torch.where(total[:, 0] > 0, sums / len(self.outcomes), torch.nan)


@dataclass(frozen=True)
class Matches:
    """The matches of one evaluation, by class."""

    names: list[str]
    classes: list[ClassMatches]
    miscounts: bool  # pycocotools takes a match with the annotation of id 0 for none.

    @property
    def images(self) -> int:
        """The number of images."""
        return len(self.classes[0].objects)

    def precisions(self, counts: torch.Tensor | None = None) -> torch.Tensor:
        """Compute a row of APs for each draw, with a column for each class."""
        counts = torch.ones(1, self.images) if counts is None else counts
        return torch.stack([each.average_precision(counts.int()) for each in self.classes], 1)


def bootstrap_counts(images: int, draws: int) -> Iterator[torch.Tensor]:
    """Yield how often each image is drawn with replacement, some draws at a time.

    They are the same in every call, which pairs the draws of two models.
    """
    random = np.random.default_rng(0)
    at_once = max(1, min(_DRAWS_AT_ONCE, 10**7 // images))
    for done in range(0, draws, at_once):
        rows = min(at_once, draws - done)
        yield torch.from_numpy(random.multinomial(images, np.full(images, 1 / images), rows))


@contextmanager
def collected_evaluations() -> Iterator[list[Any]]:
    """Collect each `COCOeval` that runs in the block, with its matches."""
    evaluations: list[Any] = []
    if find_spec('pycocotools') is None:
        yield evaluations
        return
    from pycocotools.cocoeval import COCOeval

    accumulate = COCOeval.accumulate

    def collect(evaluation: Any, *arguments: object) -> None:
        evaluations.append(evaluation)
        accumulate(evaluation, *arguments)

    with replaced(COCOeval, 'accumulate', collect):
        yield evaluations


def matches_behind(key: str, metrics: Metrics, evaluations: Sequence[Any]) -> Matches | None:
    """Find the matches that give a score. None unless it is COCO's box or mask AP."""
    kind = re.search(rf'(bbox|segm)_(mAP(?:_(?:{"|".join(_SUBSETS)}))?)$', key)
    if kind is None:
        return None
    # An evaluator with several data sets or model halves logs them in the order of their passes.
    keys = [each for each in metrics if each.endswith(kind[0])]
    alike = [e for e in evaluations if e.params.iouType == kind[1] and e.params.useCats]
    evaluation = alike[keys.index(key)] if len(keys) == len(alike) else None
    if not getattr(evaluation, 'evalImgs', None):
        return None
    matches = matches_of(evaluation, kind[2][4:])
    return matches if abs(matches.precisions().nanmean() - metrics[key]) < 5.01e-4 else None


def matches_of(evaluation: Any, subset: str = '') -> Matches:
    """Take the matches out of an evaluation, for one IoU threshold or size if `subset` says."""
    params, truth = evaluation.params, evaluation.cocoGt
    threshold, area = _SUBSETS.get(subset, (None, 0))
    levels = np.flatnonzero([threshold in (None, each) for each in params.iouThrs])
    limit = params.maxDets[2] if subset else 100
    images, classes = len(params.imgIds), {}
    for index, category in enumerate(params.catIds):
        first = (index * len(params.areaRng) + area) * images
        classes[category] = _class_matches(
            evaluation.evalImgs[first : first + images], levels, limit
        )
    names = [truth.cats[category].get('name', str(category)) for category in classes]
    return Matches(names, list(classes.values()), miscounts=0 in truth.anns)


def _class_matches(of_images: Sequence[Any], levels: np.ndarray, limit: int) -> ClassMatches:
    """Join one class's detections over all images, by falling score."""
    objects = np.zeros(len(of_images), np.int32)
    # An empty part first, for a class that is never detected.
    parts = [(np.zeros(0), np.zeros(0, int), np.zeros((len(levels), 0), np.int8))]
    for index, found in enumerate(of_images):
        if found is not None:
            objects[index] = np.count_nonzero(np.asarray(found['gtIgnore']) == 0)
            scores = np.array(found['dtScores'][:limit], float)
            outcomes = np.where(found['dtIgnore'], _IGNORED, found['dtMatches'] != 0)
            parts.append(
                (scores, np.full(len(scores), index), outcomes[levels, :limit].astype(np.int8))
            )
    scores, images, outcomes = (np.concatenate(each, -1) for each in zip(*parts))
    order = np.argsort(-scores, kind='stable')
    return ClassMatches(*map(torch.from_numpy, (images[order], outcomes[:, order], objects)))
