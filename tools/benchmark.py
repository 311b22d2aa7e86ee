#!/usr/bin/env python
"""Measure mmavg's time and memory, beside other libraries. docs/speed.md has the method."""

from __future__ import annotations

import argparse
import os
import platform
import warnings
from importlib.metadata import version
from pathlib import Path

import torch
from benchmarks import (
    commands,
    diffusion,
    growth,
    hosts,
    merging,
    release,
    sharded,
    update,
    validation,
    whole_run,
)

PARTS = {
    'update': update.measure,
    'run': whole_run.measure_short,
    'long-run': whole_run.measure_long,
    'release': release.measure,
    'host': update.measure_host,
    'diffusion': diffusion.measure,
    'window': growth.measure_window,
    'validation': validation.measure,
    'bookkeeping': validation.measure_bookkeeping,
    'memory': growth.measure_memory,
    'offline': growth.measure_offline,
    'report': commands.measure_report,
    'compare': commands.measure_compare,
    'lightning': hosts.measure_lightning,
    'lora': hosts.measure_lora,
    'shards': merging.measure,
    'ranks': sharded.measure,
}


def hardware(device: str) -> str:
    if device == 'cuda':
        return torch.cuda.get_device_name()
    info = Path('/proc/cpuinfo').read_text().partition('model name')[2]
    name = info.partition(': ')[2].partition('\n')[0] or platform.machine()
    return f'{name}, {torch.get_num_threads()} thread(s)'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--only', nargs='+', choices=PARTS, default=list(PARTS))
    args = parser.parse_args()
    warnings.simplefilter('ignore')
    os.environ['PYTHONWARNINGS'] = 'ignore'  # For the processes that measure memory.
    # A Runner takes the GPU if there is one. CUDA_VISIBLE_DEVICES= measures the CPU.
    device = 'cuda' if torch.cuda.is_available() else 'cpu'
    packages = ('torch', 'mmengine', 'timm', 'ema-pytorch')
    print(f'{hardware(device)}; {", ".join(f"{name} {version(name)}" for name in packages)}')
    for part in args.only:
        print(f'\n{PARTS[part](device)}', flush=True)


if __name__ == '__main__':
    main()
