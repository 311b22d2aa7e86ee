"""Named tensors packed into a few flat blocks, so that an update is a few batched kernels."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import AbstractSet, Iterator, Mapping, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor

from mmavg.utils.kernels import flatten_all, lerp_all

_CPU = torch.device('cpu')
_CACHE_LINE = 64
# Bounds the scratch memory of a transfer or a cast.
_BLOCK_ELEMENTS = 1 << 22
# Joining tensors up to this size costs less than updating them one by one.
_SMALL_ELEMENTS = 512
# Below this share, float32 rounds away a weight's distance of a thousandth from its average.
_SMALLEST_PLAIN_SHARE = 2**-14
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_EXPONENT_BITS = 0x7F800000


class BlockKind(NamedTuple):
    """What the tensors of one block have in common."""

    source_device: torch.device
    source_dtype: torch.dtype
    device: torch.device
    dtype: torch.dtype
    averaged: bool
    guarded: bool  # A value that is not finite is left out.
    small: bool

    @property
    def is_direct(self) -> bool:
        """Whether the sources are read where they lie, rather than gathered first."""
        alike = (self.source_device, self.source_dtype) == (self.device, self.dtype)
        return alike and self.averaged and not self.guarded and not self.small


class _Spec(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    kind: BlockKind
    tied_to: str


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    """Widen a dtype to float32 if it is narrower."""
    return torch.promote_types(dtype, torch.float32)


def is_float(tensor: Tensor) -> bool:
    """Tell whether a tensor has real or complex floating-point values."""
    return tensor.is_floating_point() or tensor.is_complex()


def empty(elements: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocate a flat tensor, which on the CPU is aligned and may get huge pages."""
    if device.type != 'cpu' or elements == 0:
        return torch.empty(elements, dtype=dtype, device=device)
    # numpy asks Linux for huge pages and torch does not. They save page faults and TLB misses.
    raw = np.empty(elements * dtype.itemsize + _CACHE_LINE, np.uint8)
    offset = -torch.from_numpy(raw).data_ptr() % _CACHE_LINE
    return torch.frombuffer(raw, dtype=dtype, count=elements, offset=offset)


def concatenate(parts: list[Tensor]) -> Tensor:
    """Join flat tensors in such memory."""
    return torch.cat(
        parts, out=empty(sum(map(Tensor.numel, parts)), parts[0].dtype, parts[0].device)
    )


def transfer(flat: Tensor, device: torch.device) -> Tensor:
    """Move a flat tensor, through pinned memory between a GPU and the host."""
    if flat.is_cuda and device.type == 'cpu':
        return torch.empty(flat.shape, dtype=flat.dtype, pin_memory=True).copy_(flat)
    if flat.device.type == 'cpu' and device.type == 'cuda':
        return flat.pin_memory().to(device, non_blocking=True)
    return flat.to(device)


def _layout(tensors: list[Tensor]) -> list[object]:
    """List each tensor's distance in memory from the first, with its strides and dtype."""
    start = tensors[0].data_ptr()
    return [(each.data_ptr() - start, each.stride(), each.dtype) for each in tensors]


