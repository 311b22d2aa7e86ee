"""One detector's whole training with each hook, as ratios to the same training without any.

RTMDet-tiny trains on made-up images, with a checkpoint and a validation after each epoch.
Each run has a process of its own. Its times are taken as shares of its own training steps, so that
a machine whose speed drifts moves all parts alike. Every score is a new best, so each validation
writes all that it can.

The short run computes every step. So does the long one on a GPU. On a CPU that would take hours, so
it computes one step in a hundred, and counts the others as taking as long. The hooks still do all
their work at every step.
"""

from __future__ import annotations

import resource
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Callable, NamedTuple

import torch
from mmengine.hooks import CheckpointHook, Hook
from mmengine.hooks import EMAHook as StockEMAHook

from benchmarks.growth import in_a_new_process
from benchmarks.workloads import detector, images, make_runner, seconds
from mmavg import AutoAverageHook, EMAHook, LAWAHook, SWAHook
from mmavg.utils.text import format_table

VALIDATION_BATCHES = 5
HOOKS: dict[str, Callable[[], Hook] | None] = {
    'None': None,
    "MMEngine's EMAHook": lambda: StockEMAHook(update_buffers=True),
    'EMAHook': EMAHook,
    'SWAHook': SWAHook,
    'LAWAHook': LAWAHook,
    '--average': AutoAverageHook,
}


class Length(NamedTuple):
    """How long a run is, and how much of it is computed."""

    epochs: int
    iterations: int  # Of an epoch.
    computes_every: int = 1  # Steps.


class Costs(NamedTuple):
    """Of one run. The times are shares of that of its training steps."""

    passes: float  # Validations and BatchNorm refreshes.
    rest: float  # All but those and the training steps.
    peak_bytes: int
    disk_bytes: int


def _costs_of(name: str, device: str, length: Length) -> Costs:
    """Train with the hook of that name."""
    torch.manual_seed(0)
    model, batch = detector('RTMDet-tiny'), 8 if device == 'cuda' else 1
    spent = {'steps': 0.0, 'passes': 0.0}
    train_step, run_forward = model.train_step, model._run_forward

    def timed(part: str, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        results = []
        spent[part] += seconds(lambda: results.append(function(*arguments, **keywords)), device)
        return results[0]

    def forward(*arguments: Any, **keywords: Any) -> Any:
        if torch.is_grad_enabled():
            return run_forward(*arguments, **keywords)
        return timed('passes', run_forward, *arguments, **keywords)

    def step(*arguments: Any, **keywords: Any) -> Any:
        if (runner.iter + 1) % length.computes_every:
            return {}
        return timed('steps', train_step, *arguments, **keywords)

    model.train_step = step
    model._run_forward = forward
    data = images(batch)
    with TemporaryDirectory() as folder:
        runner = make_runner(
            model, folder, data * length.iterations, data * VALIDATION_BATCHES, batch, length.epochs
        )
        runner.register_hook(CheckpointHook(interval=1))
        if (make_hook := HOOKS[name]) is not None:
            runner.register_hook(make_hook())
        start = time.perf_counter()
        runner.train()
        rest = time.perf_counter() - start - spent['steps'] - spent['passes']
        disk = sum(path.stat().st_size for path in Path(folder).rglob('*'))
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if device == 'cuda':
        peak = torch.cuda.max_memory_allocated()
    all_steps = spent['steps'] * length.computes_every
    return Costs(spent['passes'] / all_steps, rest / all_steps, peak, disk)


def measure_short(device: str) -> str:
    """Tabulate a run of 100 iterations, in which the work of a start and an end weighs most."""
    return _table(device, Length(2, 50))


def measure_long(device: str) -> str:
    """Tabulate a 1x schedule of 12 epochs, as it is with 200 batches of training images."""
    return _table(device, Length(12, 200, computes_every=1 if device == 'cuda' else 100))


def _table(device: str, length: Length) -> str:
    costs = {name: in_a_new_process(_costs_of, name, device, length) for name in HOOKS}
    plain = costs.pop('None')
    whole = 1 + plain.passes + plain.rest
    rows = [
        (
            name,
            f'{(1 + each.passes + each.rest) / whole:.3f}',
            f'{(each.passes - plain.passes) / whole:+.1%}',
            f'{(each.rest - plain.rest) / whole:+.1%}',
            f'{each.peak_bytes / plain.peak_bytes:.2f}',
            f'{each.disk_bytes / plain.disk_bytes:.2f}',
        )
        for name, each in costs.items()
    ]
    header = ['Hook', 'Wall time', 'Of it, extra passes', 'The rest', 'Peak memory', 'Disk']
    return format_table(header, rows)
