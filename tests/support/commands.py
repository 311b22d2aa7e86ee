"""Running mmavg's commands as a user does."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

from mmavg.cli import main
from support import ROOT

ON_THE_CPU = dict(
    OMP_NUM_THREADS='1', CUDA_VISIBLE_DEVICES='', GLOO_SOCKET_IFNAME='lo', MASTER_ADDR='127.0.0.1'
)


def on_the_gpus(count):
    """The variables that let a process see the GPUs that this one has."""
    every = ','.join(map(str, range(count)))
    return dict(CUDA_VISIBLE_DEVICES=os.environ.get('CUDA_VISIBLE_DEVICES', every))


def mmavg(*arguments):
    assert main(list(map(str, arguments))) == 0


def error_of(capsys, *arguments):
    """The one line with which a command fails."""
    capsys.readouterr()
    assert main(list(map(str, arguments))) == 1
    (line,) = capsys.readouterr().err.splitlines()
    return line


def printed(capsys, *arguments):
    capsys.readouterr()
    mmavg(*arguments)
    captured = capsys.readouterr()
    return captured.out + captured.err


def as_json(capsys, *arguments):
    capsys.readouterr()
    mmavg(*arguments, '--json')
    return json.loads(capsys.readouterr().out)


def saved(cfg, path):
    cfg = cfg.copy()
    cfg.custom_imports = dict(imports=['support.toy', 'support.probe'])
    path.write_text(''.join(f'{key} = {value!r}\n' for key, value in cfg.to_dict().items()))
    return path


def free_port():
    with socket.socket() as listener:
        listener.bind(('127.0.0.1', 0))
        return str(listener.getsockname()[1])


def start(*command, **variables):
    """A process on the CPU and on loopback, in which `python` is this interpreter."""
    paths = [ROOT, ROOT / 'tests', ROOT / 'tests/support/at_exit']
    paths += filter(None, [os.environ.get('PYTHONPATH')])
    environment = {
        **os.environ,
        'PATH': f'{Path(sys.executable).parent}{os.pathsep}{os.environ["PATH"]}',
        'PYTHONPATH': os.pathsep.join(map(str, paths)),
        **ON_THE_CPU,
        'PORT': free_port(),
        'PYTHONFAULTHANDLER': '1',  # A crash in native code would leave no stack.
        **variables,
    }
    return subprocess.Popen(
        list(map(str, command)),
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def finish(process, succeeds=True):
    try:
        output, _ = process.communicate(timeout=420)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGTERM)
        raise
    return checked(output, process.returncode, succeeds)


def checked(output, status, succeeds):
    assert status is not None and (status == 0) == succeeds, output[-20000:]
    assert 'Still running at the exit' not in output, output[-1000:]
    return output


def run(*command, succeeds=True, **variables):
    return finish(start(*command, **variables), succeeds)
