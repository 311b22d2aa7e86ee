"""A COCO-format data set of circles, squares and triangles on noisy backgrounds."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

CLASSES = ('circle', 'square', 'triangle')
SIZE = 96
_SPLITS = {'train': 256, 'val': 64, 'test': 64}


def write_dataset(root: Path) -> None:
    """Draw the pictures of all splits, and write their annotations."""
    (root / 'images').mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    for split, count in _SPLITS.items():
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for image_id in range(count):
            picture, objects = _draw(random)
            name = f'{split}_{image_id}.png'
            picture.save(root / 'images' / name)
            images.append(dict(id=image_id, file_name=name, width=SIZE, height=SIZE))
            for label, box in objects:
                ids = dict(id=len(annotations) + 1, image_id=image_id, category_id=label + 1)
                annotations.append(dict(ids, bbox=box, area=box[2] * box[3], iscrowd=0))
        categories = [dict(id=label + 1, name=name) for label, name in enumerate(CLASSES)]
        coco = dict(info={}, images=images, annotations=annotations, categories=categories)
        (root / f'{split}.json').write_text(json.dumps(coco))


def _draw(random: np.random.Generator) -> tuple[Image.Image, list[tuple[int, list[int]]]]:
    """Draw one picture, and return it with each shape's label and box."""
    blotches = random.integers(0, 110, (4, 4, 3), dtype=np.uint8)
    picture = Image.fromarray(blotches).resize((SIZE, SIZE), Image.Resampling.BILINEAR)
    pen = ImageDraw.Draw(picture)
    objects: list[tuple[int, list[int]]] = []
    for _ in range(8):
        side = int(random.integers(16, 40))
        x, y = map(int, random.integers(0, SIZE - side, 2))
        if any(a - side < x < a + s and b - side < y < b + s for _, (a, b, s, _) in objects):
            continue
        label, colour = int(random.integers(3)), tuple(map(int, random.integers(90, 256, 3)))
        right, bottom = x + side - 1, y + side - 1
        if CLASSES[label] == 'triangle':
            pen.polygon([(x, bottom), (right, bottom), ((x + right) / 2, y)], colour)
        else:
            (pen.ellipse if CLASSES[label] == 'circle' else pen.rectangle)(
                (x, y, right, bottom), colour
            )
        objects.append((label, [x, y, side, side]))
    noisy = np.asarray(picture) + random.normal(0, 20, (SIZE, SIZE, 3))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), objects