class Block:
    """Tensors of one kind that lie side by side in one flat tensor."""

    def __init__(self, kind: BlockKind, specs: dict[str, _Spec]) -> None:
        self.kind = kind
        self.specs = specs
        self.sizes = [spec.shape.numel() for spec in specs.values()]
        self.flat = empty(sum(self.sizes), kind.dtype, kind.device)
        self.tensors = self.views(self.flat)
        self.bind([])

    def bind(self, sources: list[Tensor]) -> None:
        """Read from these tensors from now on."""
        self.sources = sources
        self._viewed = [source for source in sources if source.dim() != 1]
        self._vectors: list[Tensor] = []
        self._addresses: list[int] | None = None

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """Cut a flat tensor of this block's layout into its named tensors."""
        parts = zip(self.specs.items(), flat.split(self.sizes))
        # `.data` gives each view a version counter of its own, which autograd needs.
        return {name: part.as_strided(s.shape, s.stride).data for (name, s), part in parts}

    def flatten(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        """Flatten tensors in this block's element order, as views where they are laid out alike."""
        flattened = []
        for name, spec in self.specs.items():
            tensor = tensors[name].detach()
            if tensor.stride() != spec.stride:
                tensor = tensor.new_empty_strided(spec.shape, spec.stride).copy_(tensor)
            flattened.append(tensor.as_strided((tensor.numel(),), (1,)))
        return flattened

    def as_flat(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """Join tensors in this block's element order, without a copy if `views` has cut them."""
        parts = [tensors[name] for name in self.specs]
        first = parts[0]
        room = first.untyped_storage().nbytes() - first.storage_offset() * first.element_size()
        if room >= self.flat.nbytes and _layout(parts) == _layout(list(self.tensors.values())):
            return first.as_strided(self.flat.shape, (1,))
        return concatenate(self.flatten(tensors))

    def receive(self, flat: Tensor) -> Tensor:
        """Bring a flat tensor to this block's device and dtype."""
        if (flat.device, flat.dtype) == (self.kind.device, self.kind.dtype):
            return flat
        return transfer(flat, self.kind.device).to(self.kind.dtype)

    def gathered(self) -> Tensor:
        """Return the sources as one flat tensor, on this block's device and in its dtype."""
        if self.kind.is_direct:
            return concatenate(self.flatten(dict(zip(self.specs, self.sources))))
        return self.receive(self._joined())

    def needs_guard(self, flat: Tensor) -> bool:
        """Tell whether `flat` may hold a value that is not finite and must be left out."""
        # Only on a CPU can the sum be read without waiting for the device.
        return self.kind.guarded and not (flat.is_cpu and math.isfinite(flat.sum()))

    def current(self) -> Tensor:
        """Gather the sources, with the block's own values in place of those left out."""
        flat = self.gathered()
        return (
            torch.where(flat.abs() < math.inf, flat, self.flat) if self.needs_guard(flat) else flat
        )

    def _joined(self) -> Tensor:
        """Join the sources in one flat tensor, where they lie."""
        if not self.kind.small:
            return flatten_all(self.sources)
        # Making views is slow, so they are kept until `.data =` moves a tensor elsewhere.
        addresses = list(map(Tensor.data_ptr, self._viewed))
        if addresses != self._addresses:
            self._addresses = addresses
            self._vectors = [s if s.dim() == 1 else s.detach().view(-1) for s in self.sources]
        return torch.cat(self._vectors)

    def lerp_dithered(self, share: float, n_averaged: int) -> None:
        """Move towards the sources by steps that may be smaller than float32 can hold.

        Before rounding, each step gets an offset of up to half the spacing of float32 values. The
        offsets are spread evenly over the samples, so that a step of a tenth of that spacing moves
        the average at every tenth sample, instead of never. They depend on `n_averaged` alone.
        """
        step = (self.current() - self.flat).mul_(share)
        if self.flat.dtype == torch.float32:
            offset = (n_averaged * _GOLDEN_RATIO % 1 - 0.5) * torch.finfo(torch.float32).eps
            power_of_two = (self.flat.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
            step.addcmul_(power_of_two, step.sign(), value=offset)  # None where nothing moves.
        self.flat.add_(step)

    def pull(self) -> None:
        """Copy the sources into the block."""
        if self.kind.is_direct:
            for tensor, source in zip(self.tensors.values(), self.sources):
                tensor.copy_(source)
        else:
            self.flat.copy_(self.current())


class Store:
    """A copy of some named tensors, and batched operations with the tensors that it is bound to.

    Floats narrower than float32 are widened: a bfloat16 average would round small steps to zero.
    All operations need `torch.no_grad()`.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        self.device = device
        self.n_averaged = 0  # Its owner sets this before each sample.
        self.tensors: dict[str, Tensor] = {}
        self.blocks: list[Block] = []
        self.averaged_blocks: list[Block] = []
        self._specs: dict[str, _Spec] = {}
        self._direct: list[tuple[list[Tensor], list[Tensor]]] = []

    @torch.no_grad()
    def bind(
        self,
        sources: Mapping[str, Tensor],
        copied: AbstractSet[str],
        guarded: AbstractSet[str] = frozenset(),
    ) -> None:
        """Read from `sources` from now on. Those that are new, or have a new shape, are copied."""
        first_names: dict[int, str] = {}
        specs = {}
        for name, tensor in sources.items():
            kind = self._kind_of(tensor, name in copied, name in guarded)
            # A batched kernel needs its sources' strides. Gathering gives the plain order.
            order = torch.preserve_format if kind.is_direct else torch.contiguous_format
            stride = torch.empty_like(tensor, device='meta', memory_format=order).stride()
            specs[name] = _Spec(
                tensor.shape, stride, kind, first_names.setdefault(id(tensor), name)
            )
        if specs != self._specs:
            self._lay_out(specs, sources)
        direct: dict[BlockKind, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for block in self.blocks:
            block.bind([sources[name] for name in block.specs])
            if block.kind.is_direct:
                direct[block.kind][0].extend(block.tensors.values())
                direct[block.kind][1].extend(block.sources)
        self._direct = list(direct.values())

    def _kind_of(self, tensor: Tensor, copied: bool, guarded: bool) -> BlockKind:
        """Find the kind of block that a tensor belongs in."""
        narrow = tensor.is_floating_point() and tensor.dtype != torch.float64
        return BlockKind(
            tensor.device,
            tensor.dtype,
            self.device or tensor.device,
            torch.float32 if narrow else tensor.dtype,
            averaged=is_float(tensor) and not copied,
            guarded=tensor.is_floating_point() and guarded,
            small=tensor.numel() <= _SMALL_ELEMENTS and tensor.is_contiguous(),
        )

    def release(self) -> None:
        """Let go of the sources until the next `bind`."""
        self._direct = []
        for block in self.blocks:
            block.bind([])

    def _lay_out(self, specs: dict[str, _Spec], sources: Mapping[str, Tensor]) -> None:
        """Pack the tensors into new blocks, and keep the values of those that were held."""
        kinds: dict[BlockKind, list[str]] = defaultdict(list)
        for name, spec in specs.items():
            if spec.tied_to == name:
                kinds[spec.kind].append(name)
        blocks = [
            Block(kind, {name: specs[name] for name in chunk})
            for kind, names in kinds.items()
            for chunk in _chunks(names, specs)
        ]
        views = {name: view for block in blocks for name, view in block.tensors.items()}
        for name, view in views.items():
            kept = self.tensors.get(name)
            view.copy_(sources[name] if kept is None or kept.shape != view.shape else kept)
        self.tensors = {name: views[spec.tied_to] for name, spec in specs.items()}
        self.blocks = blocks
        self.averaged_blocks = [block for block in blocks if block.kind.averaged]
        self._specs = specs

    def is_averaged(self, name: str) -> bool:
        """Tell whether that tensor is averaged, and not copied."""
        return self._specs[self._specs[name].tied_to].kind.averaged

    def pull(self, averaged: bool) -> None:
        """Copy the sources of the averaged tensors, or those of the others."""
        for block in self.blocks:
            if block.kind.averaged == averaged:
                block.pull()

    def lerp(self, share: float) -> None:
        """Move the averaged tensors towards their sources."""
        if 0 < share < _SMALLEST_PLAIN_SHARE:
            for block in self.averaged_blocks:
                block.lerp_dithered(share, self.n_averaged)
            return
        _step_gathered([[block] for block in self.averaged_blocks], [share])
        self.lerp_direct(share)

    def lerp_direct(self, share: float) -> None:
        """Move those averaged tensors towards their sources that need no gathering."""
        for averages, sources in self._direct:
            lerp_all(averages, sources, share)

    def pairs(self) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        """Yield each block's averaged tensors and their sources, alike in device and dtype."""
        for block in self.averaged_blocks:
            yield list(block.tensors.values()), list(block.views(block.current()).values())

    def sources_on_host(self) -> dict[str, Tensor]:
        """Return a copy of the averaged sources, widened, in pageable host memory."""
        views = {}
        for block in self.averaged_blocks:
            flat = block.current()
            if not (flat.is_cpu and block.kind.is_direct):
                flat = transfer(flat, _CPU).clone()
            views.update(block.views(flat))
        return {n: views[s.tied_to] for n, s in self._specs.items() if s.tied_to in views}


def step_together(stores: Sequence[Store], shares: Sequence[float]) -> None:
    """Sample into stores that are bound alike, gathering and transferring each block once."""
    _step_gathered(list(zip(*(store.blocks for store in stores))), shares)
    for store, share in zip(stores, shares):
        store.lerp_direct(share)


def _step_gathered(groups: Sequence[Sequence[Block]], shares: Sequence[float]) -> None:
    """Gather the sources of each group of like blocks once, and sample them into each block."""
    for blocks in groups:
        first = blocks[0]
        if first.kind.is_direct:
            continue
        flat = first.gathered()
        finite = flat.abs() < math.inf if first.needs_guard(flat) else None
        for block, share in zip(blocks, shares):
            sample = flat if finite is None else torch.where(finite, flat, block.flat)
            if first.kind.averaged:
                block.flat.lerp_(sample, share)
            else:
                block.flat.copy_(sample)


def _chunks(names: list[str], specs: Mapping[str, _Spec]) -> Iterator[list[str]]:
    """Split the names into groups that each fill one block."""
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
