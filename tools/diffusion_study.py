#!/usr/bin/env python
"""Compare EMAs on the training of examples/diffusion.py: diffusion_study.py DATA.

All averages of a seed follow one training. The width is chosen on the validation split, among
those that `mmavg.average` rebuilds from eight checkpoints. All losses are of the test split, over
the same eight draws of noise for each picture.
"""

from __future__ import annotations

import sys
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from diffusers.training_utils import EMAModel

import mmavg
from mmavg.utils.text import format_table

sys.path.append(str(Path(__file__).resolve().parents[1] / 'examples'))
from card_pictures import denoising_loss, pictures, small_unet

STEPS, CHECKPOINTS, BATCH, DRAWS = 1200, 8, 16, 8
SEEDS = (0, 1, 2)
WIDTHS = (0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.2)


@torch.no_grad()
def held_out_loss(unet: Any, clean: torch.Tensor) -> float:
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return mean(denoising_loss(unet, clean).item() for _ in range(DRAWS))


def losses_of(seed: int, data: Path, folder: Path) -> tuple[list[float], float]:
    """Train once, and return the losses of the table's columns with the chosen width."""
    train, val, test = (pictures(data, split) for split in ('train', 'val', 'test'))
    torch.manual_seed(seed)
    unet = small_unet()
    optimizer = torch.optim.AdamW(unet.parameters(), lr=2e-3)
    theirs, ours = EMAModel(unet.parameters()), mmavg.Averager(unet, work_dir=folder)
    for step in range(1, STEPS + 1):
        denoising_loss(unet, train[torch.randint(len(train), (BATCH,))]).backward()
        optimizer.step()
        optimizer.zero_grad()
        theirs.step(unet.parameters())
        ours.step()
        if step % (STEPS // CHECKPOINTS) == 0:
            saved = {'model': unet.state_dict(), 'averager': ours.state_dict()}
            torch.save(saved, folder / f'step_{step}.pt')
    ours.finish()

    losses = [held_out_loss(unet, test)]
    theirs.copy_to(unet.parameters())
    losses.append(held_out_loss(unet, test))
    ours.load_average()
    losses.append(held_out_loss(unet, test))

    def loss_at(width: float, split: torch.Tensor) -> float:
        rebuilt = mmavg.average(folder, sigma_rel=width, out=folder / 'out/mean.pt', force=True)
        unet.load_state_dict(torch.load(rebuilt.path, weights_only=True)['model'])
        return held_out_loss(unet, split)

    chosen = min(WIDTHS, key=lambda width: loss_at(width, val))
    return [*losses, loss_at(chosen, test)], chosen


def main() -> None:
    rows, of_seeds = [], []
    for seed in SEEDS:
        with TemporaryDirectory() as folder:
            losses, width = losses_of(seed, Path(sys.argv[1]), Path(folder))
        of_seeds.append(losses)
        rows.append([str(seed), *(f'{loss:.5f}' for loss in losses), str(width)])
    rows.append(['Mean', *(f'{mean(column):.5f}' for column in zip(*of_seeds)), ''])
    print(format_table(['Seed', 'Raw', 'EMAModel', 'Default', 'Chosen afterwards', 'Width'], rows))


if __name__ == '__main__':
    main()
