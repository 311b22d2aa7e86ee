"""What each rank of a distributed run scored and wrote."""

import os
from pathlib import Path

import torch
from mmengine.hooks import Hook
from mmengine.registry import FUNCTIONS, HOOKS
from torch.distributed.fsdp import FullStateDictConfig, FullyShardedDataParallel, StateDictType
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy

from mmavg.integrations.mmengine import host
from support.toy import snapshot

FUNCTIONS.register_module('size_based', module=size_based_auto_wrap_policy)


def gathered(model):
    if not isinstance(model, FullyShardedDataParallel):
        return snapshot(getattr(model, 'module', model))
    with model.state_dict_type(model, StateDictType.FULL_STATE_DICT, FullStateDictConfig()):
        return snapshot(model)


@HOOKS.register_module()
class WholeRecorder(Hook):
    """Saves rank 0's whole raw weights after each iteration."""

    def after_train_iter(self, runner, **batch):
        state = gathered(runner.model)
        if runner.rank == 0:
            torch.save(state, Path(runner.work_dir) / f'{runner.iter + 1}.state')


@HOOKS.register_module()
class RankProbe(Hook):
    priority = 'LOWEST'

    def before_run(self, runner):
        self.seen = seen = {'scored': {}, 'written': []}
        score, replace = host.run_pass, os.replace

        def spy_on_score(runner, loop, prefix):
            seen['scored'][prefix] = snapshot(runner.model.module)
            return score(runner, loop, prefix)

        def spy_on_replace(source, target):
            seen['written'].append(Path(target).name)
            replace(source, target)

        host.run_pass, os.replace = spy_on_score, spy_on_replace

    def after_train(self, runner):
        self.seen['raw'] = snapshot(runner.model.module)
        torch.save(self.seen, Path(runner.work_dir) / f'rank_{runner.rank}.probe')
