from __future__ import annotations

from typing import Any

from mmavg.averaging.methods import Uniform
from mmavg.errors import check_bool
from mmavg.hooks.arguments import refuse_method, refuse_together
from mmavg.hooks.base import AveragingHook
from mmavg.registry import HOOKS


@HOOKS.register_module()
class SWAHook(AveragingHook):
    """Stochastic weight averaging: the equal mean of all samples.

    `swa_interval` and `swa_eval` are SWA Object Detection's names for `interval` and for scoring
    on or off. docs/reference.md lists the arguments that all hooks share.
    """

    def __init__(
        self, *, swa_interval: int | None = None, swa_eval: bool | None = None, **shared: Any
    ) -> None:
        if swa_interval is not None:
            refuse_together([*shared, 'swa_interval'], 'interval', 'swa_interval')
            shared['interval'] = swa_interval
        if swa_eval is not None:
            refuse_together([*shared, 'swa_eval'], 'eval_hook', 'swa_eval')
            shared['eval_hook'] = {} if check_bool('swa_eval', swa_eval) else None
        super().__init__(method=Uniform(), **refuse_method(shared))
