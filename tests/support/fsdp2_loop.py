"""A resumed loop under FSDP2, on a GPU for each rank or else on the CPU."""

import os
import sys
from copy import deepcopy

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import mmavg
from mmavg.utils.sharding import whole_state_dict
from support import reference, sharded
from support.plain import Net, batches, sgd


def main(folder, device):
    def on_the_device(batch):
        return {key: value.to(device) for key, value in batch.items()}

    @torch.no_grad()
    def evaluate(model):
        return {'loss': model(**on_the_device(next(iter(batches('val'))))).mean().item()}

    net = sharded.shard(Net().to(device), init_device_mesh(device, (2,)))
    states, saved = [], None
    for _ in range(2):
        averager = mmavg.Averager(net, evaluate, folder, method=mmavg.Uniform())
        if saved:
            averager.load_state_dict(saved)
        for batch in sharded.own_batches():
            net.zero_grad()
            net(**on_the_device(batch)).mean().backward()
            sgd(net).step()
            averager.step()
            states.append(deepcopy(whole_state_dict(net)))
        averager.validate()
        saved, best = averager.state_dict(), averager.finish()
    averager.load_best()
    assert abs(evaluate(net)['loss'] - best.score) < 1e-6
    if dist.get_rank() == 0:
        written = torch.load(f'{folder}/swa_model_8.pth')['state_dict']
        reference.assert_close(written, reference.combine(states, reference.uniform(8)))
        print('The average is right.', flush=True)


if __name__ == '__main__':
    has_gpus = torch.cuda.is_available()
    if has_gpus:
        torch.cuda.set_device(int(os.environ['LOCAL_RANK']))
    dist.init_process_group('nccl' if has_gpus else 'gloo')
    with sharded.without_batchnorm():
        main(sys.argv[1], 'cuda' if has_gpus else 'cpu')
    dist.barrier()
    # DTensor's caches keep the group for good, and its threads could abort Python's own exit.
    os._exit(0)
