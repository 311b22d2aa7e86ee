"""Picking up the averages, and the run around them, from a training checkpoint."""

from __future__ import annotations

import math
import os
import re
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

import torch
from mmengine.runner import Runner, load_state_dict

from mmavg.checkpoint import layouts
from mmavg.checkpoint.config_text import (
    ConfigValues,
    hook_configs,
    is_averaging_hook,
    parse_settings,
    type_name,
)
from mmavg.checkpoint.format import (
    Checkpoint,
    StateDict,
    TrackState,
    check_versions,
    track_states,
)
from mmavg.checkpoint.headers import Header, header_of, read_header
from mmavg.integrations.mmengine import internals, runner_state
from mmavg.integrations.mmengine.loading import reading_safely, teach_loader
from mmavg.integrations.mmengine.resumable import NOT_RESUMABLE, find_resumable
from mmavg.training.tracks import Track
from mmavg.utils.errors import InputError
from mmavg.utils.files import is_remote
from mmavg.utils.modules import unwrap
from mmavg.utils.ranks import from_all_ranks, on_rank_zero
from mmavg.workdir.metrics import Metrics, scalars
from mmavg.workdir.rows import RAW


class EMAAdoption(NamedTuple):
    """How to go on from the average in the checkpoint of MMEngine's EMAHook."""

    iterations_per_sample: int
    strict: bool


@dataclass(frozen=True)
class MMEngineEMA:
    """Of the checkpoint of MMEngine's EMAHook, in a run that no longer has that hook."""

    raw_weights: StateDict
    average: StateDict
    steps: int


@dataclass(frozen=True)
class Loaded:
    """What is kept of a checkpoint until training shows whether it was resumed.

    MMEngine calls the same hook for `load_from` and `resume`, before it has set the iteration.
    """

    header: Header
    states: dict[str, TrackState] = field(default_factory=dict)
    description: str = ''
    ema: MMEngineEMA | None = None
    config_text: str = ''


@contextmanager
def resuming_safely() -> Iterator[None]:
    """Have `Runner.resume` load only safe objects, and explain a file that is not for it."""
    # Outside the commands, which have a flag, the user's word for trust is torch's own.
    word = os.environ.get('TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD', '')
    try:
        with reading_safely(trust=word.lower() in ('1', 'y', 'yes', 'true')):
            yield
    except KeyError as error:
        if error.args != ('epoch',):
            raise
        raise InputError(f'The file to resume {NOT_RESUMABLE}') from None


def inspect_checkpoint(runner: Runner, checkpoint: Checkpoint) -> Loaded:
    """Take from a checkpoint what the hooks will need if it turns out to be resumed."""
    check_versions(checkpoint, 'The checkpoint')
    header, ema = header_of(checkpoint), None
    _replace_config_code(checkpoint.get('meta') or {})
    if header.mmengine_ema and runner_state.raw_tag(runner) == RAW:
        weights = layouts.raw_weights(checkpoint), layouts.stored_weights(checkpoint)
        ema = MMEngineEMA(*weights, layouts.mmengine_ema_steps(checkpoint))
    text = str((checkpoint.get('meta') or {}).get('cfg'))
    return Loaded(header, track_states(checkpoint), layouts.describe_weights(checkpoint), ema, text)


def _replace_config_code(meta: dict[str, object]) -> None:
    """Replace `meta['config']`, which `Runner.resume` runs only to count its `gpu_ids`."""
    if 'config' in meta:
        text = str(meta['config'])
        ids = parse_settings(text).get('gpu_ids')
        counted = re.search(r'^gpu_ids = range\(0, (\d{1,6})\)$', text, re.MULTILINE)
        count = len(ids) if isinstance(ids, list) else 0
        if counted:
            count = int(counted[1])
        meta['config'] = f'gpu_ids = {list(range(count))}'


def forgotten_hooks(loaded: Loaded, present: Sequence[object]) -> list[ConfigValues]:
    """List the configs of the resumed run's hooks that a flag had added and that now lack.

    Beside other averaging hooks, one that is not `--average`'s was taken out on purpose.
    """
    prefixes = {getattr(hook, 'prefix', None) for hook in present}
    has_auto = any(type(hook).__name__ == 'AutoAverageHook' for hook in present)
    missing = {prefix: state for prefix, state in loaded.states.items() if prefix not in prefixes}
    saved = hook_configs(parse_settings(loaded.config_text) if missing else {})
    configs = {hook.get('prefix', 'swa_'): hook for hook in filter(is_averaging_hook, saved)}
    found = []
    for prefix, state in missing.items():
        if state.other_widths is not None and not has_auto:
            found.append(configs.get(prefix, {'type': 'AutoAverageHook', 'prefix': prefix}))
        elif prefix in configs and not present:
            found.append(configs[prefix])
    return [{**hook, 'type': f'mmavg.{type_name(hook)}'} for hook in found]


