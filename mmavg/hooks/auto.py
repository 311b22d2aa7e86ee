from __future__ import annotations

from dataclasses import replace
from typing import Mapping, Sequence

import torch
from mmengine.config import Config
from mmengine.logging import print_log
from mmengine.runner import Runner

from mmavg.averaging.methods import Power
from mmavg.averaging.model import resolve_device
from mmavg.checkpoint.config_text import hook_configs, is_averaging_hook, type_name
from mmavg.errors import InputError, check_int
from mmavg.hooks import run_facts
from mmavg.hooks.base import AveragingHook
from mmavg.hooks.cadence import ThinningCadence
from mmavg.hooks.plan import Plan
from mmavg.hooks.track import Track, WidthsTrack
from mmavg.registry import HOOKS

# A model that still learns fast does best near the narrow one, and a settled one near the wide.
# Each is 2.5 times the last, which is close enough for mixes to fill the gaps.
DEFAULT_WIDTH, OTHER_WIDTHS = 0.05, (0.02, 0.125)


@HOOKS.register_module()
class AutoAverageHook(AveragingHook):
    """Tracks power EMAs of three widths, and picks among them on the validation set at the end.

    Args:
        budget: The most validation passes to spend on that.
    """

    def __init__(
        self,
        budget: int = 8,
        prefix: str = 'swa_',
        device: torch.device | str | int | None = None,
        eval_hook: Mapping[str, object] | None = {},
        *,
        copy: Sequence[str] = (),
        **unknown: object,
    ) -> None:
        for name in unknown:
            raise InputError(
                f'AutoAverageHook has no argument {name!r}. It takes budget, copy, device, '
                'eval_hook and prefix; to choose the rest by hand, use SWAHook or EMAHook.'
            )
        super().__init__(
            method=Power(DEFAULT_WIDTH),
            by_epoch=False,
            copy=copy,
            device=device,
            prefix=prefix,
            eval_hook=eval_hook,
            max_keep_ckpts=1,
        )
        self.budget = check_int('budget', budget, 0)

    def make_plan(self, runner: Runner) -> Plan:
        return replace(super().make_plan(runner), budget=self.budget)

    def _make_track(self, runner: Runner) -> Track:
        accumulation = run_facts.accumulation(runner)
        return WidthsTrack(
            runner.model,
            self.method,
            ThinningCadence(1, 1, runner.max_iters, accumulation, min(OTHER_WIDTHS)),
            by_epoch=False,
            device=resolve_device(self.device),
            copy=self.copy,
            other_widths=OTHER_WIDTHS,
        )


def add_auto_average(cfg: Config) -> None:
    """What `--average` does. A `default_hooks.swa` without a type holds the hook's arguments."""
    if any(type_name(hook) == 'AutoAverageHook' for hook in hook_configs(cfg)):
        return
    cfg.default_hooks = cfg.get('default_hooks') or {}
    is_free = 'type' not in (cfg.default_hooks.get('swa') or {})
    hook = dict(cfg.default_hooks.get('swa') or {}) if is_free else {}
    taken = {each.get('prefix', 'swa_') for each in hook_configs(cfg) if is_averaging_hook(each)}
    if hook.get('prefix', 'swa_') in taken:
        hook['prefix'] = 'auto_'
        print_log('Another hook has the prefix swa_, so that of --average is auto_.', 'current')
    cfg.default_hooks['swa' if is_free else 'auto'] = {**hook, 'type': 'mmavg.AutoAverageHook'}
