"""Each installed host on two ranks, in one launch. Each rank saves what it saw."""

import sys
from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.distributed as dist

from mmavg import Uniform
from mmavg.utils.ranks import ending_the_process_group, from_all_ranks
from support.hosts import INSTALLED, host_named
from support.plain import STEPS, batches, snapshot


def lightning_fits_twice(folder):
    """Only rank 0 copies the averages to its host, and a further `fit` gets them from there."""
    from mmavg.lightning import AutoAverage
    from support.on_lightning import Module, trainer_in

    def holds_tensors(state):
        return state['mmavg'][0]['swa_']['average'] is not None

    class Watched(Module):
        def on_train_batch_start(self, *_):
            if self.global_step == 2 * STEPS:
                with averaging.applied():
                    seen.append(snapshot(self.net)['head.weight'])

        def on_save_checkpoint(self, checkpoint):
            if state := checkpoint.get('callbacks', {}).get(averaging.state_key):
                saved.append(holds_tensors(state))

    averaging, module, seen, saved = AutoAverage(method=Uniform()), Watched(), [], []
    trainer = trainer_in(folder, averaging, devices=2, strategy='ddp', max_epochs=2)
    for epochs in (2, 3):
        trainer.fit_loop.max_epochs = epochs
        trainer.fit(module, batches('train', 4))
        assert {*saved, holds_tensors(averaging.state_dict())} == {dist.get_rank() == 0}
    first, second = from_all_ranks(seen)
    assert len(saved) >= 3 and torch.equal(*first, *second)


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
    if 'lightning' in INSTALLED:
        lightning_fits_twice(Path(sys.argv[1], 'twice'))


if __name__ == '__main__':
    with ending_the_process_group():
        main()
