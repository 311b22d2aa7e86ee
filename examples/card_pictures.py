"""A small UNet that learns to draw the objects in a COCO-format data set, and its loss."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel
from diffusers.utils import make_image_grid
from PIL import Image

SIDE = 16
SAMPLING_STEPS = 20
SCHEDULE = DDIMScheduler(beta_schedule='squaredcos_cap_v2')


def pictures(root: Path, split: str) -> torch.Tensor:
    """Cut out each object, with values from -1 to 1. `root` has `images/` and a `SPLIT.json`."""
    coco = json.loads((root / f'{split}.json').read_bytes())
    files = {image['id']: root / 'images' / image['file_name'] for image in coco['images']}
    crops = []
    for annotation in coco['annotations']:
        x, y, width, height = annotation['bbox']
        with Image.open(files[annotation['image_id']]) as image:
            crop = image.convert('RGB').crop((x, y, x + width, y + height)).resize((SIDE, SIDE))
        crops.append(np.asarray(crop))
    return torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2) / 127.5 - 1


def small_unet() -> Any:
    return UNet2DModel(
        SIDE,
        block_out_channels=(16, 32, 32),
        down_block_types=('DownBlock2D',) * 3,
        up_block_types=('UpBlock2D',) * 3,
        layers_per_block=1,
        norm_num_groups=8,
    )


def denoising_loss(unet: Any, clean: torch.Tensor) -> torch.Tensor:
    """Add noise of a random strength to each picture, and measure how well the UNet finds it."""
    noise = torch.randn_like(clean)
    times = torch.randint(len(SCHEDULE), (len(clean),), device=clean.device)
    found = unet(SCHEDULE.add_noise(clean, noise, times), times).sample
    return torch.nn.functional.mse_loss(found, noise)


def draw(unet: Any) -> Image.Image:
    """Draw 16 pictures, always from the same noise."""
    pipeline = DDIMPipeline(unet, SCHEDULE)
    pipeline.set_progress_bar_config(disable=True)
    noise = torch.Generator().manual_seed(0)
    drawn = pipeline(16, noise, num_inference_steps=SAMPLING_STEPS).images
    return make_image_grid(drawn, rows=2, cols=8, resize=4 * SIDE)
