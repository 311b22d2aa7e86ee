"""Where the raw and the averaged weights are in the checkpoints that people have."""

from __future__ import annotations

import re
from typing import Any, Mapping

from torch import Tensor

from mmavg.checkpoint.format import (
    BARE_KEY,
    EMA_KEY,
    ROWS_KEY,
    SAVED_NAMES,
    Checkpoint,
    StateDict,
    TrackState,
    averaged_info,
    track_states,
)
from mmavg.checkpoint.model_folders import PART_SEPARATOR, split_parts
from mmavg.utils.errors import InputError
from mmavg.utils.modules import versions_of, with_versions, without_wrappers

# MMEngine's EMAHook swaps on saving: `state_dict` is its average and this key the raw weights.
_MMENGINE_EMA_KEY = 'ema_state_dict'
_WRAPPER = 'module.'
# An EMA first, since timm validates and loads it where a file has one.
_HOLDERS = (EMA_KEY, 'state_dict', 'model_state_dict', 'model')
# Where the raw weights are in a file of Lightning's own WeightAveraging.
_LIGHTNING_RAW_KEY = 'current_model_state'


class UnclearLayoutError(InputError):
    """A file does not say which of its entries are the model's weights."""


def under(prefix: str, state_dict: StateDict) -> StateDict:
    """Select the entries whose keys have that prefix, and take it off."""
    return {key[len(prefix) :]: v for key, v in state_dict.items() if key.startswith(prefix)}


def stored_weights(checkpoint: Checkpoint, name: object = 'The checkpoint') -> StateDict:
    """Return the weights that testing the file scores, without a DDP wrapper's prefix."""
    holders = (checkpoint.get(key) for key in _HOLDERS)
    stored: Any = next(filter(_holds_tensors, holders), checkpoint.get('state_dict', checkpoint))
    nested = any(
        _holds_tensors(v) for k, v in stored.items() if not str(k).endswith('_extra_state')
    )
    if nested or not _holds_tensors(stored):
        raise UnclearLayoutError(
            f'{name} has no weights at its top, or under state_dict, model_state_dict or model. '
            f'Its keys are: {", ".join(map(str, list(stored)[:8]))}. Save them under state_dict.'
        )
    versions = versions_of(stored)
    if all(str(key).startswith(_WRAPPER) for key in stored):
        stored = under(_WRAPPER, stored)
        if 'module' in versions:
            versions = {'': versions['module'], **under(_WRAPPER, versions)}
    return with_versions(stored, versions)


def holder_of(checkpoint: Checkpoint) -> str:
    """Name the entry that has a file's weights. It is '' for a bare state dict."""
    for key in ('state_dict', 'model_state_dict', 'model'):
        if _holds_tensors(checkpoint.get(key)):
            return '' if (checkpoint.get('meta') or {}).get(BARE_KEY) else key
    return ''


def _holds_tensors(value: object) -> bool:
    return isinstance(value, Mapping) and any(isinstance(v, Tensor) for v in value.values())


def raw_weights(checkpoint: Checkpoint, name: object = 'The checkpoint') -> StateDict:
    """Return the weights that were being trained, also where the trainer's own EMA hid them."""
    raw = checkpoint.get('state_dict' if EMA_KEY in checkpoint else _LIGHTNING_RAW_KEY)
    weights = stored_weights({'state_dict': raw} if raw else checkpoint, name)
    if has_mmengine_ema(checkpoint):
        weights.update(under(_WRAPPER, checkpoint[_MMENGINE_EMA_KEY]))
    # MMDetection 2.x swaps too, and keeps every layer's other weights in buffers named after it.
    copies = {key: 'ema_' + str(key).replace('.', '_') for key in weights}
    layers = [clone for key, clone in copies.items() if str(key).endswith('.weight')]
    present = [clone for clone in layers if clone in weights]
    if len(present) > len(layers) / 2:
        weights.update(
            {key: weights.pop(clone) for key, clone in copies.items() if clone in weights}
        )
    return weights


def has_mmengine_ema(checkpoint: Checkpoint) -> bool:
    """Tell whether MMEngine's EMAHook has put its average into the checkpoint."""
    return 'state_dict' in checkpoint and 'steps' in (checkpoint.get(_MMENGINE_EMA_KEY) or ())


