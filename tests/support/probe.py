"""What each rank of a distributed run scored and wrote."""

import os
from pathlib import Path

import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from mmavg.scoring import scorer
from support.toy import snapshot


@HOOKS.register_module()
class RankProbe(Hook):
    priority = 'LOWEST'

    def before_run(self, runner):
        self.seen = seen = {'scored': {}, 'written': []}
        score, replace = scorer.run_pass, os.replace

        def spy_on_score(runner, loop, prefix):
            seen['scored'][prefix] = snapshot(runner.model.module)
            return score(runner, loop, prefix)

        def spy_on_replace(source, target):
            seen['written'].append(Path(target).name)
            replace(source, target)

        scorer.run_pass, os.replace = spy_on_score, spy_on_replace

    def after_train(self, runner):
        self.seen['raw'] = snapshot(runner.model.module)
        torch.save(self.seen, Path(runner.work_dir) / f'rank_{runner.rank}.probe')
