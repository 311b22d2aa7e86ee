"""Memory and time as the model, the window and the number of checkpoints grow.

Memory is resident size in a fresh process, above the same run without the hook. The checkpoints
hold twice their size in optimizer state, and come from the page cache.
"""

from __future__ import annotations

import copy
import ctypes
import gc
import io
import os
import re
from contextlib import redirect_stdout
from multiprocessing import get_context
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any, Callable, TypeVar

import torch
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from torch import nn

import mmavg.commands.average  # noqa: F401  Loaded here, so that it counts as the interpreter.
from benchmarks.workloads import detector, float_elements, make_runner, seconds
from mmavg import AutoAverageHook, AveragedModel, EMAHook, LAWAHook, SWAHook, Window
from mmavg.cli import main
from mmavg.utils.text import format_table

MODEL = 'Faster R-CNN R50'
T = TypeVar('T')


class Meter:
    """Bytes above those in use at the start: resident in the process, or allocated on the GPU."""

    def __init__(self, device: str) -> None:
        self._on_gpu = device == 'cuda'
        # M_MMAP_THRESHOLD: large blocks that are freed then leave the resident set at once.
        ctypes.CDLL(None).mallopt(-3, 1 << 17)
        self._start = 0
        self._start = self.now()
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
        else:
            Path('/proc/self/clear_refs').write_text('5')

    def now(self) -> int:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        return (torch.cuda.memory_allocated() if self._on_gpu else _status('VmRSS')) - self._start

    def peak(self) -> int:
        used = torch.cuda.max_memory_allocated() if self._on_gpu else _status('VmHWM')
        return used - self._start


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf'{field}:\s*(\d+)', Path('/proc/self/status').read_text())[0])


class _Ballast(BaseModel):
    """Copies of a detector that no batch runs through, so that only averaging takes memory."""

    def __init__(self, part: nn.Module, copies: int) -> None:
        super().__init__()
        self.parts = nn.ModuleList(copy.deepcopy(part) for _ in range(copies))
        self.scale = nn.Parameter(torch.ones(()))

    def init_weights(self) -> None:
        pass

    def forward(self, inputs: Any, data_samples: Any = None, mode: str = 'tensor') -> Any:
        return {'loss': self.scale.square()} if mode == 'loss' else [0]


HOOKS: dict[str, Callable[[], Hook]] = {
    '--average': AutoAverageHook,
    'SWA': SWAHook,
    'EMA': lambda: EMAHook(sigma_rel=0.1),
    'LAWA, k=3': lambda: LAWAHook(k=3),
}


def in_a_new_process(function: Callable[..., T], *arguments: Any) -> T:
    """What earlier work leaves in the heap would blur the resident size."""
    with get_context('spawn').Pool(1) as pool:
        return pool.apply(function, arguments)


def _memory_of(copies: int, hook: str | None, device: str) -> tuple[list[float], float]:
    """Model sizes held, more to validate and more to save a checkpoint; seconds to validate."""
    model = _Ballast(detector(MODEL), copies)
    with TemporaryDirectory() as folder:
        data = [{'inputs': torch.zeros(1)}]
        runner = make_runner(model, folder, data, data, batch=1, epochs=4)
        if hook is not None:
            runner.register_hook(HOOKS[hook]())
        runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
        meter = Meter(device)
        runner.call_hook('before_train')
        for _ in range(4):
            runner.train_loop.run_epoch()
        held, meter = meter.now(), Meter(device)
        duration = seconds(runner.val_loop.run, device)
        scoring, meter = meter.peak(), Meter(device)
        runner.save_checkpoint(folder, 'epoch_4.pth')
        size = 4 * float_elements(model)
        return [held / size, scoring / size, meter.peak() / size], duration


def measure_memory(device: str) -> str:
    rows = []
    for copies in (1, 3):  # Each takes up to 2 GB, so more would not fit every machine.
        plain, _ = in_a_new_process(_memory_of, copies, None, device)
        for hook in HOOKS:
            used, duration = in_a_new_process(_memory_of, copies, hook, device)
            extra = (f'{ours - theirs:.2f}' for ours, theirs in zip(used, plain))
            rows.append([f'{copies} x', hook, *extra, f'{duration:.1f}'])
    header = [MODEL, 'Hook', 'Copies held', 'More to score and write', 'More to checkpoint']
    return format_table([*header, 'Seconds to swap and write'], rows)


def measure_window(device: str) -> str:
    model, rows = detector(MODEL).to(device), []
    for k in (4, 8, 16, 32):
        average = AveragedModel(model, mode='state_dict', method=Window(k))
        times = [seconds(lambda: average.update_parameters(model), device) for _ in range(k + 32)]  # noqa: B023
        rows.append([k, f'{1000 * mean(times[k:]):.0f}'])
    return format_table(['LAWA window', f'Mean milliseconds per sample, {MODEL}'], rows)


def measure_offline(device: str) -> str:
    return in_a_new_process(_offline_table)


def _offline_table() -> str:
    model, rows = detector(MODEL), []
    size = 4 * float_elements(model)
    with TemporaryDirectory() as name:
        folder = Path(name)
        moments = [torch.ones_like(each) for each in model.parameters() for _ in range(2)]
        torch.save({'state_dict': model.state_dict(), 'optimizer': moments}, folder / 'epoch_1.pth')
        for number in range(2, 101):
            os.link(folder / 'epoch_1.pth', folder / f'epoch_{number}.pth')
        for count, out in ((10, 'out.pth'), (100, 'out.pth'), (100, 'out.safetensors')):
            command = ['average', name, '--last', str(count), '-o', str(folder / out), '--force']
            meter = Meter('cpu')
            with redirect_stdout(io.StringIO()):
                duration = seconds(lambda: main(command), 'cpu')  # noqa: B023
            peak = meter.peak() / size
            rows.append(
                [count, (folder / out).resolve(True).suffix, f'{peak:.2f}', f'{duration:.1f}']
            )
    return format_table([f'{MODEL} checkpoints', 'Output', 'Peak, in models', 'Seconds'], rows)