def has_own_ema(checkpoint: Checkpoint) -> bool:
    """Tell whether testing the file scores an average that its trainer kept."""
    return own_ema_name(checkpoint) != ''


def own_ema_name(checkpoint: Checkpoint) -> str:
    """Name the EMA that a checkpoint's trainer kept. It is '' if there is none."""
    if has_mmengine_ema(checkpoint):
        return "MMEngine's EMAHook"
    if ema := checkpoint.get(EMA_KEY):
        is_of_a_folder = any(PART_SEPARATOR in str(key) for key in ema)
        return "diffusers' EMAModel" if is_of_a_folder else "timm's EMA"
    return "Lightning's WeightAveraging" if checkpoint.get(_LIGHTNING_RAW_KEY) else ''


def mmengine_ema_steps(checkpoint: Checkpoint) -> int:
    """Count the updates of that average; 0 if there is none."""
    return int(checkpoint[_MMENGINE_EMA_KEY]['steps']) if has_mmengine_ema(checkpoint) else 0


def running_averages(checkpoint: Checkpoint) -> dict[str, TrackState]:
    """Return the state of each of mmavg's averages that has a sample, by its prefix."""
    return {prefix: state for prefix, state in track_states(checkpoint).items() if state.average}


def tensors_of_average(average: StateDict) -> StateDict:
    """Return a stored average's tensors under the model's own names."""
    return under(_WRAPPER, average)


def without_adapter_name(key: str, name: str = 'default') -> str:
    """Return a model's key as PEFT saves it."""
    return re.sub(rf'(\.modules_to_save)?\.{re.escape(name)}(?=\.|$)', '', key)


def weights_of_average(checkpoint: Checkpoint, tensors: StateDict) -> StateDict:
    """Give an average's tensors the checkpoint's keys, dtypes and frozen parameters."""
    weights = raw_weights(checkpoint)
    names = set(map(without_wrappers, weights))
    if saved := checkpoint.get(SAVED_NAMES):
        tensors = {key: tensors[name] for key, name in saved.items() if name in tensors}
    elif prefix := _part_with(tensors, weights):
        tensors = {prefix + key: value for key, value in tensors.items()}
    elif tensors.keys() - names:
        tensors = {without_adapter_name(key): value for key, value in tensors.items()}
    if (unplaced := tensors.keys() - names) and names - tensors.keys():
        raise UnclearLayoutError(
            f'The checkpoint saves {min(unplaced)} under another name than its average does. Use '
            "the hook's averaged files."
        )
    for key, like in weights.items():
        if (value := tensors.get(without_wrappers(key))) is not None:
            weights[key] = value.to(like.dtype) if isinstance(like, Tensor) else value
    return weights


def _part_with(tensors: StateDict, weights: StateDict) -> str:
    """Find the prefix of the part of a folder that an average is of, such as a pipeline's `unet`.

    It is '' for a file, and for a folder's own model.
    """
    parts = [name for name, part in split_parts(weights).items() if tensors.keys() <= part.keys()]
    if '' in parts or not parts:
        return ''
    if len(parts) > 1:
        raise UnclearLayoutError(
            f'The average fits both {parts[0]} and {parts[1]} of the checkpoint. Use the averaged '
            'files in its work dir.'
        )
    return parts[0] + PART_SEPARATOR


def describe_weights(checkpoint: Checkpoint) -> str:
    """Say which weights testing a checkpoint scores, and where its averages are."""
    info = averaged_info(checkpoint)
    if info is not None:
        return f'averaged weights ({info.label})'
    rows = str((checkpoint.get('meta') or {}).get(ROWS_KEY))
    is_ema = has_mmengine_ema(checkpoint) or '"weights": "stock EMA"' in rows
    text = "the average of MMEngine's EMAHook" if is_ema else 'raw weights'
    for prefix in running_averages(checkpoint):
        text += (
            f'. The {prefix} average is in {prefix}best.pth and {prefix}model_N.pth, and '
            f'`mmavg average FILE --from-state {prefix} -o OUT` takes it out of this file'
        )
    return text