def resume_newest(runner: Runner) -> None:
    """Resume rank 0's newest checkpoint, or start as configured if the run has not begun.

    MMEngine trusts `last_checkpoint`, even if that file has moved or is truncated.
    """
    folder = Path(runner.work_dir)
    found = on_rank_zero(lambda: find_resumable(folder, runner_state.out_dirs(runner)))
    internals.set_load_source(runner, found or internals.load_source(runner), resume=bool(found))
    if found is None:
        runner.logger.info(f'{folder} has no checkpoint to resume, so training starts.')


def settle_source(runner: Runner) -> None:
    """Have every rank resume the same file, or stop."""
    if internals.will_resume(runner) and internals.load_source(runner) is None:
        resume_newest(runner)
    source = internals.load_source(runner)
    if source is None or not internals.will_resume(runner):
        return
    if is_remote(source):
        folders = (each for each in runner_state.out_dirs(runner) if source.startswith(each.path))
        teach_loader(source, next((each.backend_args for each in folders), None))
    elif not all(from_all_ranks(os.path.exists(os.path.expanduser(source)))):
        raise InputError(
            f'The checkpoint {source} does not exist on every rank. Check the path, and copy the '
            'file to each machine or use a shared folder.'
        )
    if hasattr(runner, 'strategy'):  # A FlexibleRunner has tried already.
        runner.load_or_resume()


def load_weights_for_scoring(runner: Runner) -> None:
    """Load an averaged file for a test, although the config says `resume=True`.

    The config that a resumed run dumps says resume=True, and test.py leaves that on.
    """
    source = internals.load_source(runner)
    if internals.will_resume(runner) and source and read_header(Path(source)).is_result:
        internals.set_load_source(runner, source, resume=False)


def best_checkpoints(runner: Runner) -> dict[Path, Metrics]:
    """Find the resumed run's `save_best` files that still exist, with their scores."""
    stored, found = runner.message_hub.runtime_info, {}
    beside = Path(internals.load_source(runner) or '').parent  # The folder may have moved.
    for saver in runner_state.checkpoint_hooks(runner):
        for key in getattr(saver, 'key_indicators', ()):
            suffix = f'_{key}' if len(saver.key_indicators) > 1 else ''
            path, score = stored.get(f'best_ckpt{suffix}'), stored.get(f'best_score{suffix}')
            if isinstance(path, str) and key != 'auto':
                found[beside / os.path.basename(path)] = scalars({key: score})
    return on_rank_zero(lambda: {path: found[path] for path in found if path.is_file()})


def resume_run(runner: Runner, loaded: Loaded) -> None:
    """Point CheckpointHook at this folder, and take the raw weights out of an EMA's file."""
    # CheckpointHook deletes its previous best file by a stored path, wherever that is.
    if all(each.path == runner.work_dir for each in runner_state.out_dirs(runner)):
        for key, path in list(runner.message_hub.runtime_info.items()):
            if key.startswith('best_ckpt') and isinstance(path, str):
                here = os.path.join(runner.work_dir, os.path.basename(path))
                runner.message_hub.update_info(key, here)
    if loaded.ema is not None:
        load_state_dict(unwrap(runner.model), loaded.ema.raw_weights)
        runner.logger.info(
            "Training goes on from the raw weights in the file of MMEngine's EMAHook."
        )


def resume_track(
    runner: Runner, track: Track, loaded: Loaded, adoption: EMAAdoption | None
) -> None:
    """Give a track its saved average, or that of MMEngine's EMAHook, and log which."""
    state = loaded.states.get(track.prefix)
    position = runner.epoch if track.sampling.by_epoch else runner.iter
    if state is not None and state.average:
        for warning in track.resume(state, position):
            runner.logger.warning(track.about(warning))
        if track.averages:
            runner.logger.info(track.about(f'resumed an average of {track.n_averaged} samples.'))
        else:
            runner.logger.info(track.about('it now begins after the saved samples, so it is new.'))
    elif adoption and loaded.ema and loaded.ema.steps:
        count = math.ceil(loaded.ema.steps / adoption.iterations_per_sample)
        average = {f'module.{name}': value for name, value in loaded.ema.average.items()}
        average['n_averaged'] = torch.tensor(count)
        sampled = [track.sampling.cadence.first, position]
        state = TrackState(
            {}, track.sampling.mode, count, track.sampling.by_epoch, sampled, average
        )
        track.load(state, sampled, adoption.strict)
        runner.logger.info(track.about(f"took over {count} samples from MMEngine's EMAHook."))
    elif next(track.sampling.cadence.steps(), position + 1) <= position:
        runner.logger.warning(track.about('the checkpoint has no average, so a new one starts.'))
