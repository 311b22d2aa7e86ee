"""COCO's AP from detections that are matched once, for any weighting of the images."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np
import torch

_RECALLS = torch.from_numpy(np.linspace(0, 1, 101))
_MAX_DETECTIONS = 100  # For each image and class.
_FALSE, _TRUE, _IGNORED = 0, 1, 2
_DRAWS_AT_ONCE = 50


class Detections(NamedTuple):
    """Of one image. A shape is a box as x, y, width and height, or a mask in run-length form."""

    image_id: int
    category_ids: np.ndarray
    scores: np.ndarray
    shapes: np.ndarray | list[Any]


@dataclass(frozen=True)
class ClassMatches:
    """One class's detections by falling score."""

    images: torch.Tensor  # The index of each one's image.
    outcomes: torch.Tensor  # For each IoU threshold and detection.
    objects: torch.Tensor  # For each image, the number of objects to find.

    def average_precision(self, counts: torch.Tensor) -> torch.Tensor:
        """For each row of `counts`, which says how often each image is drawn. NaN if no object."""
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


def class_precisions(classes: Sequence[ClassMatches], counts: torch.Tensor) -> torch.Tensor:
    """A row for each draw and a column for each class. The AP is a row's `nanmean`."""
    chunks = counts.int().split(_DRAWS_AT_ONCE)
    return torch.stack([torch.cat(list(map(c.average_precision, chunks))) for c in classes], 1)


def bootstrap_counts(images: int, draws: int) -> torch.Tensor:
    """How often each image is drawn when as many are drawn with replacement."""
    random = np.random.default_rng(0)
    return torch.from_numpy(random.multinomial(images, np.full(images, 1 / images), draws))


def match(
    coco: Any,
    detections: Sequence[Detections],
    category_ids: Sequence[int],
    thresholds: np.ndarray,
    masks: bool,
) -> list[ClassMatches]:
    """Match as pycocotools does, which takes too long over the pairs that hold nothing."""
    from pycocotools import mask as mask_tools

    index_of = {image_id: index for index, image_id in enumerate(sorted(coco.imgs))}
    objects = {each: np.zeros(len(index_of), np.int32) for each in category_ids}
    truths = defaultdict(list)
    for truth in coco.dataset['annotations']:
        if truth['category_id'] in objects and truth['image_id'] in index_of:
            truths[truth['image_id'], truth['category_id']].append(truth)
            objects[truth['category_id']][index_of[truth['image_id']]] += not truth.get('iscrowd')
    # Each list starts with an empty part, for the classes that are never detected.
    empty = (np.zeros(0), np.zeros(0, int), np.zeros((len(thresholds), 0), np.int8))
    parts = {each: [empty] for each in category_ids}
    for image in sorted(detections, key=lambda each: each.image_id):
        for category, order in _by_category(image):
            outcomes = np.zeros((len(thresholds), len(order)), np.int8)
            if known := truths.get((image.image_id, category)):
                crowd = np.array([bool(each.get('iscrowd')) for each in known])
                wanted = [coco.annToRLE(each) if masks else each['bbox'] for each in known]
                shapes = (
                    [image.shapes[i] for i in order] if masks else np.asarray(image.shapes)[order]
                )
                _assign(mask_tools.iou(shapes, wanted, crowd.tolist()), crowd, thresholds, outcomes)
            images = np.full(len(order), index_of[image.image_id])
            parts[category].append((image.scores[order], images, outcomes))
    matches = []
    for category in category_ids:
        scores, images, outcomes = (np.concatenate(each, -1) for each in zip(*parts[category]))
        order = np.argsort(-scores, kind='stable')
        arrays = (images[order], outcomes[:, order], objects[category])
        matches.append(ClassMatches(*map(torch.from_numpy, arrays)))
    return matches


def _by_category(image: Detections) -> Iterator[tuple[int, np.ndarray]]:
    groups = defaultdict(list)
    categories = image.category_ids.tolist()
    for index in np.argsort(-image.scores, kind='stable').tolist():
        groups[categories[index]].append(index)
    return ((category, np.array(each[:_MAX_DETECTIONS])) for category, each in groups.items())


def _assign(
    overlaps: np.ndarray, crowd: np.ndarray, thresholds: np.ndarray, outcomes: np.ndarray
) -> None:
    """Each detection takes the free object that it overlaps most, or else falls on a crowd."""
    needed = np.minimum(thresholds, 1 - 1e-10)[:, None]
    free = np.tile(~crowd, (len(thresholds), 1))
    levels = np.arange(len(thresholds))
    for index in np.flatnonzero(overlaps.max(1) >= needed.min()):
        enough = overlaps[index] >= needed
        offers = np.where(enough & free, overlaps[index], -1)
        chosen = len(crowd) - 1 - offers[:, ::-1].argmax(1)  # Of equal ones, the last.
        hit = offers[levels, chosen] >= 0
        free[levels[hit], chosen[hit]] = False
        outcomes[:, index] = np.where(hit, _TRUE, np.where(enough @ crowd, _IGNORED, _FALSE))
