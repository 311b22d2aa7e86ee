#!/usr/bin/env python
"""Draw the figure of docs/methods.md: the share of each past step in the three hooks' averages.

The shares are measured, not computed. The real hooks average a model that has one weight for each
iteration, which is 1 after that iteration and 0 after all others.
"""

from __future__ import annotations

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from mmengine.model import BaseModel
from mmengine.runner import Runner
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import mmavg
from mmavg.commands.plots import COLOURS, picture

ROOT = Path(__file__).resolve().parents[1]
EPOCHS, EPOCH_LENGTH = 12, 100
TITLES = {
    'SWA': 'SWA: equal shares for the ends of the epochs in the last quarter',
    'LAWA': 'LAWA: equal shares for the latest 10 samples',
    'EMA': 'EMA: a share for every iteration, which fades with its age',
}


class Calendar(BaseModel):
    """A model whose weights mark the latest iteration."""

    def __init__(self) -> None:
        super().__init__()
        self.marks = nn.Parameter(torch.zeros(EPOCHS * EPOCH_LENGTH))
        self.iteration = 0

    def train_step(self, data: Any, optim_wrapper: Any) -> dict[str, Tensor]:
        """Move the mark on, in place of training."""
        self.marks.data.zero_()
        self.marks.data[self.iteration] = 1
        self.iteration += 1
        return {}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError('This model is never run.')


def measure_shares() -> dict[str, Tensor]:
    """Return each iteration's share in the final average of each hook without arguments."""
    hooks = {name: getattr(mmavg, f'{name}Hook')(prefix=f'with_{name.lower()}_') for name in TITLES}
    with TemporaryDirectory() as folder:
        Runner(
            Calendar(),
            folder,
            train_dataloader=DataLoader(TensorDataset(torch.zeros(EPOCH_LENGTH))),
            train_cfg=dict(by_epoch=True, max_epochs=EPOCHS),
            optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1)),
            default_hooks=dict(checkpoint=None),
            custom_hooks=list(hooks.values()),
            log_level='ERROR',
        ).train()
    return {name: hook.averaged_model.module.marks.detach().cpu() for name, hook in hooks.items()}


def draw(shares: dict[str, Tensor], path: Path) -> None:
    """Draw one panel for each hook, with a line for each sample."""
    epochs = torch.arange(1, EPOCHS * EPOCH_LENGTH + 1) / EPOCH_LENGTH
    with picture(path, height=5.2) as figure:
        panels = figure.subplots(len(shares), sharex=True)
        for panel, (name, share), colour in zip(panels, shares.items(), COLOURS):
            panel.vlines(epochs, 0, 100 * share, color=colour, linewidth=2)
            panel.set_title(TITLES[name], loc='left', fontsize=11)
            panel.set_ylim(bottom=0)
        panels[-1].set(xlabel='Epoch', xticks=range(EPOCHS + 1), xlim=(0, EPOCHS + 0.2))
        figure.supylabel('Share of the average (%)', fontsize=11)


if __name__ == '__main__':
    draw(measure_shares(), ROOT / 'docs/methods.png')
