"""Picking up an average, and the run around it, from a training checkpoint."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator, Mapping

import torch
from mmengine.runner import Runner, load_state_dict

from mmavg.averaging.live import unwrap
from mmavg.averaging.methods import Method, format_method
from mmavg.averaging.model import AveragedModel
from mmavg.checkpoint import layouts
from mmavg.checkpoint.format import KEY, averaged_info, check_versions
from mmavg.checkpoint.work_dir import NOT_RESUMABLE, find_resumable, peek_info
from mmavg.errors import InputError, describe_mismatch
from mmavg.hooks import run_facts
from mmavg.ranks import on_rank_zero

_REMEDY = 'Restore the setting, or give the hook another prefix to start a new average.'


@dataclass
class Loaded:
    """What a hook keeps of a checkpoint until training shows whether it was resumed.

    MMEngine calls the same hook for `load_from` and `resume`, before it has set the iteration.
    """

    iteration: int | None
    state: dict[str, Any] | None
    # Of a stock EMAHook's checkpoint, in a run that no longer has that hook.
    raw_weights: dict[str, Any] | None = None
    stock_average: dict[str, Any] | None = None
    stock_steps: int = 0


class _AveragedMeta(dict):
    """Explains the KeyError that `Runner.resume` is about to raise on an averaged file."""

    def __missing__(self, key: str) -> Any:
        if key == 'epoch':
            raise InputError(f'The file to resume {NOT_RESUMABLE}')
        raise KeyError(key)

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def inspect_checkpoint(runner: Runner, checkpoint: dict[str, Any], prefix: str) -> Loaded:
    check_versions(checkpoint, 'The checkpoint')
    if averaged_info(checkpoint) is not None:
        checkpoint['meta'] = _AveragedMeta(checkpoint['meta'])
    state = checkpoint.get(KEY, {}).get(prefix)
    if state is not None and state['average'] is not None:
        # `resume` maps the whole file to the GPU, a window of snapshots included.
        state['average'] = on_host(state['average'])
    loaded = Loaded(checkpoint.get('meta', {}).get('iter'), state)
    if layouts.STOCK_EMA_KEY in checkpoint and not run_facts.has_stock_ema(runner):
        loaded.raw_weights = layouts.raw_weights(checkpoint)
        loaded.stock_average = layouts.stored_weights(checkpoint)
        loaded.stock_steps = layouts.stock_ema_steps(checkpoint)
    return loaded


def on_host(state: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v.cpu() if isinstance(v, torch.Tensor) else v for k, v in state.items()}


def point_at_newest_checkpoint(runner: Runner) -> None:
    """MMEngine trusts the absolute path in `last_checkpoint`, even if it moved or is truncated."""
    if runner._resume and runner._load_from is None and not runner._has_loaded:
        path = on_rank_zero(lambda: find_resumable(runner.work_dir))
        runner._load_from = None if path is None else str(path)


def load_averaged_file_for_scoring(runner: Runner) -> None:
    """The config that a resumed run dumps says resume=True, and test.py leaves that on."""
    only_scores = runner._train_loop is None or isinstance(runner._train_loop, dict)
    if only_scores and runner._resume and runner._load_from:
        runner._resume = peek_info(Path(runner._load_from)) is None


def keep_other_work_dirs_intact(runner: Runner) -> None:
    """CheckpointHook deletes its previous best file by a stored path, wherever that is."""
    if all(hook.out_dir in (None, runner.work_dir) for hook in run_facts.checkpoint_hooks(runner)):
        for key, path in list(runner.message_hub.runtime_info.items()):
            if key.startswith('best_ckpt') and isinstance(path, str):
                here = os.path.join(runner.work_dir, os.path.basename(path))
                runner.message_hub.update_info(key, here)


def restore_raw_weights(runner: Runner, loaded: Loaded) -> None:
    if loaded.raw_weights is not None:
        load_state_dict(unwrap(runner.model), loaded.raw_weights)
        runner.logger.info("Training goes on from the raw weights in the stock EMAHook's file.")


def compare_settings(
    state: Mapping[str, Any], method: Method, mode: str, prefix: str
) -> Iterator[str]:
    """Refuse a saved average that cannot go on, and describe the changes with which it can."""
    saved, wanted = state['method'], method.describe()
    if any(saved.get(key) != wanted.get(key) for key in ('name', 'k')):
        raise InputError(
            f"The checkpoint's {prefix} average has the method {format_method(saved)}, but the "
            f'config has {method}. {_REMEDY}'
        )
    if saved != wanted:
        yield f'the average was made with {format_method(saved)} and goes on with {method}.'
    if state['mode'] != mode:
        yield f'the average was made with mode={state["mode"]!r} and goes on with {mode!r}.'


def load_average(
    averaged: AveragedModel, state: Mapping[str, Any], prefix: str, strict: bool = True
) -> None:
    try:
        averaged.load_state_dict(state, strict=strict)
    except RuntimeError as error:
        difference = describe_mismatch(error)
        raise InputError(
            f"The checkpoint's {prefix} average does not fit the model: {difference}. {_REMEDY}"
        ) from None
