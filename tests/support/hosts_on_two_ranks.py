"""Each installed host on two ranks, in one launch. Each rank saves what it saw."""

import sys
from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.distributed as dist

from mmavg.utils.ranks import ending_the_process_group
from support.hosts import INSTALLED, host_named


def main():
    if find_spec('deepspeed'):  # Imported later by Accelerate, it would keep the group for good.
        import_module('deepspeed')
    dist.init_process_group('gloo')
    for name in INSTALLED:
        folder, host, context = Path(sys.argv[1], name), host_named(name), nullcontext
        if name == 'mmengine':
            from support.runs import independent_runners as context
        with context():
            plain = host.train(folder / 'plain', averaged=False, noisy=True)
            watched = host.train(folder / 'run', noisy=True)
        torch.save((plain, watched), folder / f'rank_{dist.get_rank()}.outcome')


if __name__ == '__main__':
    with ending_the_process_group():
        main()
