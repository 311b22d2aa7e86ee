"""One EMA update of a UNet: `Averager.step` beside diffusers' `EMAModel.step`, with one decay.

All run in one process, in shuffled order, each on a model of its own. `EMAModel` is timed at its
default and in its batched mode, and the ratio is against the faster of the two.
"""

from __future__ import annotations

import copy
import random
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, Callable

import mmavg
from benchmarks.workloads import seconds
from mmavg.utils.text import format_table

DECAY = 0.9999
ROUNDS, WARM_UP = 60, 5


def _their_step(unet: Any, foreach: bool) -> Callable[[], None]:
    from diffusers.training_utils import EMAModel

    average = EMAModel(unet.parameters(), decay=DECAY, foreach=foreach)
    return lambda: average.step(unet.parameters())


def _milliseconds(unet: Any, device: str) -> list[float]:
    """Time our step, and then theirs in each mode."""
    with TemporaryDirectory() as folder:
        method = mmavg.Exponential(decay=DECAY, warmup=True)
        ours = mmavg.Averager(unet, work_dir=folder, method=method)
        theirs = [_their_step(copy.deepcopy(unet), foreach) for foreach in (False, True)]
        steps = [ours.step, *theirs]
        times: list[list[float]] = [[] for _ in steps]
        for _ in range(WARM_UP + ROUNDS):
            for index in random.sample(range(len(steps)), len(steps)):
                times[index].append(seconds(steps[index], device))
        ours.close()
    return [1000 * median(each[WARM_UP:]) for each in times]


def measure(device: str) -> str:
    sys.path.append(str(Path(__file__).resolve().parents[2] / 'examples'))
    from card_pictures import small_unet
    from diffusers import UNet2DModel

    rows = []
    for unet in (small_unet(), UNet2DModel(block_out_channels=(128, 256, 448, 512))):
        ours, *theirs = _milliseconds(unet.to(device), device)
        cells = [f'{each:.2f}' for each in (ours, *theirs, min(theirs) / ours)]
        rows.append([f'{unet.num_parameters() / 1e6:.1f} M', *cells])
    return format_table(['UNet', 'mmavg, ms', 'EMAModel', 'With foreach', 'Times as fast'], rows)
