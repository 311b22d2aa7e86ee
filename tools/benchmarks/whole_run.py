"""One detector's whole training with each hook, as ratios to the same training without any.

RTMDet-tiny trains for two epochs on made-up images, with a checkpoint and a validation after each.
Each run has a process of its own. Its times are taken as shares of its own training steps, so that
a machine whose speed drifts moves all parts alike. Every score is a new best, so each validation
writes all that it can. The epochs are short, which weighs those writes more than a real run does.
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

EPOCHS, ITERATIONS, VALIDATION_BATCHES = 2, 50, 5
HOOKS: dict[str, Callable[[], Hook] | None] = {
    'None': None,
    "MMEngine's EMAHook": lambda: StockEMAHook(update_buffers=True),
    'EMAHook': EMAHook,
    'SWAHook': SWAHook,
    'LAWAHook': LAWAHook,
    '--average': AutoAverageHook,
}


class Costs(NamedTuple):
    """Of one run. The times are shares of that of its training steps."""

    passes: float  # Validations and BatchNorm refreshes.
    rest: float  # All but those and the training steps.
    peak_bytes: int
    disk_bytes: int


def _costs_of(name: str, device: str) -> Costs:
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

    model.train_step = lambda *args, **kwargs: timed('steps', train_step, *args, **kwargs)
    model._run_forward = forward
    data = images(batch)
    with TemporaryDirectory() as folder:
        runner = make_runner(
            model, folder, data * ITERATIONS, data * VALIDATION_BATCHES, batch, EPOCHS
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
    return Costs(spent['passes'] / spent['steps'], rest / spent['steps'], peak, disk)


def measure(device: str) -> str:
    costs = {name: in_a_new_process(_costs_of, name, device) for name in HOOKS}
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
