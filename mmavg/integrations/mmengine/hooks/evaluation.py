"""The settings for scoring an average beside the raw model."""

from __future__ import annotations

from typing import Mapping

from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmavg.checkpoint.config_text import type_name
from mmavg.integrations.mmengine.hooks import arguments
from mmavg.integrations.mmengine.registry import HOOKS
from mmavg.utils.errors import InputError, check_choice, check_int


@HOOKS.register_module()
class AveragedEvalHook(Hook):
    """Scores an average at each validation. It is configured as an averaging hook's `eval_hook`.

    The pass uses the runner's loader and evaluator, with data workers of its own. Of other hooks it
    fires only `before_val` and `before_val_epoch`. The prefix goes on the metric's name, on the
    files that the evaluator dumps and, as `[swa]`, on the log's lines. The scores reach every
    visual backend and later hooks. When the training ends, the backends get `verdict/score` and
    `verdict/step`, and TensorBoard, MLflow and W&B also get the key, the method and the file as
    text.

    Args:
        save_best: The raw key that picks the best file. `'auto'` follows CheckpointHook,
            else the toolbox's headline key. None writes no best file.
        rule: `'greater'` or `'less'`. None infers it from the key's name.
        interval: The average is scored at every such validation, and at the last.

    Examples:
        Score the average at every second validation:

        ```python
        default_hooks = dict(swa=dict(type='mmavg.EMAHook', eval_hook=dict(interval=2)))
        ```
    """

    def __init__(
        self,
        *,
        save_best: str | None = 'auto',
        rule: str | None = None,
        interval: int = 1,
        **unknown: object,
    ) -> None:
        arguments.refuse_unknown(type(self), unknown)
        if not (save_best is None or (save_best and isinstance(save_best, str))):
            raise InputError(f"save_best must be one key, 'auto' or None, not {save_best!r}.")
        self.save_best = save_best
        self.rule = check_choice('rule', rule, ('greater', 'less', None))
        self.interval = check_int('The interval of eval_hook', interval, 1)

    def before_run(self, runner: Runner) -> None:
        """Refuse to be registered as a hook of its own."""
        raise InputError(
            'AveragedEvalHook does not run by itself. Give its arguments to an averaging hook: '
            "dict(type='mmavg.SWAHook', eval_hook=dict(save_best=...))."
        )


def build_eval_hook(cfg: object) -> AveragedEvalHook | None:
    """Build the argument `eval_hook` from its settings. None turns scoring off."""
    if cfg is None:
        return None
    if isinstance(cfg, Mapping):
        # Not `HOOKS.build`, which calls any dotted name. A resumed checkpoint can give this config.
        settings = {key: value for key, value in cfg.items() if key != '_scope_'}
        kind = settings.pop('type', AveragedEvalHook)
        if type_name({'type': kind}) == 'AveragedEvalHook':
            cfg = AveragedEvalHook(**settings)
    if not isinstance(cfg, AveragedEvalHook):
        raise InputError(
            f"eval_hook must be None or such as dict(save_best='coco/bbox_mAP'), not {cfg!r}."
        )
    return cfg
