"""Adding mmavg to a trainer that it does not know: new_trainer.py WORK_DIR.

The host overrides what differs from a plain loop, and the callback passes three events on. For a
resume, put `averager.state_dict()` into the trainer's checkpoints. If the trainer has an event
before its validation, call `averager.before_validation()` there. mmavg/integrations/lightning is a
whole example.
"""

from __future__ import annotations

import sys
from typing import Any

import torch

import mmavg


class Trainer:
    """It stands for yours."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model, self.x = model, torch.randn(64, 32)
        self.callbacks: list[Averaging] = []

    def loss(self, noise: torch.Tensor | float = 0.0) -> torch.Tensor:
        return (self.model(self.x) - self.x.sum(1, True) + noise).square().mean()

    def evaluate(self) -> dict[str, float]:
        return {'val_loss': self.loss().item()}

    def fit(self, epochs: int) -> None:
        optimizer = torch.optim.SGD(self.model.parameters(), lr=0.2)
        for _ in range(epochs):
            for _ in range(20):
                optimizer.zero_grad()
                self.loss(noise=3 * torch.randn(64, 1)).backward()
                optimizer.step()
                self.call('on_step')
            self.call('on_validation', self.evaluate())
        self.call('on_end')

    def call(self, event: str, *arguments: object) -> None:
        for callback in self.callbacks:
            getattr(callback, event)(*arguments)


class TrainerHost(mmavg.Host):
    ending = '.pt'

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer.model)
        self.trainer = trainer

    def evaluate(self, weights: object, prefix: str) -> dict[str, float]:
        return self.trainer.evaluate()  # The model holds the average meanwhile.


class Averaging:
    def __init__(self, trainer: Trainer, **settings: Any) -> None:
        self.averager = mmavg.Averager(TrainerHost(trainer), **settings)

    def on_step(self) -> None:
        self.averager.step()

    def on_validation(self, metrics: dict[str, float]) -> None:
        metrics.update(self.averager.validate(metrics))  # Adds swa_val_loss.

    def on_end(self) -> None:
        print(self.averager.finish().path)


if __name__ == '__main__':
    trainer = Trainer(torch.nn.Linear(32, 1))
    averaging = Averaging(trainer, work_dir=sys.argv[1], method=mmavg.Uniform(), begin=40)
    trainer.callbacks.append(averaging)
    trainer.fit(epochs=6)
