"""Where the raw and the averaged weights are in the checkpoints that people have."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any, Mapping

import torch

from mmavg.checkpoint.format import KEY, averaged_info

# MMEngine's EMAHook swaps on saving: `state_dict` is its average and this key the raw weights.
STOCK_EMA_KEY = 'ema_state_dict'
_WRAPPER = 'module.'


def under(prefix: str, state_dict: Mapping[str, Any]) -> dict[str, Any]:
    return {key[len(prefix) :]: v for key, v in state_dict.items() if key.startswith(prefix)}


def stored_weights(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """The weights that testing the file scores, without a DDP wrapper's prefix."""
    stored = checkpoint.get('state_dict', checkpoint)
    metadata = getattr(stored, '_metadata', {})
    if stored and all(str(key).startswith(_WRAPPER) for key in stored):
        stored = under(_WRAPPER, stored)
        if 'module' in metadata:
            metadata = {'': metadata['module'], **under(_WRAPPER, metadata)}
    weights: Any = OrderedDict(stored)
    weights._metadata = OrderedDict(metadata)
    return weights


def raw_weights(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """The weights that were being trained, also where a stock EMA hook hid them."""
    weights = stored_weights(checkpoint)
    if STOCK_EMA_KEY in checkpoint:
        weights.update(under(_WRAPPER, checkpoint[STOCK_EMA_KEY]))
    # MMDetection 2.x swaps too, and keeps the other weights in buffers named after these.
    for key in list(weights):
        hidden = weights.pop('ema_' + str(key).replace('.', '_'), None)
        if isinstance(hidden, torch.Tensor):
            weights[key] = hidden
    return weights


def stock_ema_steps(checkpoint: Mapping[str, Any]) -> int:
    return int(checkpoint.get(STOCK_EMA_KEY, {}).get('steps', 0))


def running_averages(checkpoint: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """By prefix, the state of each mmavg hook that has an average."""
    return {p: state for p, state in checkpoint.get(KEY, {}).items() if state['average']}


def describe_weights(checkpoint: Mapping[str, Any]) -> str:
    info = averaged_info(checkpoint)
    if info is not None:
        return f'averaged weights ({info["method"]["name"]}, {info["n_averaged"]} samples)'
    text = "a stock EMAHook's average" if STOCK_EMA_KEY in checkpoint else 'raw weights'
    for prefix in running_averages(checkpoint):
        text += (
            f'. The {prefix} average is in {prefix}best.pth and {prefix}model_N.pth, and '
            f'`mmavg average FILE --from-state {prefix} -o OUT` takes it out of this file'
        )
    return text
