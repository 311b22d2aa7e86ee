"""The dicts in which a module keeps its parts. Can go when torch reports changes to them."""

from __future__ import annotations

import sys
from collections import OrderedDict
from contextlib import nullcontext
from typing import Any, Callable, ContextManager, Iterator, Mapping, NamedTuple

import torch
from torch import Tensor, nn

# Where torch.compile, FSDP and activation checkpointing keep the module that they wrap.
_WRAPPED = ('_orig_mod', '_fsdp_wrapped_module', '_checkpoint_wrapped_module')
# What `preserved` need not look into: parameters, buffers, submodules and hooks.
INTERNAL_ATTRIBUTES = frozenset(vars(nn.Module()))


class Parts(NamedTuple):
    """The dicts in which a module keeps its parts. They are its own, not copies."""

    children: dict[str, nn.Module | None]
    parameters: Mapping[str, Tensor | None]
    buffers: dict[str, Tensor | None]
    non_persistent: set[str]


def parts_of(module: nn.Module) -> Parts:
    """Return the dicts with a module's children, parameters and buffers."""
    return Parts(
        module._modules, module._parameters, module._buffers, module._non_persistent_buffers_set
    )


def unwrap(module: nn.Module) -> nn.Module:
    """Return the module inside any wrappers."""
    is_an_engine = type(module).__name__ == 'DeepSpeedEngine'
    if is_an_engine or isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return unwrap(module.module)  # type: ignore[arg-type]
    inner = next((module._modules[name] for name in _WRAPPED if name in module._modules), None)
    return module if inner is None else unwrap(inner)


def walk(module: nn.Module, prefix: str = '') -> Iterator[tuple[str, nn.Module]]:
    """Yield every module under each of its names, as (key prefix, module), without wrappers."""
    module = unwrap(module)
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from walk(child, f'{prefix}{name}.')


def without_wrappers(key: str) -> str:
    """Return a state dict's key as the uncompiled model has it."""
    return '.'.join(part for part in key.split('.') if part not in _WRAPPED)


def uncompiled() -> ContextManager[object]:
    """Run compiled code as it was written, from torch 2.6 on. That spares a recompilation."""
    can_choose = 'torch._dynamo' in sys.modules and hasattr(torch.compiler, 'set_stance')
    return torch.compiler.set_stance('force_eager') if can_choose else nullcontext()


def is_compiled(model: nn.Module) -> bool:
    """Tell whether `torch.compile`, `module.compile()` or Lightning has compiled any part."""
    marks = ('_orig_mod', '_compiled_call_impl', '_compiler_ctx')
    return any(
        vars(module).get(mark) or mark in module._modules
        for module in model.modules()
        for mark in marks
    )


def is_lazy(tensor: Tensor) -> bool:
    """Tell whether it is of a lazy layer that has not run yet."""
    # To torch 2.1, each parameter of a tensor subclass is an instance of UninitializedParameter.
    return isinstance(tensor, nn.parameter.UninitializedTensorMixin)  # type: ignore[attr-defined]


def is_instance_norm(module: nn.Module) -> bool:
    """Tell whether a module is one of torch's InstanceNorm layers."""
    return isinstance(module, nn.modules.instancenorm._InstanceNorm)


def versions_of(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Return the layers' versions, by which they upgrade old weights on loading."""
    return getattr(state_dict, '_metadata', {})


def with_versions(weights: Mapping[str, Any], versions: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a state dict, and attach the layers' versions to it."""
    state_dict: Any = OrderedDict(weights)
    state_dict._metadata = OrderedDict(versions)
    return state_dict


def renamed(state_dict: Mapping[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    """Copy a state dict and its layers' versions under new keys."""
    tensors, versions = (
        {rename(str(key)): value for key, value in each.items()}
        for each in (state_dict, versions_of(state_dict))
    )
    return with_versions(tensors, versions)
