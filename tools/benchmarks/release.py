"""This tree beside an earlier commit: an update, and a validation whose passes cost nothing.

Each version has a process of its own, and the two take turns at every single call, so that a
machine whose speed drifts slows both alike. It needs the repository's git history.
"""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from mmavg.utils.text import format_table

RELEASE = '97ddcbb'  # Version 0.2.0.
ROOT = Path(__file__).resolve().parents[2]
CALLS = {'update': 300, 'best': 30, 'not best': 30}
TITLES = {
    'update': 'An update',
    'best': 'A validation that is the best so far',
    'not best': 'A validation that is not',
}


def _start(tree: Path, device: str, work_dir: Path) -> Any:
    """Start the process that times the mmavg in `tree`."""
    script = Path(__file__).with_name('release_timer.py')
    return subprocess.Popen(
        [sys.executable, str(script), device, str(work_dir)],
        env={**os.environ, 'PYTHONPATH': str(tree)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def _milliseconds(timer: Any, case: str) -> float:
    print(case, file=timer.stdin, flush=True)
    return 1000 * float(timer.stdout.readline())


def measure(device: str) -> str:
    """Time both versions on a ResNet-18, and tabulate their medians."""
    rows = []
    with TemporaryDirectory() as name:
        folder = Path(name)
        archive = subprocess.check_output(['git', 'archive', RELEASE, 'mmavg'], cwd=ROOT)
        subprocess.run(['tar', '-x'], input=archive, cwd=folder, check=True)
        earlier = _start(folder, device, folder / 'earlier')
        present = _start(ROOT, device, folder / 'present')
        with earlier, present:
            for case, calls in CALLS.items():
                pairs = [
                    (_milliseconds(earlier, case), _milliseconds(present, case))
                    for _ in range(calls)
                ]
                before, now = map(median, zip(*pairs))
                rows.append([TITLES[case], f'{before:.1f}', f'{now:.1f}', f'{now / before:.2f}'])
    return format_table(['Milliseconds', RELEASE, 'This tree', 'Ratio'], rows)
