"""A model, its data and a loop that need torch only. An epoch is 4 steps."""

import torch
import torch.distributed as dist
from torch import nn

import mmavg

STEPS = 4


class Killed(BaseException):
    """No trainer handles it."""


class Net(nn.Module):
    # Called with the module at each forward, so that a test can watch or disturb any trainer.
    watch = None

    def __init__(self, dropout=0.0):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            self.stem = nn.Linear(3, 8)
            self.norm = nn.BatchNorm1d(8)
            self.dropout = nn.Dropout(dropout)
            self.head = nn.Linear(8, 1)

    def forward(self, x, y):
        if Net.watch is not None:
            Net.watch(self)
        return (self.head(self.dropout(self.norm(self.stem(x))).tanh()) - y).square().mean(1)


def points(split, size=None):
    """The training labels of odd and even epochs alike are noisy, so an average gains."""
    stream = torch.Generator().manual_seed(['train', 'val', 'other'].index(split))
    x = torch.randn(size or (8 * STEPS if split == 'train' else 8), 3, generator=stream)
    noise = torch.randn(len(x), 1, generator=stream) * (split == 'train')
    return [{'x': each, 'y': each.sum().sin() + error} for each, error in zip(x, noise)]


def batches(split, batch_size=8, **arguments):
    return torch.utils.data.DataLoader(points(split), batch_size, **arguments)


@torch.no_grad()
def loss_of(net, split='val'):
    net.eval()
    return net(**next(iter(batches(split)))).mean().item()


def snapshot(model):
    return {name: value.detach().cpu().clone() for name, value in model.state_dict().items()}


def sgd(model):
    return torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.3)


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def train_an_epoch(model, optimizer, after_step, shuffle=False):
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    model.train()
    for batch in batches('train', shuffle=shuffle):
        optimizer.zero_grad()
        model(**{key: value[rank() :: ranks] for key, value in batch.items()}).mean().backward()
        optimizer.step()
        after_step()


def averager(model, folder, split='val', **settings):
    def evaluate(net):
        return {'loss': loss_of(net, split), 'plot': lambda: 'No other rank can be sent this.'}

    return mmavg.Averager(model, evaluate, folder, **settings)
