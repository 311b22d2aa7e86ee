"""What each rank holds and sends for `Averager`'s three averages, under FSDP2 and ZeRO 3."""

from __future__ import annotations

import ctypes
import gc
import json
import logging
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import mmavg
from benchmarks.anonymous import in_use, peak_of
from mmavg.utils.text import format_table

_LAYERS, _WIDTH = 24, 1024


def _sharded(model: nn.Sequential, sharding: str) -> Any:
    if sharding == 'FSDP2':
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh('cpu', (dist.get_world_size(),))
        return [fully_shard(part, mesh=mesh) for part in (*model, model)][-1]
    import deepspeed

    deepspeed.ops.__compatible_ops__['deepspeed_shm_comm'] = False  # It would compile C++.
    deepspeed.init_distributed('gloo')
    zero = dict(stage=3, reduce_bucket_size=1000)
    config = dict(
        train_micro_batch_size_per_gpu=1, zero_optimization=zero, zero_allow_untested_optimizer=True
    )
    return deepspeed.initialize(
        model=model, optimizer=torch.optim.SGD(model.parameters()), config=config
    )[0]


def _settled() -> int:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return in_use()


def _on_a_rank(rank: int, ranks: int, folder: str) -> None:
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), DS_ACCELERATOR='cpu'
    )
    os.environ.update(GLOO_SOCKET_IFNAME='lo', MASTER_ADDR='127.0.0.1')
    torch.set_num_threads(1)
    logging.getLogger('mmavg.training').setLevel(logging.WARNING)
    dist.init_process_group('gloo', f'file://{folder}/meeting', rank=rank, world_size=ranks)
    found = {}
    for sharding in ('FSDP2', 'ZeRO 3'):
        layers = (nn.Linear(_WIDTH, _WIDTH) for _ in range(_LAYERS))
        averager = mmavg.Averager(
            _sharded(nn.Sequential(*layers), sharding), dict, Path(folder, sharding)
        )
        averager.open()
        before = _settled()
        averager.step()
        held = _settled() - before
        with torch.profiler.profile() as profiler:
            for _ in range(5):
                averager.step()
        calls = sum('c10d' in event.name for event in profiler.events())
        found[sharding] = held, calls, peak_of(averager.state_dict)
        averager.close()
    Path(folder, f'{rank}.json').write_text(json.dumps(found))
    dist.barrier()
    os._exit(0)  # DTensor's caches keep the group, whose threads could abort Python's own exit.


def measure(device: str) -> str:
    """On the CPU, where any number of ranks can run."""
    rows, size = [], 4 * _LAYERS * _WIDTH * (_WIDTH + 1)
    for ranks in (1, 2, 4):
        with TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(_on_a_rank, (ranks, folder), ranks)
            found = [json.loads(Path(folder, f'{n}.json').read_text()) for n in range(ranks)]
        for sharding in found[0]:
            held, calls, peaks = zip(*(each[sharding] for each in found))
            copies = ', '.join(f'{each / size:.2f}' for each in held)
            rows.append((sharding, ranks, copies, sum(calls), f'{peaks[0] / size:.2f}'))
    header = ['Sharding', 'Ranks', 'Models held by each rank', 'Collectives in 5 samples']
    return format_table([*header, 'More on rank 0 for a checkpoint'], sorted(rows))
