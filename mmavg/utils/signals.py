"""Holding signals back, so that no handler meets a model with other weights in it."""

from __future__ import annotations

import os
import signal
import threading
from contextlib import contextmanager
from types import FrameType
from typing import Iterator

# What users and job schedulers send to stop a training or to have it saved. Timers must go on.
_NAMES = ('SIGTERM', 'SIGINT', 'SIGHUP', 'SIGQUIT', 'SIGUSR1', 'SIGUSR2', 'SIGXCPU', 'SIGURG')
_HELD = [each for each in signal.Signals if each.name in _NAMES]


@contextmanager
def signals_held() -> Iterator[None]:
    """Delay the handlers of signals to the end of the block.

    Ctrl-C acts at once, since its exception restores the model.
    """
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {
        int(number): handler
        for number in _HELD
        if is_main and callable(handler := signal.getsignal(number))
        if handler is not signal.default_int_handler
    }
    pending: list[int] = []
    process = os.getpid()

    def hold(number: int, frame: FrameType | None) -> None:
        if os.getpid() == process:
            pending.append(number)
        else:  # A worker that was forked meanwhile.
            handlers[number](number, frame)

    for number in handlers:
        signal.signal(number, hold)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in dict.fromkeys(pending):
            signal.raise_signal(number)
