"""Keeping the ranks of a distributed run in step. With one process these do nothing extra."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Callable, Iterator, TypeVar

from mmengine import dist

from mmavg.errors import one_line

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


def on_all_ranks(condition: bool) -> bool:
    return all(dist.all_gather_object(condition))


class OtherRankError(RuntimeError):
    """The step failed on another rank."""


def stop_if_another_rank_failed() -> None:
    """The point at which the healthy ranks of a `failing_together` block hear of a failure."""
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
