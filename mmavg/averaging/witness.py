"""Seeing which weights a validation really runs on. A model may swap in an EMA of its own."""

from __future__ import annotations

from typing import Dict

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from mmavg.utils.modules import is_compiled, is_lazy
from mmavg.utils.sharding import local

Excerpt = Dict[str, Tensor]
_VALUES = 64  # Of each parameter.


def excerpt_of(model: nn.Module) -> Excerpt:
    """Some values of each parameter that trains. An adapter may merge itself into the others."""
    trained = {n: p for n, p in model.named_parameters() if p.requires_grad and not is_lazy(p)}
    flat = {n: local(p).detach().flatten() for n, p in trained.items() if not p.is_sparse}
    return {name: each[:: len(each) // _VALUES + 1].clone() for name, each in flat.items()}


def first_difference(one: Excerpt, other: Excerpt) -> str | None:
    """The name of a parameter that differs by more than a cast or a rounding explains."""
    for name, ours in one.items():
        theirs = other.get(name)
        if theirs is None or theirs.shape != ours.shape or not len(ours):
            continue
        rounding = 16 * torch.finfo(torch.float32).eps
        if ours.dtype != theirs.dtype:
            rounding = max(torch.finfo(each.dtype).eps for each in (ours, theirs))
        if (ours - theirs.to(ours)).abs().max() > rounding * ours.abs().max():
            return name
    return None


class Witness:
    """Notes the weights with which a model next runs forward.

    Its hook is gone from then on, so the pass runs as without it. A compiled model gets none, since
    it would be compiled anew, and is judged by the weights that it has when the pass ends.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._modules = set(map(id, model.modules()))
        self.given = excerpt_of(model)
        self._seen: Excerpt | None = None
        self._hook = None if is_compiled(model) else register_module_forward_pre_hook(self._note)

    def _note(self, module: nn.Module, inputs: object) -> None:
        if id(module) in self._modules:
            self.stop()

    def stop(self) -> Excerpt:
        if self._hook is not None:
            self._hook.remove()
        if self._seen is None:
            self._seen = excerpt_of(self._model)
        return self._seen
