"""Loading a folder that `save_pretrained` or a user's function wrote into the model that trains."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import AbstractSet, Any, Callable

from torch import nn

from mmavg.averaging.isolation import private_random_streams
from mmavg.averaging.weights import FileWeights
from mmavg.checkpoint.layouts import without_adapter_name
from mmavg.checkpoint.model_folders import PART_SEPARATOR, part_for, shards_in
from mmavg.checkpoint.reading import read_checkpoint, read_weights
from mmavg.utils.errors import InputError
from mmavg.utils.modules import unwrap
from mmavg.utils.sharding import has_shards

# A prompt's adapter holds what its encoder computes, from which no encoder can be restored.
PROMPT_ENCODER = 'mmavg_prompt_encoder.pt'


@dataclass(frozen=True)
class FolderWeights:
    """The weights in a folder, whose keys need not be the model's."""

    path: Path
    own_loader: Callable[[str], None] | None = None  # Of a trainer with a layout of its own.

    def copy_to(self, model: nn.Module) -> None:
        """Load the folder into the model, in the way that its kind of model needs."""
        inner: Any = unwrap(model)
        with private_random_streams(model):  # Some ways to load build a model first.
            if self.own_loader is not None:
                self.own_loader(str(self.path))
            elif is_prompted(inner):
                self._copy_prompt(inner)
            elif hasattr(inner, 'peft_config') and any(self.path.rglob('adapter_config.json')):
                self._copy_adapters(inner)
            else:
                self._copy_whole(inner)

    def leaves_alone(self, names: AbstractSet[str]) -> set[str]:
        """Select those of a model's names that an adapter's folder does not write to."""
        return base_of_adapter(self.path, names)

    def _copy_prompt(self, model: Any) -> None:
        """Load the encoder of a prompt's adapter."""
        if not (self.path / PROMPT_ENCODER).is_file():
            raise InputError(
                f"{self.path} lacks the weights of the prompt's encoder. Open it with "
                'PeftModel.from_pretrained.'
            )
        FileWeights(read_checkpoint(self.path / PROMPT_ENCODER), self.path).copy_to(model)

    def _copy_adapters(self, model: Any) -> None:
        """Load each of the model's PEFT adapters."""
        from peft import set_peft_model_state_dict

        if has_shards(model):  # PEFT would copy whole tensors into the shards.
            for name in model.peft_config:
                pairs = ((without_adapter_name(key, name), key) for key in model.state_dict())
                keys = {short: key for short, key in pairs if short != key}
                saved = self._adapter(name)
                FileWeights({keys.get(k, k): v for k, v in saved.items()}, self.path).copy_to(model)
            return
        if callable(model.active_adapters):  # `add_adapter` made it, and saves the active one.
            weights = {
                k.replace('base_model.model.', '', 1): v for k, v in read_weights(self.path).items()
            }
            set_peft_model_state_dict(model, weights, model.active_adapters()[0])
            return
        for name in model.peft_config:
            set_peft_model_state_dict(model, self._adapter(name), name)

    def _adapter(self, name: str) -> dict[str, Any]:
        return read_weights(self.path if name == 'default' else self.path / name)

    def _copy_whole(self, model: Any) -> None:
        """Load a whole model, whose keys `save_pretrained` may have renamed."""
        weights = read_weights(self.path)
        weights = part_for(weights, model.state_dict().keys()) or weights  # As of a pipeline.
        is_renamed = not weights.keys() <= model.state_dict().keys()
        if is_renamed and hasattr(model, 'config'):  # Only its class knows the old names.
            weights = type(model).from_pretrained(self.path, config=model.config).state_dict()
        FileWeights(weights, self.path).copy_to(model)


def base_of_adapter(folder: Path, names: AbstractSet[str]) -> set[str]:
    """Select the names of a model's base, if the folder has nothing but PEFT's adapters."""
    configs = list(folder.rglob('adapter_config.json'))
    has_more = any(not file.name.startswith('adapter_') for _, file in shards_in(folder))
    if not configs or has_more or (folder / PROMPT_ENCODER).exists():
        return set()
    # An adapter's name lies inside its keys, and its wrappers stand before them.
    layers = {_layer_of(key) for each in configs for key in read_weights(each.parent)}
    return {name for name in names if not any(layer in name for layer in layers)}


def _layer_of(key: str) -> str:
    """Cut an adapter's saved key down to what each of the model's names for it contains."""
    key = key.rpartition(PART_SEPARATOR)[2]
    return re.sub(r'^base_model\.model\.|\.(weight|bias)$', '', key)


def is_prompted(model: nn.Module) -> bool:
    """Tell whether a model is PEFT's for prompt learning."""
    return hasattr(model, 'prompt_encoder') and hasattr(model, 'peft_config')
