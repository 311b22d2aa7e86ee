"""Scoring an average beside the raw model."""

from __future__ import annotations

from typing import AbstractSet, Any, Mapping

from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmavg.errors import InputError, check_choice
from mmavg.hooks import arguments, run_facts
from mmavg.registry import HOOKS
from mmavg.scoring import validation
from mmavg.scoring.metrics import Criterion, choose_criterion, prefixed, scalars


@HOOKS.register_module()
class AveragedEvalHook(Hook):
    """Scores an average at each validation. It is configured as an averaging hook's `eval_hook`.

    Args:
        save_best: The unprefixed key that picks the best file. `'auto'` follows CheckpointHook,
            else the first key that ends in mAP, else the first key. None writes no best file.
        rule: `'greater'` or `'less'`. None infers it from the key's name.
    """

    def __init__(
        self, *, save_best: str | None = 'auto', rule: str | None = None, **unknown: Any
    ) -> None:
        arguments.refuse_unknown(type(self), unknown)
        if not (save_best is None or (save_best and isinstance(save_best, str))):
            raise InputError(f"save_best must be one key, 'auto' or None, not {save_best!r}.")
        self.save_best = save_best
        self.rule = check_choice('rule', rule, ('greater', 'less', None))
        self.criterion: Criterion | None = None
        self.plain_best: dict[str, Any] | None = None

    def before_run(self, runner: Runner) -> None:
        raise InputError(
            'AveragedEvalHook does not run by itself. Give its arguments to an averaging hook: '
            "dict(type='mmavg.SWAHook', eval_hook=dict(save_best=...))."
        )

    def note_plain(
        self, runner: Runner, metrics: Mapping[str, Any], averaged: AbstractSet[str], prefix: str
    ) -> None:
        """Keep the raw model's best score. `averaged` are the keys that other hooks added."""
        plain = {key: value for key, value in metrics.items() if key not in averaged}
        self._settle_criterion(runner, plain, prefix)
        if self.criterion is not None and (score := self.criterion.score(plain)) is not None:
            step = run_facts.file_step(runner)
            self.recall_plain_best({**vars(self.criterion), 'score': score, 'step': step})

    def recall_plain_best(self, seen: dict[str, Any] | None) -> None:
        if seen is None:
            return
        best, merit = self.plain_best, Criterion(seen['key'], seen['rule']).merit
        if (
            best is None
            or best['key'] != seen['key']
            or merit(seen['score']) > merit(best['score'])
        ):
            self.plain_best = seen

    def _settle_criterion(self, runner: Runner, metrics: Mapping[str, Any], prefix: str) -> None:
        if self.criterion is not None or self.save_best is None or not scalars(metrics):
            return
        wanted, rule = self.save_best, self.rule
        for saver in run_facts.checkpoint_hooks(runner):
            # The configured keys: with 'auto', CheckpointHook may follow one class's score.
            for key, saver_rule in zip(saver.save_best or (), getattr(saver, 'rules', ())):
                if key != 'auto' and wanted in ('auto', key):
                    wanted, rule = key, rule or saver_rule
        try:
            self.criterion = choose_criterion(metrics, wanted, rule, ('save_best', 'rule'))
        except InputError as error:
            # Keys are known only now, and a typo is not worth the training done so far.
            runner.logger.warning(
                f'eval_hook cannot pick {prefix}best.pth; {prefix}model_N.pth is still written. '
                f'{error}'
            )

    def score(self, runner: Runner, prefix: str) -> dict[str, Any]:
        """Validate the model as it is, which is with the average applied."""
        runner.logger.info(f'Validating the {prefix} average')
        scores = validation.score(runner, runner.val_loop, prefix)
        if not scores:
            runner.logger.warning(f'The evaluator returned no metrics for the {prefix} average.')
        self._settle_criterion(runner, scores, prefix)
        return scores

    def publish(
        self, runner: Runner, metrics: dict[str, Any], scores: Mapping[str, Any], prefix: str
    ) -> set[str]:
        """Hand the scores to the logger and to later hooks, and return their prefixed keys."""
        named = {prefixed(key, prefix): value for key, value in scores.items()}
        numbers = scalars(named)
        for key, value in named.items():
            if key in numbers:
                runner.message_hub.update_scalar(f'val/{key}', numbers[key])
            else:
                runner.message_hub.update_info(f'val/{key}', value)
        if metrics:  # CheckpointHook skips empty metrics, but fails on any that lack its key.
            metrics.update(named)
        return set(named)


def build_eval_hook(cfg: Any) -> AveragedEvalHook | None:
    if cfg is None:
        return None
    if isinstance(cfg, Mapping):
        cfg = HOOKS.build({'type': AveragedEvalHook, **cfg})
    if not isinstance(cfg, AveragedEvalHook):
        raise InputError(
            f"eval_hook must be None or such as dict(save_best='coco/bbox_mAP'), not {cfg!r}."
        )
    return cfg
