"""The peak of a process's anonymous memory, which leaves out the pages of mapped files."""

from __future__ import annotations

import re
import threading
from pathlib import Path
from typing import Callable


def in_use() -> int:
    return 1024 * int(re.findall(r'RssAnon:\s*(\d+)', Path('/proc/self/status').read_text())[0])


def peak_of(action: Callable[[], object]) -> int:
    """In bytes above those at the start. The system keeps no such peak, so a thread looks."""
    readings, done = [in_use()], threading.Event()

    def watch() -> None:
        while not done.wait(0.003):
            readings.append(in_use())

    (watcher := threading.Thread(target=watch)).start()
    try:
        action()
    finally:
        done.set()
        watcher.join()
    return max(readings) - readings[0]
