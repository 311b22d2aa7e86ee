"""Keeping the ranks of a distributed run in step. With one process these do nothing extra."""

from __future__ import annotations

from typing import Any, Callable, Iterable, TypeVar

from mmengine import dist
from torch import Tensor

T = TypeVar('T')


def on_rank_zero(action: Callable[[], T]) -> T:
    """Run `action` on rank 0, and give every rank its result or its error, so that none hangs."""
    outcome: list[Any] = [None, None]
    if dist.is_main_process():
        try:
            outcome[0] = action()
        except Exception as error:
            outcome[1] = error
    shared = list(outcome)
    dist.broadcast_object_list(shared)
    result, failure = outcome if dist.is_main_process() else shared
    if failure is not None:
        raise failure
    return result


def first_of_any_rank(finding: str | None) -> str | None:
    return next(filter(None, dist.all_gather_object(finding)), None)


def share_from_rank_zero(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        dist.broadcast(tensor)
