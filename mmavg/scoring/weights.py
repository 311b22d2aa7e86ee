"""The things that a `Scorer` can put into a model. An `AveragedModel` is one too."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping, Protocol, Sequence

from torch import Tensor, nn

from mmavg.averaging.live import LiveTensors, overwrite, put
from mmavg.averaging.model import AveragedModel
from mmavg.averaging.profiles import mixed
from mmavg.averaging.store import is_float
from mmavg.checkpoint.format import StateDict
from mmavg.compat.modules import unwrap
from mmavg.errors import InputError, describe_mismatch


class Weights(Protocol):
    def copy_to(self, model: nn.Module) -> None: ...


@dataclass(frozen=True)
class Saved:
    """A file's weights."""

    state_dict: StateDict
    source: object

    def copy_to(self, model: nn.Module) -> None:
        try:
            unwrap(model).load_state_dict(self.state_dict)
        except RuntimeError as error:
            raise InputError(
                f"{self.source} does not fit the config's model: {describe_mismatch(error)} "
                'Give the config that it was trained with.'
            ) from None


@dataclass(frozen=True)
class Overlay:
    """`tensors` on top of `base`, or of what the model holds."""

    tensors: Mapping[str, Tensor]
    base: Weights | None = None

    def copy_to(self, model: nn.Module) -> None:
        if self.base is not None:
            self.base.copy_to(model)
        put(model, self.tensors)


@dataclass(frozen=True)
class Mix:
    """A weighted sum of averages, made tensor by tensor so that it takes no copy of its own."""

    terms: Sequence[tuple[AveragedModel, float]]

    def copy_to(self, model: nn.Module) -> None:
        ordered = sorted(self.terms, key=lambda term: -term[1])
        stored = [(average.tensors_for(model), weight) for average, weight in ordered]
        for name, target in LiveTensors(model).tensors.items():
            terms = [(tensors[name], weight) for tensors, weight in stored]
            overwrite(target, mixed(name, terms) if is_float(target) else terms[0][0])
