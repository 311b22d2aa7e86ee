"""A pretrained ResNet-18, and crops of the objects in a COCO-format data set to classify."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

SIDE = 64


def crops(root: Path, split: str) -> DataLoader:
    """`root` has `images/` and a `SPLIT.json`."""
    coco = json.loads((root / f'{split}.json').read_bytes())
    files = {image['id']: root / 'images' / image['file_name'] for image in coco['images']}
    classes = sorted(category['id'] for category in coco['categories'])
    pixels, labels = [], []
    for annotation in coco['annotations']:
        x, y, width, height = annotation['bbox']
        with Image.open(files[annotation['image_id']]) as image:
            crop = image.convert('RGB').crop((x, y, x + width, y + height)).resize((SIDE, SIDE))
        pixels.append(np.asarray(crop))
        labels.append(classes.index(annotation['category_id']))
    images = (torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2) / 255 - 0.45) / 0.225
    return DataLoader(TensorDataset(images, torch.tensor(labels)), 32, shuffle=split == 'train')


def classifier(root: Path) -> torch.nn.Module:
    classes = len(json.loads((root / 'train.json').read_bytes())['categories'])
    return timm.create_model('resnet18.a1_in1k', pretrained=True, num_classes=classes)
