from __future__ import annotations

from typing import Any

from mmavg.averaging.window import Window
from mmavg.errors import check_int
from mmavg.hooks.arguments import refuse_method
from mmavg.hooks.base import AveragingHook
from mmavg.registry import HOOKS


@HOOKS.register_module()
class LAWAHook(AveragingHook):
    """Latest weight averaging: the equal mean of the latest `k` samples.

    The average is scored, saved and written back once `min_samples` were taken.
    docs/reference.md lists the arguments that all hooks share.
    """

    def __init__(self, *, k: int = 10, min_samples: int = 1, **shared: Any) -> None:
        self.k = check_int('k', k, 1)
        super().__init__(method=Window(self.k), **refuse_method(shared))
        self.min_samples = check_int('min_samples', min_samples, 1)
