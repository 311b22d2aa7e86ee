"""`AutoAverageHook`: what `--average` adds to a config."""

from __future__ import annotations

from typing import Mapping, Sequence

import torch

from mmavg.averaging.methods import Power
from mmavg.checkpoint.format import TrackState
from mmavg.integrations.mmengine.hooks.base import AveragingHook
from mmavg.integrations.mmengine.hooks.planning import RunShape
from mmavg.integrations.mmengine.registry import HOOKS
from mmavg.training.cadence import ThinningCadence
from mmavg.training.tracks import DEFAULT_WIDTH, OTHER_WIDTHS, Sampling, WidthsTrack
from mmavg.utils.errors import InputError, check_int


@HOOKS.register_module()
class AutoAverageHook(AveragingHook):
    """Tracks power EMAs of three widths, and picks among them on the validation set at the end.

    Args:
        budget: The most validation passes to spend on that.

    The other arguments are those of `AveragingHook`.

    Examples:
        This is what `--average` adds to a config:

        ```python
        default_hooks = dict(swa=dict(type='mmavg.AutoAverageHook'))
        ```
    """

    track_type = WidthsTrack

    def __init__(
        self,
        budget: int = 4,
        prefix: str = 'swa_',
        device: torch.device | str | int | None = None,
        eval_hook: Mapping[str, object] | None = {},
        *,
        copy: Sequence[str] = (),
        **unknown: object,
    ) -> None:
        if unknown:
            raise InputError(
                f'AutoAverageHook has no argument {next(iter(unknown))!r}. It takes budget, copy, '
                'device, eval_hook and prefix; to choose the rest by hand, use SWAHook or EMAHook.'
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

    def plan(self, run: RunShape, fixed: TrackState | None) -> Sampling:
        """Sample by iteration from the start, ever more rarely."""
        cadence = ThinningCadence(1, 1, run.max_iters, run.accumulation, min(OTHER_WIDTHS))
        return Sampling(self.method, cadence, self.mode)
