"""One EMA update with buffers averaged, as the Runner calls it, in every library.

Each peer is in its batched mode. All run in one process, in shuffled order, each on a model of its
own, so caches are cold. A training step has 640x640 images: eight on a GPU, one on a CPU. The
host's share is the same call on tensors of one element. Nearly half of mmavg's checks that no
tensor was rebound, moved or recast, without which stale weights would enter the average.
"""

from __future__ import annotations

import copy
import random
from statistics import median
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any, Callable

import torch
from ema_pytorch import EMA
from mmengine.hooks import EMAHook as StockEMAHook
from mmengine.hooks import Hook
from timm.utils import ModelEmaV3
from torch.optim import swa_utils

from benchmarks.workloads import DETECTORS, detector, float_elements, images, make_runner, seconds
from mmavg import AutoAverageHook, EMAHook
from mmavg.training.cadence import ThinningCadence
from mmavg.training.tracks import OTHER_WIDTHS
from mmavg.utils.text import format_table

MOMENTUM = 0.0002
ROUNDS, WARM_UP = 60, 5
ITERATIONS_1X = 88_000


class _Calling(Hook):
    def __init__(self, update: Callable[[], Any]) -> None:
        self._update = update

    def after_train_iter(self, runner: Any, *args: Any, **kwargs: Any) -> None:
        self._update()


def _torch(model: Any) -> Hook:
    function = swa_utils.get_ema_multi_avg_fn(1 - MOMENTUM)
    average = swa_utils.AveragedModel(model, multi_avg_fn=function, use_buffers=True)
    average.n_averaged = average.n_averaged.cpu()  # On a GPU it would be read at every update.
    return _Calling(lambda: average.update_parameters(model))


def _timm(model: Any) -> Hook:
    average = ModelEmaV3(model, decay=1 - MOMENTUM, foreach=True)
    return _Calling(lambda: average.update(model))


def _ema_pytorch(model: Any) -> Hook:
    average = EMA(model, beta=1 - MOMENTUM, update_after_step=0, update_every=1, use_foreach=True)
    return _Calling(average.update)


PEERS: dict[str, Callable[[Any], Hook]] = {
    'MMEngine': lambda model: StockEMAHook(momentum=MOMENTUM, update_buffers=True),
    'torch': _torch,
    'timm': _timm,
    'ema-pytorch': _ema_pytorch,
}


def _hook_call(model: Any, make_hook: Callable[[Any], Hook], folder: str) -> Callable[[], None]:
    # Each has a model of its own, so that none finds the weights in the cache from another's call.
    runner = make_runner(copy.deepcopy(model), folder, [0], [0], batch=1, epochs=10**3)
    runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    runner.hooks.clear()
    runner.register_hook(make_hook(runner.model))
    runner.call_hook('before_run')
    runner.call_hook('before_train')
    loop = runner.train_loop

    def call() -> None:
        runner.call_hook('after_train_iter', batch_idx=0, data_batch=None, outputs=None)
        loop._iter += 1

    return call


def _medians(model: Any, device: str, folder: str) -> dict[str, float]:
    settings: dict[str, Any] = dict(momentum=MOMENTUM, mode='state_dict')
    makers = {'mmavg': lambda _: EMAHook(**settings), **PEERS}
    makers['--average'] = lambda _: AutoAverageHook()
    if device == 'cuda':
        makers["mmavg, device='cpu'"] = lambda _: EMAHook(device='cpu', **settings)
    calls = {name: _hook_call(model, make, mkdtemp(dir=folder)) for name, make in makers.items()}
    average, current = (torch.randn(float_elements(model), device=device) for _ in range(2))
    timed: dict[str, Callable[[], Any]] = {'Limit': lambda: average.lerp_(current, MOMENTUM)}
    timed.update(calls)
    times: dict[str, list[float]] = {name: [] for name in timed}
    order = random.Random(0)
    for _ in range(WARM_UP + ROUNDS):
        for name in order.sample(list(timed), len(timed)):
            times[name].append(seconds(timed[name], device))
    return {name: median(each[WARM_UP:]) for name, each in times.items()}


def _training_step(model: Any, device: str, folder: str, batch: int) -> float:
    runner = make_runner(model, folder, images(batch), [0], batch, epochs=1)
    wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    (data,) = runner.train_dataloader
    return min(seconds(lambda: runner.model.train_step(data, wrapper), device) for _ in range(3))


def _sampled_share() -> float:
    """Of a 1x schedule's iterations, those at which --average takes a sample."""
    cadence = ThinningCadence(1, 1, ITERATIONS_1X, sigma_rel=min(OTHER_WIDTHS))
    return sum(1 for _ in cadence.steps()) / ITERATIONS_1X


def measure_host(device: str) -> str:
    """On tensors of one element, all that is left is the host's work, which a GPU waits for."""
    rows = []
    for name in DETECTORS:
        model = detector(name)
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.new_ones([1] * tensor.dim())
        with TemporaryDirectory() as folder:
            medians = _medians(model, 'cpu', folder)
        ratios = min(medians[peer] for peer in PEERS), medians['--average']
        figures = [
            *(1000 * value for value in medians.values()),
            *(r / medians['mmavg'] for r in ratios),
        ]
        rows.append([name, *(f'{value:.2f}' for value in figures)])
    header = ['Host milliseconds per update', *medians, 'Fastest peer / ours', '--average / ours']
    return format_table(header, rows)


def measure(device: str) -> str:
    batch = 8 if device == 'cuda' else 1
    times, ratios = [], []
    for name in DETECTORS:
        model = detector(name)
        with TemporaryDirectory() as folder:
            medians = _medians(model, device, folder)
            step = _training_step(model, device, folder, batch)
        ours, fastest = medians['mmavg'], min(medians[peer] for peer in PEERS)
        times.append([name, *(f'{1000 * value:.2f}' for value in medians.values())])
        auto = medians['--average'] * _sampled_share()
        factors = (fastest / ours, medians['MMEngine'] / ours, ours / medians['Limit'])
        ratios.append(
            [
                name,
                *(f'{factor:.2f}' for factor in factors),
                f'{ours / step:.2%}',
                f'{auto / step:.3%}',
            ]
        )
    header = ['Model', 'Speed-up over the fastest peer', 'Over MMEngine', 'Time over the limit']
    return (
        f'{format_table(["Milliseconds per update", *medians], times)}\n\n'
        f'{format_table([*header, f"Share of a step at batch {batch}", "For --average"], ratios)}'
    )
