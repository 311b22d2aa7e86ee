"""What a validation with n averages costs beyond its n + 1 passes."""

from __future__ import annotations

import itertools
import logging
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import torch
from mmengine.runner import ValLoop

from benchmarks.workloads import detector, images, make_runner, seconds
from mmavg import Averager, EMAHook, LAWAHook, SWAHook
from mmavg.utils.text import format_table


def _validations(device: str, averages: int, count: int) -> tuple[float, float]:
    """Median seconds in all, and outside the batches of the passes."""
    totals: list[float] = []
    in_passes: list[float] = []
    run_iter = ValLoop.run_iter

    def timed_batch(loop: ValLoop, *args: Any) -> None:
        in_passes[-1] += seconds(lambda: run_iter(loop, *args), device)

    with TemporaryDirectory() as folder:
        runner = make_runner(detector('RTMDet-tiny'), folder, images(2), images(count), 2, epochs=3)
        hooks = [SWAHook(), LAWAHook(prefix='lawa_'), EMAHook(prefix='ema_', sigma_rel=0.1)]
        for hook in hooks[:averages]:
            runner.register_hook(hook)
        run = ValLoop.run

        def timed_run(loop: ValLoop) -> None:
            if loop is not runner.val_loop:  # An average's pass, within the runner's own.
                run(loop)
                return
            in_passes.append(0)
            totals.append(seconds(lambda: run(loop), device))

        with mock.patch.multiple(ValLoop, run=timed_run, run_iter=timed_batch):
            runner.train()
    return median(totals), median(total - own for total, own in zip(totals, in_passes))


def measure(device: str) -> str:
    count = 1000 if device == 'cuda' else 48
    rows = []
    for averages in (0, 1, 3):
        total, beyond = _validations(device, averages, count)
        rows.append([averages, f'{total:.2f}', f'{beyond:.2f}', f'{beyond / (total - beyond):.1%}'])
    header = ['Averages', f'Seconds for RTMDet-tiny on {count} images', 'Outside passes', 'Share']
    return format_table(header, rows)


def measure_bookkeeping(device: str) -> str:
    """A whole `validate()` of a tiny model whose passes cost nothing, early and late in a run."""
    logging.getLogger('mmavg.training').setLevel(logging.WARNING)
    rows = []
    for name, gain in (('Each is the best so far', 1), ('None is', -1)):
        model, calls = torch.nn.Linear(8, 8).to(device), itertools.count()
        with TemporaryDirectory() as folder:
            averager = Averager(model, lambda _: {'accuracy': gain * next(calls)}, folder)  # noqa: B023
            times = []
            for _ in range(1005):
                averager.step()
                times.append(1000 * seconds(averager.validate, device))
            averager.close()
        rows.append([name, *(f'{median(times[n - 6 : n + 5]):.1f}' for n in (10, 1000))])
    return format_table(['Milliseconds', '10th validation', '1,000th'], rows)
