"""Set-ups that would fail late or silently, refused before the first iteration."""

from __future__ import annotations

from dataclasses import astuple
from itertools import islice, product
from numbers import Real
from typing import Iterator, Sequence

from mmengine.hooks import CheckpointHook, EarlyStoppingHook, Hook, LoggerHook
from mmengine.runner import Runner, get_priority

from mmavg.averaging.methods import Method
from mmavg.building import check_strategy
from mmavg.compat.sharding import FSDP, has_flat_parameters, is_a
from mmavg.errors import InputError
from mmavg.hooks import run_facts
from mmavg.hooks.plan import Plan
from mmavg.record.metrics import has_prefix
from mmavg.schedules.schedulers import all_schedulers
from mmavg.scoring.refresh import check_refreshable

_SHARDED_TYPES = (FSDP, 'FSDPModule', 'FlatParameter', 'DTensor', 'ShardedTensor', 'ColoParameter')


def check_priorities(runner: Runner, hooks: Sequence[Hook]) -> None:
    others = [other for other in runner.hooks if isinstance(other, (LoggerHook, CheckpointHook))]
    for hook, other in product(hooks, others):
        if hasattr(hook, 'prefix') and get_priority(hook.priority) >= get_priority(other.priority):
            raise InputError(
                f'{type(hook).__name__} has priority={hook.priority!r}, but must run before '
                f"{type(other).__name__} ({other.priority!r}). Give it a higher one, as 'NORMAL'."
            )


def check_setup(runner: Runner, plans: Sequence[Plan]) -> None:
    if plans:
        _check_sharding(runner)
    for plan in plans:
        prefix = plan.prefix
        if [other.prefix.lower() for other in plans].count(prefix.lower()) > 1:
            raise InputError(f"Two hooks have prefix={prefix!r}. Give one another, as 'ema_'.")
        for key, _ in map(astuple, run_facts.saver_wishes(runner)):
            if has_prefix(key, prefix) and key != 'auto':
                raise InputError(
                    f'CheckpointHook(save_best={key!r}) would save raw weights for an averaged '
                    f'score. Use the plain key: {plan.name} writes {prefix}best.pth by itself.'
                )
        if plan.wanted.key != 'auto' and has_prefix(plan.wanted.key, prefix):
            raise InputError(
                f'save_best={plan.wanted.key!r} must be given without the prefix {prefix}.'
            )
        if plan.update_bn:
            check_refreshable(runner)
        _check_weights(plan.track.method, plan.track.cadence.count)


def _check_sharding(runner: Runner) -> None:
    strategy = getattr(runner, 'strategy', None)
    for base in type(strategy).__mro__:
        check_strategy(base.__name__)
    if has_flat_parameters(runner.model):
        raise InputError("mmavg follows weights by name. Leave FSDP's use_orig_params at True.")
    if is_a(strategy, 'FSDPStrategy'):
        return
    for name, part in (*runner.model.named_modules(), *runner.model.named_parameters()):
        if is_a(part, *_SHARDED_TYPES, 'DeepSpeedEngine') or hasattr(part, 'ds_id'):
            kind = 'DeepSpeed ZeRO' if hasattr(part, 'ds_id') else type(part).__name__
            raise InputError(
                f'{name or "The model"} is sharded ({kind}), and this runner would save only '
                "rank 0's share. Use FlexibleRunner with FSDPStrategy, or DDP."
            )


def _check_weights(method: Method, samples: int) -> None:
    if type(method).update is not Method.update:
        return
    for n_averaged in (1, max(1, samples - 1)):
        try:
            weight = method.weight(n_averaged)
        except NotImplementedError:
            raise InputError(f'The method {method} must define weight(n_averaged).') from None
        if not isinstance(weight, Real) or not 0 <= float(weight) <= 1:
            raise InputError(
                f'{method}.weight({n_averaged}) is {weight!r}, but a share is a number from 0 to 1.'
            )


def check_plan(runner: Runner, plan: Plan) -> None:
    """The run must be long enough for an average, in time for whatever monitors its keys."""
    track, cadence = plan.track, plan.track.cadence
    steps = list(islice(cadence.steps(), track.min_samples))
    if not steps:
        raise InputError(
            f'With begin={track.begin} and interval={cadence.interval}, the first sample is due at '
            f'{run_facts.unit_name(track.by_epoch)} {cadence.first}, but the run has '
            f'{cadence.last}. Lower begin or interval.'
        )
    if len(steps) < track.min_samples:
        raise InputError(
            f'min_samples={track.min_samples}, but the run takes only {len(steps)} samples. '
            'Lower min_samples, begin or interval.'
        )
    if runner.val_loop is not None:
        for owner, key, active in _strict_monitors(runner):
            if has_prefix(key, plan.prefix):
                _check_monitored_in_time(runner, plan, f'{owner}(monitor={key!r})', active)


def _strict_monitors(runner: Runner) -> Iterator[tuple[str, str, range]]:
    """Whatever raises on a missing key, and the epochs in which it looks."""
    for scheduler in all_schedulers(runner):
        if getattr(scheduler, 'need_val_args', False) and hasattr(scheduler, 'monitor'):
            yield type(scheduler).__name__, scheduler.monitor, range(scheduler.begin, scheduler.end)
    for other in runner.hooks:
        if isinstance(other, EarlyStoppingHook) and other.strict:
            yield 'EarlyStoppingHook', other.monitor, range(runner.max_epochs + 1)


def _check_monitored_in_time(runner: Runner, plan: Plan, who: str, active: range) -> None:
    if not plan.scores:
        raise InputError(f'{who} needs scores, which eval_hook=None turns off. Remove that.')
    track, in_epochs = plan.track, run_facts.counts_epochs(runner)
    coming_looks = run_facts.validation_steps(runner, after=run_facts.file_step(runner))
    looks = (s for s in coming_looks if (s if in_epochs else 0) in active)
    first_look = next(looks, None)
    if first_look is None:
        return
    in_hook_unit = first_look
    if in_epochs and not track.by_epoch:
        in_hook_unit = run_facts.iteration_at(runner, first_look)
    coming = track.cadence.steps(after=runner.epoch if track.by_epoch else runner.iter)
    in_time = sum(step <= in_hook_unit for step in islice(coming, track.min_samples))
    if track.n_averaged + in_time < track.min_samples:
        raise InputError(
            f'{who} would fail at {run_facts.unit_name(in_epochs)} {first_look}, where that key '
            "does not exist yet. Lower the hook's begin, or raise the scheduler's begin or "
            'val_begin, or monitor the plain key.'
        )
