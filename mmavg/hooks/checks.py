"""Set-ups that would fail late or silently, refused before the first iteration."""

from __future__ import annotations

from itertools import islice
from typing import TYPE_CHECKING, Any, Iterator, Sequence

from mmengine.hooks import CheckpointHook, EarlyStoppingHook, LoggerHook
from mmengine.runner import Runner, get_priority

from mmavg.errors import InputError
from mmavg.hooks import run_facts
from mmavg.schedules.schedulers import all_schedulers
from mmavg.scoring.metrics import has_prefix
from mmavg.scoring.refresh import check_refreshable

if TYPE_CHECKING:
    from mmavg.hooks.base import AveragingHook

# By name, since importing these is slow and their modules move between torch releases.
_SHARDED_TYPES = frozenset(
    {
        'FullyShardedDataParallel',
        'FSDPModule',
        'FlatParameter',
        'DTensor',
        'ShardedTensor',
        'DeepSpeedEngine',
        'ColoParameter',
    }
)


def check_runner(runner: Runner) -> None:
    if hasattr(runner, 'strategy'):
        raise InputError(
            "mmavg does not support FlexibleRunner's strategies (FSDP, DeepSpeed, ColossalAI), "
            'which may shard the weights. Use Runner with DDP, or `mmavg average` afterwards.'
        )


def check_setup(runner: Runner, hook: AveragingHook, hooks: Sequence[AveragingHook]) -> None:
    name = type(hook).__name__
    _check_not_sharded(runner)
    if hook.by_epoch and not run_facts.counts_epochs(runner):
        raise InputError(
            f'{name} has by_epoch=True, but the training loop counts iterations. '
            'Set by_epoch=False, and give begin and interval in iterations.'
        )
    if [other.prefix.lower() for other in hooks].count(hook.prefix.lower()) > 1:
        raise InputError(f"Two hooks have prefix={hook.prefix!r}. Give one another, as 'ema_'.")
    for other in runner.hooks:
        needs_results = isinstance(other, (LoggerHook, CheckpointHook))
        if needs_results and get_priority(hook.priority) >= get_priority(other.priority):
            raise InputError(
                f'{name} has priority={hook.priority!r}, but must run before '
                f"{type(other).__name__} ({other.priority!r}). Give it a higher one, as 'NORMAL'."
            )
    for saver in run_facts.checkpoint_hooks(runner):
        for key in saver.save_best or ():
            if has_prefix(key, hook.prefix):
                raise InputError(
                    f'CheckpointHook(save_best={key!r}) would save raw weights for an averaged '
                    f'score. Use the plain key: {name} writes {hook.prefix}best.pth by itself.'
                )
    wanted = hook.eval_hook.save_best if hook.eval_hook else None
    if wanted and wanted != 'auto' and has_prefix(wanted, hook.prefix):
        raise InputError(f'save_best={wanted!r} must be given without the prefix {hook.prefix}.')
    if hook.update_bn:
        check_refreshable(runner)


def _check_not_sharded(runner: Runner) -> None:
    for name, part in (*runner.model.named_modules(), *runner.model.named_parameters()):
        types = _SHARDED_TYPES.intersection(base.__name__ for base in type(part).__mro__)
        if types or hasattr(part, 'ds_id'):
            raise InputError(
                f'{name or "The model"} is sharded ({min(types, default="DeepSpeed ZeRO")}), and '
                'mmavg needs whole weights on each rank. Use DDP, or `mmavg average` afterwards.'
            )


def check_plan(runner: Runner, hook: AveragingHook) -> None:
    """The run must be long enough for an average, in time for whatever monitors its keys."""
    cadence, unit = hook.cadence, run_facts.unit_name(hook.by_epoch)
    steps = list(islice(cadence.steps(), hook.min_samples))
    if not steps:
        raise InputError(
            f'With begin={hook.begin} and interval={hook.interval}, the first sample is due at '
            f'{unit} {cadence.first}, but the run has {cadence.last}. Lower begin or interval.'
        )
    if len(steps) < hook.min_samples:
        raise InputError(
            f'min_samples={hook.min_samples}, but the run takes only {len(steps)} samples. '
            'Lower min_samples, begin or interval.'
        )
    if runner.val_loop is not None:
        for owner, key, active in _strict_monitors(runner):
            if has_prefix(key, hook.prefix):
                _check_monitored_in_time(runner, hook, f'{owner}(monitor={key!r})', active)


def _strict_monitors(runner: Runner) -> Iterator[tuple[str, str, Any]]:
    """Whatever raises on a missing key, and the epochs in which it looks."""
    for scheduler in all_schedulers(runner):
        if getattr(scheduler, 'need_val_args', False) and hasattr(scheduler, 'monitor'):
            yield type(scheduler).__name__, scheduler.monitor, range(scheduler.begin, scheduler.end)
    for other in runner.hooks:
        if isinstance(other, EarlyStoppingHook) and other.strict:
            yield 'EarlyStoppingHook', other.monitor, range(runner.max_epochs + 1)


def _check_monitored_in_time(runner: Runner, hook: AveragingHook, who: str, active: Any) -> None:
    if hook.eval_hook is None:
        raise InputError(f'{who} needs scores, which eval_hook=None turns off. Remove that.')
    in_epochs = run_facts.counts_epochs(runner)
    looks = (s for s in run_facts.validation_steps(runner) if (s if in_epochs else 0) in active)
    first_look = next(looks, None)
    if first_look is None:
        return
    in_hook_unit = first_look
    if in_epochs and not hook.by_epoch:
        in_hook_unit = run_facts.iteration_at(runner, first_look)
    coming = hook.cadence.steps(after=runner.epoch if hook.by_epoch else runner.iter)
    in_time = sum(step <= in_hook_unit for step in islice(coming, hook.min_samples))
    if hook.n_averaged + in_time < hook.min_samples:
        raise InputError(
            f'{who} would fail at {run_facts.unit_name(in_epochs)} {first_look}, where that key '
            "does not exist yet. Lower the hook's begin, or raise the scheduler's begin or "
            'val_begin, or monitor the plain key.'
        )
