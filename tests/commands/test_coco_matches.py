"""Single draws against pycocotools, on data sets in which the images are really repeated."""

import numpy as np
import pytest
import torch

from mmavg.commands.coco_matches import bootstrap_counts, matches_behind, matches_of

pytestmark = pytest.mark.det
IMAGES, CATEGORIES = 12, [1, 2, 5, 7]


def scene(random):
    """Objects, some of them crowds, and detections near them. Category 7 never occurs."""
    count = random.integers(0, 6)
    boxes = np.hstack(
        [random.uniform(0, 30, (count + 1, 2)), random.uniform(8, 30, (count + 1, 2))]
    )
    kinds = random.choice(CATEGORIES[:3], count + 1)
    truths = [
        dict(
            bbox=box.tolist(), category_id=int(kind), iscrowd=int(random.random() < 0.2), area=area
        )
        for box, kind, area in zip(boxes[:count], kinds, random.choice([99, 2000, 10**4], count))
    ]
    near = random.integers(0, count + 1, random.choice([0, 5, 12, 260]))
    found = (boxes[near] + random.normal(0, 1.5, (len(near), 4))).clip(1)
    return truths, kinds[near], random.random(len(near)), found


def as_mask(box):
    from pycocotools import mask

    return mask.frPyObjects(np.array([box]), 64, 64)[0]


def data_set(scenes, masks):
    from pycocotools.coco import COCO

    coco, detections = COCO(), []
    annotations = [dict(t, image_id=i) for i, (truths, *_) in enumerate(scenes) for t in truths]
    coco.dataset = dict(
        info={},
        images=[dict(id=index, height=64, width=64) for index in range(len(scenes))],
        categories=[dict(id=each) for each in CATEGORIES],
        annotations=[
            dict(a, id=n, segmentation=as_mask(a['bbox'])) for n, a in enumerate(annotations, 1)
        ],
    )
    coco.createIndex()
    for index, (_, kinds, scores, boxes) in enumerate(scenes):
        detections.append((index, kinds, scores, list(map(as_mask, boxes)) if masks else boxes))
    return coco, detections


def evaluated(scenes, masks):
    from pycocotools.cocoeval import COCOeval

    coco, detections = data_set(scenes, masks)
    results = [
        dict(
            {'segmentation': shape} if masks else {'bbox': shape.tolist()},
            image_id=image,
            category_id=kind,
            score=score,
        )
        for image, *columns in detections
        for kind, score, shape in zip(*columns)
    ]
    evaluation = COCOeval(coco, coco.loadRes(results), 'segm' if masks else 'bbox')
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation


def by_pycocotools(scenes, masks):
    precisions = evaluated(scenes, masks).eval['precision'][..., 0, -1].mean((0, 1))
    return np.where(precisions < 0, np.nan, precisions)


@pytest.mark.parametrize('masks, seed', [(False, 0), (False, 1), (True, 2)])
def test_each_draw_equals_pycocotools(masks, seed):
    random = np.random.default_rng(seed)
    scenes = [scene(random) for _ in range(IMAGES)]
    matches = matches_of(evaluated(scenes, masks))
    counts = torch.cat([torch.ones(1, IMAGES, dtype=int), *bootstrap_counts(IMAGES, 3)])
    assert counts.sum(1).tolist() == [IMAGES] * 4 and counts.max() > 1
    for row, ours in zip(counts.tolist(), matches.precisions(counts)):
        repeated = [each for each, count in zip(scenes, row) for _ in range(count)]
        np.testing.assert_allclose(ours, by_pycocotools(repeated, masks), atol=1e-12)
        assert ours.nanmean() > 0


def test_each_of_coco_s_keys_is_found_by_its_logged_score():
    random = np.random.default_rng(3)
    scenes = [scene(random) for _ in range(IMAGES)]
    other, evaluation = evaluated(scenes[:6], False), evaluated(scenes, False)
    evaluation.summarize()
    for ending, score in zip(('', '_50', '_75', '_s', '_m', '_l'), evaluation.stats):
        key = f'second/bbox_mAP{ending}'
        metrics = {f'first/bbox_mAP{ending}': 0.5, key: round(score, 3)}
        found = matches_behind(key, metrics, [other, evaluation])
        assert found.precisions().nanmean() == pytest.approx(score, abs=1e-12)
        assert matches_behind(key, {key: score + 0.001}, [evaluation]) is None
        assert matches_behind(key, {key: score}, [evaluation, other]) is None
    assert matches_behind('AR@100', {'AR@100': 0.5}, [evaluation]) is None
