"""Before the first iteration: what an average will cost, and set-ups that would fail later."""

from __future__ import annotations

import re
from itertools import islice, product
from typing import Any, Iterator, Sequence

from mmengine.hooks import CheckpointHook, EarlyStoppingHook, Hook, LoggerHook
from mmengine.runner import Runner, get_priority

from mmavg.integrations.mmengine import runner_state
from mmavg.integrations.mmengine.config import check_strategy
from mmavg.integrations.mmengine.phase_lr import all_schedulers
from mmavg.integrations.mmengine.refresh import check_refreshable
from mmavg.training import preflight
from mmavg.training.tracks import Track
from mmavg.utils.errors import InputError
from mmavg.utils.sharding import first_sharded, has_flat_parameters, is_a
from mmavg.workdir.metrics import has_prefix
from mmavg.workdir.ranking import RAW_NAMES


def check_priorities(runner: Runner, hooks: Sequence[Hook]) -> None:
    """Refuse an averaging hook that would run after the logger or the checkpoint hook."""
    others = [other for other in runner.hooks if isinstance(other, (LoggerHook, CheckpointHook))]
    for hook, other in product(hooks, others):
        if hasattr(hook, 'prefix') and get_priority(hook.priority) >= get_priority(other.priority):
            raise InputError(
                f'{type(hook).__name__} has priority={hook.priority!r}, but must run before '
                f"{type(other).__name__} ({other.priority!r}). Give it a higher one, as 'NORMAL'."
            )


def check_setup(runner: Runner, tracks: Sequence[Track]) -> None:
    """Refuse prefixes, keys, file names and sharding with which the averages would fail."""
    if tracks:
        _check_sharding(runner)
    for track in tracks:
        prefix = track.prefix
        if [other.prefix.lower() for other in tracks].count(prefix.lower()) > 1:
            raise InputError(f"Two hooks have prefix={prefix!r}. Give one another, as 'ema_'.")
        for wish in runner_state.saver_preferences(runner):
            key = wish.key
            if has_prefix(key, prefix) and key != 'auto':
                raise InputError(
                    f'CheckpointHook(save_best={key!r}) would save raw weights for an averaged '
                    f'score. Use the raw key: {track.config.name} writes {prefix}best.pth itself.'
                )
        if track.config.asked.key != 'auto' and has_prefix(track.config.asked.key, prefix):
            raise InputError(
                f'save_best={track.config.asked.key!r} must be given without the prefix {prefix}.'
            )
        _check_file_names(runner, prefix)
        if track.config.update_bn:
            check_refreshable(runner)
        preflight.check_method(track)


def _check_file_names(runner: Runner, prefix: str) -> None:
    """Refuse a CheckpointHook whose files would be named like mmavg's."""
    for saver in runner_state.checkpoint_hooks(runner):
        name = saver.filename_tmpl.format(1)
        if re.fullmatch(
            rf'({re.escape(prefix)}(model_\d+|best)|raw_best)\.pth', name, re.IGNORECASE
        ):
            raise InputError(
                f'CheckpointHook(filename_tmpl={saver.filename_tmpl!r}) gives checkpoints the '
                f'name of raw_best.pth or of a {prefix} file. Change the template or the prefix.'
            )


def _check_sharding(runner: Runner) -> None:
    """Refuse a model that is sharded in a way that the runner cannot save."""
    strategy = getattr(runner, 'strategy', None)
    for base in type(strategy).__mro__:
        check_strategy(base.__name__)
    if has_flat_parameters(runner.model):
        raise InputError("mmavg follows weights by name. Leave FSDP's use_orig_params at True.")
    if found := unsaveable_part(runner):
        raise InputError(
            f"{found}, and this runner would save only rank 0's share. Use FlexibleRunner with "
            'FSDPStrategy, or DDP.'
        )


