"""Processes from a fork server, since starting an interpreter takes longer than a toy run."""

import atexit
import faulthandler
import gc
import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

import torch

from support import ROOT
from support.commands import ON_THE_CPU, checked, free_port

PROCESSES = multiprocessing.get_context('forkserver')
PROCESSES.set_forkserver_preload(
    [
        'torchvision',
        'torch._dynamo',
        'matplotlib.figure',
        'matplotlib.backends.backend_agg',
        'mmavg.integrations.mmengine.hooks',
        'mmengine._strategy',
        'pytest',
    ]
)


def _run_script(command, variables, log):
    gc.freeze()  # A collection would copy the server's memory.
    os.environ.update(variables)
    torch.set_num_threads(1)
    with open(log, 'w') as stream:
        for number in (1, 2):
            os.dup2(stream.fileno(), number)
    faulthandler.enable()
    runpy.run_path(str(ROOT / 'tests/support/at_exit/sitecustomize.py'))
    sys.argv = command
    try:
        runpy.run_path(command[0], run_name='__main__')
    finally:
        atexit._run_exitfuncs()  # A forked process ends without them.


def forked(*command, each=({},), succeeds=True):
    """The output of a script, from one process for each set of variables. All run at once."""
    with tempfile.TemporaryDirectory() as folder:
        jobs = {Path(folder, str(n)): {**ON_THE_CPU, **own} for n, own in enumerate(each)}
        processes = [
            PROCESSES.Process(target=_run_script, args=(list(map(str, command)), variables, log))
            for log, variables in jobs.items()
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join(200)
            process.kill()
        return [checked(log.read_text(), p.exitcode, succeeds) for log, p in zip(jobs, processes)]


def on_two_ranks(*command, succeeds=True):
    """With torchrun's variables. Unlike under torchrun, no rank is killed when the other fails."""
    job = dict(WORLD_SIZE='2', MASTER_PORT=free_port(), TORCHELASTIC_RUN_ID='test')
    ranks = [dict(job, RANK=rank, LOCAL_RANK=rank, LOCAL_WORLD_SIZE='2') for rank in '01']
    return forked(*command, each=ranks, succeeds=succeeds)
