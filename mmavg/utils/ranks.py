"""Keeping the ranks of a distributed run in step. With one process these do nothing extra."""

from __future__ import annotations

import gc
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import Any, Callable, ContextManager, Iterator, TypeVar

import torch
import torch.distributed as dist

from mmavg.utils.errors import one_line

T = TypeVar('T')
Function = TypeVar('Function', bound=Callable[..., Any])
_gpus: list[torch.device] = []  # At most one: a process talks to the others through one GPU.


def collective(function: Function) -> Function:
    """Mark a function that every rank must call, at the same point. One alone would hang."""
    function.is_collective = True  # type: ignore[attr-defined]
    return function


def talk_through(tensor: torch.Tensor | None) -> None:
    """Send objects to other ranks through this tensor's GPU, if it is on one.

    NCCL sends objects from the current GPU, which is the first unless a program has set it.
    """
    _gpus[:] = [tensor.device] if tensor is not None and tensor.is_cuda else []


def _on_own_gpu() -> ContextManager[object]:
    return torch.cuda.device(_gpus[0]) if _gpus else nullcontext()


def world_size() -> int:
    """Count the processes of the run."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    """Return this process's number in the run."""
    return dist.get_rank() if world_size() > 1 else 0


def is_rank_zero() -> bool:
    """Tell whether this is the process that writes."""
    return rank() == 0


@contextmanager
def ending_the_process_group() -> Iterator[None]:
    """End a process group that the block starts, together with its threads.

    A gloo thread takes the GIL to free a collective's tensors. If Python is exiting by then, the
    process aborts. The threads end only when nothing refers to the group any more.
    """
    is_ours = dist.is_available() and not dist.is_initialized()
    if is_ours:  # Imported later, its default arguments would refer to the group for good.
        import_module('torch.distributed.nn')
    yield
    if is_ours and dist.is_initialized():
        dist.destroy_process_group()
        gc.collect()


def on_rank_zero(action: Callable[[], T]) -> T:
    """Run `action` on rank 0, and give every rank its result or its error, so that none hangs."""
    if world_size() == 1:
        return action()
    outcome: list[Any] = [None, None]
    if is_rank_zero():
        try:
            outcome[0] = action()
        except Exception as error:
            outcome[1] = error
    shared = list(outcome)
    with _on_own_gpu():
        dist.broadcast_object_list(shared)
    result, failure = outcome if is_rank_zero() else shared
    if failure is not None:
        raise failure
    return result


def from_all_ranks(value: T) -> list[T]:
    """Give every rank the list of all ranks' values."""
    values = [value] * world_size()
    if len(values) > 1:
        with _on_own_gpu():
            dist.all_gather_object(values, value)
    return values


def first_of_any_rank(finding: str | None) -> str | None:
    """Give every rank the first finding that any rank has, if one has."""
    return next(filter(None, from_all_ranks(finding)), None)


class OtherRankError(RuntimeError):
    """The step failed on another rank."""


def stop_if_another_rank_failed() -> None:
    """Raise on the healthy ranks of a `failing_together` block if another has failed."""
    if failure := first_of_any_rank(None):
        raise OtherRankError(failure)


@contextmanager
def failing_together() -> Iterator[None]:
    """Raise on all ranks if the block raises on one. It may hold no other collective call."""
    try:
        yield
    except OtherRankError:
        raise
    except Exception as error:
        first_of_any_rank(one_line(error))
        raise
    stop_if_another_rank_failed()
