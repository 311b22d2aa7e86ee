"""Fine-tune a ResNet-18 in a loop of your own: plain_loop.py DATA WORK_DIR.

It needs timm. Started again, it goes on from its checkpoint.
"""

from __future__ import annotations

import sys
from pathlib import Path

import torch
from card_crops import classifier, crops
from torch.nn.functional import cross_entropy

import mmavg

EPOCHS = 6
data, work_dir = map(Path, sys.argv[1:])
torch.manual_seed(0)
model, train, val = classifier(data), crops(data, 'train'), crops(data, 'val')
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)


@torch.no_grad()
def evaluate(model: torch.nn.Module) -> dict[str, float]:
    right = torch.cat([model(images).argmax(1) == labels for images, labels in val])
    return {'accuracy': right.float().mean().item()}


def refresh(model: torch.nn.Module) -> None:
    for images, _ in train:
        model(images)


averager = mmavg.Averager(model, evaluate, work_dir, refresh=refresh)
checkpoint, done = work_dir / 'resume.pt', 0
if checkpoint.is_file():
    saved = torch.load(checkpoint, weights_only=True)
    model.load_state_dict(saved['model'])
    optimizer.load_state_dict(saved['optimizer'])
    averager.load_state_dict(saved['averager'])
    done = saved['epoch']

for epoch in range(done + 1, EPOCHS + 1):
    for images, labels in train:
        optimizer.zero_grad()
        cross_entropy(model(images), labels).backward()
        optimizer.step()
        averager.step()
    print(f'Epoch {epoch}: {averager.validate()}', flush=True)
    saved = dict(model=model.state_dict(), optimizer=optimizer.state_dict(), epoch=epoch)
    torch.save(dict(saved, averager=averager.state_dict()), partial := work_dir / '.resume.pt')
    partial.replace(checkpoint)

best = averager.finish()
averager.load_best()
print(f'{best.path} was logged with {best.score:.4f}, and gives {evaluate(model.eval())}.')