def unsaveable_part(runner: Runner) -> str | None:
    """Name a sharded part of the model that the runner would not gather, if there is one."""
    is_gathered = is_a(getattr(runner, 'strategy', None), 'FSDPStrategy')
    return None if is_gathered else first_sharded(runner.model)


def check_track(runner: Runner, track: Track) -> None:
    """Refuse a run that is too short for its average, or monitors its keys too early."""
    cadence = track.sampling.cadence
    steps = list(islice(cadence.steps(), track.config.min_samples))
    if not steps:
        raise InputError(
            f'With begin={track.sampling.begin} and interval={cadence.interval}, the first sample '
            f'is due at {runner_state.unit_name(track.sampling.by_epoch)} {cadence.first}, but '
            f'the run has {cadence.last}. Lower begin or interval.'
        )
    if len(steps) < track.config.min_samples:
        raise InputError(
            f'min_samples={track.config.min_samples}, but the run takes only {len(steps)} samples. '
            'Lower min_samples, begin or interval.'
        )
    if runner.val_loop is not None:
        for owner, key, active in strict_monitors(runner):
            if has_prefix(key, track.prefix):
                who = f'{type(owner).__name__}(monitor={key!r})'
                _check_monitored_in_time(runner, track, who, active)


def strict_monitors(runner: Runner) -> Iterator[tuple[Any, str, range]]:
    """Yield whatever raises on a missing key, with that key and the epochs in which it looks."""
    for scheduler in all_schedulers(runner):
        if getattr(type(scheduler), 'need_val_args', False) and hasattr(scheduler, 'monitor'):
            yield scheduler, scheduler.monitor, range(scheduler.begin, scheduler.end)
    for other in runner.hooks:
        if isinstance(other, EarlyStoppingHook) and other.strict:
            yield other, other.monitor, range(runner.max_epochs + 1)


def _check_monitored_in_time(runner: Runner, track: Track, who: str, active: range) -> None:
    """Refuse a monitor that would look for the average's score before there is one."""
    if not track.config.is_scored:
        raise InputError(f'{who} needs scores, which eval_hook=None turns off. Remove that.')
    if track.config.eval_interval > 1:
        raise InputError(
            f"{who} needs a score at each validation. Leave eval_hook's interval at 1."
        )
    in_epochs = runner_state.counts_epochs(runner)
    coming_looks = runner_state.validation_steps(runner, after=runner_state.file_step(runner))
    # An iteration-based loop stays in epoch 0.
    looks = (step for step in coming_looks if (step if in_epochs else 0) in active)
    first_look = next(looks, None)
    if first_look is None:
        return
    in_hook_unit = first_look
    if in_epochs and not track.sampling.by_epoch:
        in_hook_unit = runner_state.iteration_at(runner, first_look)
    coming = track.sampling.cadence.steps(
        after=runner.epoch if track.sampling.by_epoch else runner.iter
    )
    in_time = [step for step in islice(coming, track.config.min_samples) if step <= in_hook_unit]
    if track.n_averaged + len(in_time) < track.config.min_samples:
        raise InputError(
            f'{who} would fail at {runner_state.unit_name(in_epochs)} {first_look}, where that key '
            "does not exist yet. Lower the hook's begin, or raise the scheduler's begin or "
            'val_begin, or monitor the raw key.'
        )


def announce(runner: Runner, track: Track, ema_remedy: str) -> None:
    """Log what a track averages, what that costs and where it goes, and warn of its settings."""
    prefix, is_scored = track.prefix, track.config.is_scored and runner.val_loop is not None
    raw = RAW_NAMES[runner_state.raw_tag(runner)]
    runner.logger.info(
        track.about(
            f'{preflight.describe(track, is_scored)} The usual keys and checkpoints stay the '
            f'{raw}; the average goes to {prefix} keys, {prefix}best.pth and {prefix}model_N.pth.'
        )
    )
    for warning in preflight.warnings_of(track, ema_remedy):
        runner.logger.warning(track.about(warning))
