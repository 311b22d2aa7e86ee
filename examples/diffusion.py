"""Train a small diffusion model with Accelerate: diffusion.py DATA WORK_DIR [STEPS].

It needs diffusers. There is no validation set: the average is the result, and the pictures in
WORK_DIR are drawn from it. Started again, it goes on from its newest checkpoint.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from card_pictures import denoising_loss, draw, pictures, small_unet
from diffusers import UNet2DModel

import mmavg

data, work_dir = map(Path, sys.argv[1:3])
steps = int(sys.argv[3]) if len(sys.argv) > 3 else 1200
save_interval = steps // 8
torch.manual_seed(0)
accelerator = Accelerator()
unet, train = small_unet(), pictures(data, 'train').to(accelerator.device)
model, optimizer = accelerator.prepare(unet, torch.optim.AdamW(unet.parameters(), lr=2e-3))

averager = mmavg.Averager(model, work_dir=work_dir, save=UNet2DModel.save_pretrained)
accelerator.register_for_checkpointing(averager)


# As in diffusers' own scripts, a checkpoint has the model in a folder that from_pretrained opens.
def save_unet(models: list[Any], weights: list[Any], folder: str) -> None:
    weights.clear()
    if accelerator.is_main_process:
        unet.save_pretrained(Path(folder, 'unet'))


def load_unet(models: list[Any], folder: str) -> None:
    models.clear()
    unet.load_state_dict(UNet2DModel.from_pretrained(folder, subfolder='unet').state_dict())


accelerator.register_save_state_pre_hook(save_unet)
accelerator.register_load_state_pre_hook(load_unet)
done = max((int(each.name.split('-')[1]) for each in work_dir.glob('checkpoint-*')), default=0)
torch.manual_seed(accelerator.process_index)
if done:
    accelerator.load_state(str(work_dir / f'checkpoint-{done}'))

for step in range(done + 1, steps + 1):
    accelerator.backward(denoising_loss(model, train[torch.randint(len(train), (16,))]))
    optimizer.step()
    optimizer.zero_grad()
    averager.step()
    if step % save_interval == 0:
        accelerator.save_state(str(work_dir / '.saving'))
        accelerator.wait_for_everyone()
        if accelerator.is_main_process:
            with averager.applied():
                draw(unet).save(work_dir / f'pictures-{step}.png')
            (work_dir / '.saving').rename(work_dir / f'checkpoint-{step}')
            print(f'Saved checkpoint-{step}.', flush=True)

best = averager.finish()

if accelerator.is_main_process:
    # The EMA's length need not be chosen before the training.
    longer = mmavg.average(work_dir, sigma_rel=0.1, out=work_dir / 'longer', force=True)
    draw(UNet2DModel.from_pretrained(best.path)).save(work_dir / 'pictures.png')
    draw(UNet2DModel.from_pretrained(longer.path, subfolder='unet')).save(work_dir / 'longer.png')
    print(longer)
