"""Named tensors packed into a few flat blocks, so that an update is a few batched kernels."""

from __future__ import annotations

from collections import defaultdict
from typing import AbstractSet, Any, Callable, Iterator, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from mmavg.averaging.flat import concatenate, empty, joiner, lerp_all, transfer

_CPU = torch.device('cpu')
# Bounds the scratch memory of a transfer or a cast.
_BLOCK_ELEMENTS = 1 << 22
# On a CPU, gathering tensors below this size costs less than one kernel call for each.
_SMALL_ELEMENTS = 1 << 14


class _Spec(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    averaged: bool
    tied_to: str


class _Kind(NamedTuple):
    """What the tensors of one block have in common."""

    source_device: torch.device
    source_dtype: torch.dtype
    device: torch.device
    dtype: torch.dtype
    averaged: bool
    small: bool


def is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _dense_stride(tensor: Tensor) -> tuple[int, ...]:
    if tensor.is_contiguous():
        return tensor.stride()
    return torch.empty_like(tensor, device='meta').stride()


def _in_memory_order(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,))


class Block:
    def __init__(self, kind: _Kind, specs: dict[str, _Spec]) -> None:
        self.kind = kind
        self.specs = specs
        self.sizes = [spec.shape.numel() for spec in specs.values()]
        self.flat = empty(sum(self.sizes), kind.dtype, kind.device)
        self.parts = list(self.flat.split(self.sizes))
        self.sources: list[Tensor] = []
        self._join: Callable[[], Tensor] | None = None
        self.is_alike = (kind.source_device, kind.source_dtype) == (kind.device, kind.dtype)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        parts = zip(self.specs.items(), flat.split(self.sizes))
        # `.data` gives each view a version counter of its own, which autograd needs.
        return {name: part.as_strided(s.shape, s.stride).data for (name, s), part in parts}

    def flatten(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        """1-D views in this block's element order; copies where a tensor is laid out otherwise."""
        flattened = []
        for name, spec in self.specs.items():
            tensor = tensors[name].detach()
            if tensor.stride() != spec.stride:
                tensor = tensor.new_empty_strided(spec.shape, spec.stride).copy_(tensor)
            flattened.append(_in_memory_order(tensor))
        return flattened

    def gather(self, parts: list[Tensor]) -> Tensor:
        flat = parts[0] if len(parts) == 1 else concatenate(parts)
        return transfer(flat, self.kind.device).to(self.kind.dtype)

    def bind(self, sources: list[Tensor]) -> None:
        self.sources = sources
        self._join = joiner(sources) if sources and self.kind.small else None

    def current(self) -> Tensor:
        """The sources as one flat tensor, on this block's device and in its dtype."""
        parts = self.sources if self._join is None else [self._join()]
        return parts[0] if self.is_alike and len(parts) == 1 else self.gather(parts)

    def pull(self) -> None:
        if self.is_alike and not self.kind.small:
            torch.cat(self.sources, out=self.flat)
        else:
            self.flat.copy_(self.current())

    def push(self, flat: Tensor, parts: list[Tensor]) -> None:
        flat = transfer(flat.to(self.kind.source_dtype), self.kind.source_device)
        torch._foreach_copy_(parts, flat.split(self.sizes))


class Store:
    """A copy of some named tensors, and batched operations with the tensors that it is bound to.

    Floats narrower than float32 are widened: a bfloat16 average would round small steps to zero.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        self.device = device
        self.tensors: dict[str, Tensor] = {}
        self.blocks: list[Block] = []
        self.averaged_blocks: list[Block] = []
        self.binding_is_live = True
        self._layout: tuple[Any, dict[str, _Spec]] = (None, {})
        self._bound: Mapping[str, Tensor] = {}
        self._copied_blocks: list[Block] = []
        self._gathered_blocks: list[Block] = []
        self._direct: list[tuple[list[Tensor], list[Tensor]]] = []

    def bind(self, sources: Mapping[str, Tensor], copied: AbstractSet[str]) -> None:
        """Read from `sources` from now on. Those that are new, or have a new shape, are copied."""
        first_names: dict[int, str] = {}
        specs = {
            name: _Spec(
                tensor.shape,
                _dense_stride(tensor),
                tensor.dtype,
                tensor.device,
                is_float(tensor) and name not in copied,
                first_names.setdefault(id(tensor), name),
            )
            for name, tensor in sources.items()
        }
        if (self.device, specs) != self._layout:
            self._lay_out(specs, sources)
        self._bound = sources
        # A tensor with gaps has no flat view, so it has to be bound anew for each update.
        self.binding_is_live = all(sources[name].stride() == s.stride for name, s in specs.items())
        direct: dict[_Kind, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        self._gathered_blocks = []
        for block in self.blocks:
            block.bind(block.flatten(sources))
        for block in self.averaged_blocks:
            if block.is_alike and not block.kind.small:
                direct[block.kind][0].extend(block.parts)
                direct[block.kind][1].extend(block.sources)
            else:
                self._gathered_blocks.append(block)
        self._direct = list(direct.values())

    def release(self) -> None:
        """Let go of the sources until the next `bind`."""
        self._bound, self._direct = {}, []
        for block in self.blocks:
            block.bind([])

    def _lay_out(self, specs: dict[str, _Spec], sources: Mapping[str, Tensor]) -> None:
        kinds: dict[_Kind, list[str]] = defaultdict(list)
        for name, spec in specs.items():
            if spec.tied_to == name:
                narrow = spec.dtype.is_floating_point and spec.dtype != torch.float64
                dtype = torch.float32 if narrow else spec.dtype
                small = spec.device == _CPU and spec.shape.numel() < _SMALL_ELEMENTS
                device = self.device or spec.device
                kinds[_Kind(spec.device, spec.dtype, device, dtype, spec.averaged, small)] += [name]
        blocks = [
            Block(kind, {name: specs[name] for name in chunk})
            for kind, names in kinds.items()
            for chunk in _chunks(names, specs)
        ]
        views = {name: view for block in blocks for name, view in block.views(block.flat).items()}
        for name, view in views.items():
            kept = self.tensors.get(name)
            view.copy_(sources[name].detach() if kept is None or kept.shape != view.shape else kept)
        self.tensors = {name: views[spec.tied_to] for name, spec in specs.items()}
        self.blocks = blocks
        self.averaged_blocks = [block for block in blocks if block.kind.averaged]
        self._copied_blocks = [block for block in blocks if not block.kind.averaged]
        self._layout = (self.device, specs)

    def is_averaged(self, name: str) -> bool:
        specs = self._layout[1]
        return specs[specs[name].tied_to].averaged

    def pull_averaged(self) -> None:
        for block in self.averaged_blocks:
            block.pull()

    def pull_copied(self) -> None:
        for block in self._copied_blocks:
            block.pull()

    def lerp(self, weight: float) -> None:
        for averages, sources in self._direct:
            lerp_all(averages, sources, weight)
        for block in self._gathered_blocks:
            block.flat.lerp_(block.current(), weight)

    def pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each averaged tensor, with its source on the same device and in the same dtype."""
        for block in self.averaged_blocks:
            current = block.views(block.current())
            yield from ((self.tensors[name], tensor) for name, tensor in current.items())

    def sources_on_host(self) -> dict[str, Tensor]:
        """A copy of the averaged sources, widened, in pageable host memory."""
        views = {}
        for block in self.averaged_blocks:
            flat = concatenate(block.sources)
            flat = transfer(flat, _CPU).to(block.kind.dtype, copy=flat.is_cuda)
            views.update(block.views(flat))
        return {n: views[s.tied_to] for n, s in self._layout[1].items() if s.tied_to in views}

    def back_up_sources(self) -> list[Tensor]:
        """The sources' exact bits, one flat tensor per block, on the store's device."""
        return [transfer(concatenate(block.sources), block.kind.device) for block in self.blocks]

    def push(self, flats: Sequence[Tensor] | None = None) -> None:
        """Write the stored values, or a back-up, into the sources."""
        for block, flat in zip(self.blocks, flats or [block.flat for block in self.blocks]):
            block.push(flat, block.sources)
            if not self.binding_is_live:
                for (name, spec), part in zip(block.specs.items(), block.sources):
                    _write_strided(self._bound[name], part.as_strided(spec.shape, spec.stride))


def _write_strided(target: Tensor, value: Tensor) -> None:
    # An expanded dimension is one element in memory, which copy_ refuses to write repeatedly.
    index = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in target.stride())
    target.detach()[index].copy_(value[index])


def _chunks(names: list[str], specs: Mapping[str, _Spec]) -> Iterator[list[str]]:
    chunk: list[str] = []
    size = 0
    # Odd sizes go last, which keeps the other tensors aligned for vector loads without padding.
    for name in sorted(names, key=lambda name: specs[name].shape.numel() % 16 != 0):
        elements = specs[name].shape.numel()
        if chunk and size + elements > _BLOCK_ELEMENTS:
            yield chunk
            chunk, size = [], 0
        chunk.append(name)
        size += elements
    yield chunk
