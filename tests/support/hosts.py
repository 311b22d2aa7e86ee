"""Each host on the same model and data. A class like these joins a new one to the contract suite.

`train` returns an `Outcome`, and `open` loads a file as the host's users do. With `noisy`, the
training shuffles and has dropout.
"""

from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import mmavg
from support.plain import STEPS, Net, averager, loss_of, rank, sgd, snapshot, train_an_epoch


@dataclass
class Outcome:
    raw: dict  # The last weights.
    raw_scores: list
    averaged_scores: list  # As the host's own log has them.
    best: object


class PlainLoop:
    def train(self, folder, averaged=True, epochs=4, resume=False, noisy=False, **settings):
        torch.manual_seed(0)
        net, saved, done, logged = Net(0.3 * noisy), folder / 'checkpoint.pt', 0, []
        model = torch.nn.parallel.DistributedDataParallel(net) if dist.is_initialized() else net
        optimizer, averaging = (
            sgd(net),
            averager(model, folder, total_steps=epochs * STEPS, **settings),
        )
        if resume and saved.is_file():
            done, weights, state = torch.load(saved, weights_only=True)
            averaging.load_state_dict(state)
            del state
            net.load_state_dict(weights)
        for epoch in range(done, epochs):
            train_an_epoch(model, optimizer, averaging.step if averaged else dict, noisy)
            logged.append(averaging.validate() if averaged else {'loss': loss_of(model)})
            if averaged and rank() == 0:
                torch.save((epoch + 1, net.state_dict(), averaging.state_dict()), saved)
        best = averaging.finish() if averaged else None
        return Outcome(snapshot(net), column(logged, 'loss'), column(logged, 'swa_loss'), best)

    def open(self, path):
        net = Net()
        net.load_state_dict(torch.load(path, weights_only=True)['state_dict'])
        return net


def column(rows, key):
    return [float(row[key]) for row in rows if row.get(key) not in (None, '')]


def best_of(folder):
    return mmavg.report(Path(folder)).deploy


_HOMES = {
    'loop': ('torch', 'support.hosts', 'PlainLoop'),
    'mmengine': ('mmengine', 'support.on_mmengine', 'MMEngine'),
    'lightning': ('lightning', 'support.on_lightning', 'Lightning'),
    'transformers': ('transformers', 'support.on_transformers', 'Transformers'),
}
INSTALLED = [name for name, (library, *_) in _HOMES.items() if find_spec(library)]


def host_named(name):
    library, module, kind = _HOMES[name]
    if name not in INSTALLED:  # One that is there and cannot be imported must fail.
        pytest.skip(f'needs {library}')
    return getattr(import_module(module), kind)()


every_host = pytest.mark.parametrize('host', _HOMES, indirect=True)
