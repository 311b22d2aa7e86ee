"""Times one call for each line of its input, with whichever mmavg it can import. See release.py."""

from __future__ import annotations

import logging
import sys
import time
from contextlib import redirect_stdout

import torch
from torchvision.models import resnet18

import mmavg


def main(device: str, work_dir: str) -> None:
    """Answer 'update', 'best' or 'not best' with the seconds that such a call takes."""
    logging.getLogger('mmavg.training').setLevel(logging.WARNING)
    wait = torch.cuda.synchronize if device == 'cuda' else lambda: None
    answers, scores = sys.stdout, {'accuracy': 0.0}
    with redirect_stdout(sys.stderr):
        averager = mmavg.Averager(
            resnet18().to(device), lambda _: scores, work_dir, method=mmavg.Exponential(0.01)
        )
        for count, line in enumerate(sys.stdin):
            case = line.strip()
            if case != 'update':
                averager.step()
                scores['accuracy'] = count if case == 'best' else 0
            wait()
            start = time.perf_counter()
            if case == 'update':
                averager.step()
            else:
                averager.validate()
            wait()
            print(time.perf_counter() - start, file=answers, flush=True)
        averager.close()


if __name__ == '__main__':
    main(*sys.argv[1:])
