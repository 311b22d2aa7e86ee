"""What a hook says when training starts and when it ends."""

from __future__ import annotations

import math
import os
import shutil
from itertools import islice
from typing import Iterator, Sequence

from mmengine import dist
from mmengine.runner import Runner

from mmavg.averaging.live import LiveTensors
from mmavg.averaging.methods import Method
from mmavg.averaging.tensors import matching
from mmavg.averaging.window import Window
from mmavg.compat.sharding import FSDP, is_a
from mmavg.errors import InputError
from mmavg.files import format_size
from mmavg.hooks import run_facts
from mmavg.hooks.plan import Plan
from mmavg.hooks.reviewer import REFRESH_BATCHES
from mmavg.hooks.track import Track, WidthsTrack
from mmavg.record.rows import PLAIN, RunRecord
from mmavg.record.verdict import PLAIN_NAMES, best_plain, format_verdict, verdict

# Below this share, a float32 average rounds away a change of 0.3% or less in a weight.
_SMALLEST_WEIGHT = 2e-5
_DECAYED_RATE, _NO_GAIN = 0.1, 0.01


def announce(runner: Runner, plan: Plan) -> None:
    track, prefix = plan.track, plan.prefix
    tensors = LiveTensors(runner.model).tensors
    held = sum({id(t): t.numel() * max(4, t.element_size()) for t in tensors.values()}.values())
    disk = (
        _disk_use(runner, plan) * held * (dist.get_world_size() if is_a(runner.model, FSDP) else 1)
    )
    plan.log(
        runner,
        f'{_describe(runner, plan, held)} Its files take up to {format_size(disk)} of disk. Plain '
        f'keys and checkpoints stay the {PLAIN_NAMES[run_facts.plain_weights(runner)]}; the '
        f'average goes to {prefix} keys, {prefix}best.pth and {prefix}model_N.pth.',
    )
    warnings = list(_sampling_warnings(track, held))
    if disk > (free := shutil.disk_usage(runner.work_dir).free):
        warnings.append(
            f'its files may take {format_size(disk)} of disk, but {format_size(free)} are free. '
            "Free some, or lower max_keep_ckpts, also CheckpointHook's."
        )
    for pattern in track.copy:
        if not matching(tensors.keys(), pattern):
            warnings.append(f'copy has {pattern!r}, which matches no tensor of the model.')
    for warning in warnings:
        plan.log(runner, warning, 'warning')


def _describe(runner: Runner, plan: Plan, held: int) -> str:
    track, unit = plan.track, run_facts.unit_name(plan.track.by_epoch)
    if not isinstance(track, WidthsTrack):
        return (
            f'{track.method}, sampled every {track.cadence.interval} {unit}(s) from the end of '
            f'{unit} {max(track.cadence.first, 1)}.'
        )
    passes = (
        f'one extra pass for each validation and at most {plan.budget} more at the end, some of '
        f'them after a BatchNorm refresh on up to {REFRESH_BATCHES} batches'
    )
    return (
        f'power EMAs of the widths {", ".join(map(str, sorted(track.widths)))}. They cost '
        f'{track.copies} copies of the weights ({format_size(track.copies * held)}) on '
        f'{track.device or "the device of the model"}, one more while scoring, and '
        f'{passes if plan.scores and runner.val_loop else "no validation pass"}.'
    )


def _disk_use(runner: Runner, plan: Plan) -> int:
    """In copies of the model: the averaged files, and the averages inside checkpoints."""
    track = plan.track
    first = track.cadence.first
    if run_facts.counts_epochs(runner) and not track.by_epoch:
        first = math.ceil(first / len(runner.train_dataloader))
    numbered = max(1, sum(1 for _ in run_facts.validation_steps(runner, after=first - 1)))
    checkpoints = 0
    for saver in run_facts.checkpoint_hooks(runner):
        steps = runner.max_epochs if saver.by_epoch else runner.max_iters
        saved = math.ceil(steps / saver.interval) if saver.interval > 0 else 1
        checkpoints += _kept(saved, saver.max_keep_ckpts) + len(saver.save_best or ())
    return plan.keeps_best + _kept(numbered, plan.max_keep) + checkpoints * track.copies


def _kept(written: int, max_keep: int) -> int:
    return min(written, max_keep) if max_keep > 0 else written


def _sampling_warnings(track: Track, held: int) -> Iterator[str]:
    method, cadence = track.method, track.cadence
    if len(list(islice(cadence.steps(), 2))) == 1:
        yield (
            'the run takes only one sample, so the average will be the raw model. Lower begin or '
            'interval, or use --average.'
        )
    if isinstance(method, Window):
        memory = _host_memory()
        if (needed := track.copies * held) > memory:
            yield (
                f'a full window takes {format_size(needed)} of memory on each rank, and this '
                f'machine has {format_size(memory)}. Lower k, or use an EMA.'
            )
    elif type(method).update is Method.update and not isinstance(track, WidthsTrack):
        weight = method.weight(max(1, cadence.count - 1))
        if 0 < weight < _SMALLEST_WEIGHT:
            interval = cadence.spacing * math.ceil(10 * _SMALLEST_WEIGHT / weight)
            yield (
                f'the last of {cadence.count} samples has the weight {weight:.1g}, so float32 will '
                f'round small changes away. Set interval={interval}.'
            )


def _host_memory() -> float:
    if not hasattr(os, 'sysconf'):
        return math.inf
    return os.sysconf('SC_PAGE_SIZE') * os.sysconf('SC_PHYS_PAGES')


def closing_text(runner: Runner, plans: Sequence[Plan], record: RunRecord) -> str:
    try:
        result = verdict(record)
    except InputError as error:
        return f'No file can be named. `mmavg report` needs to be told: {error}'
    text, criterion = format_verdict(record, result), result.criterion
    plain = criterion and best_plain(record, criterion)
    averages = [row for row in record.history() if row.weights not in PLAIN]
    if (
        plans
        and criterion
        and plain
        and averages
        and (rate := run_facts.rate_left(runner)) < _DECAYED_RATE
    ):
        raw = criterion.merit(plain.metrics)
        if max(criterion.merit(row.metrics) for row in averages) - raw <= _NO_GAIN * abs(raw):
            remedy = 'A new run with --hold-lr keeps the rate high, and leaves more to average'
            if run_facts.counts_epochs(runner):
                remedy += '; --resume --swa 12 adds such epochs to this one'
            text = (
                f'The learning rate had decayed to {rate:.1%} of its peak, so no average differs '
                f'much from the raw model. {remedy}.\n{text}'
            )
    return f'Weight averaging results\n{text}'
