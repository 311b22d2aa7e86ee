"""The manual's examples, run as they are written."""

import logging
import re
import shlex
from contextlib import contextmanager
from unittest import mock

import mmavg
from support import ROOT, commands
from support.plain import Net, batches, loss_of, sgd


def blocks(page, language):
    return re.findall(rf'```{language}\n(.*?)```', (ROOT / page).read_text(encoding='utf-8'), re.S)


def type_in(script):
    """Run each line, which must be one of mmavg's commands, in this process. None may warn."""
    for line in script.splitlines():
        program, *arguments = shlex.split(
            re.sub(r'^python tools/(\w+)\.py', r'mmavg \1', line), comments=True
        )
        assert program == 'mmavg', line
        with our_warnings() as warnings:
            commands.mmavg(*arguments)
        assert warnings == [], line


@contextmanager
def our_warnings():
    """Collect what mmavg's own code logs as a warning or as an error, through any logger."""
    found, handle = [], logging.Logger.handle

    def note(logger, record):
        if record.levelno >= logging.WARNING and record.pathname.startswith(str(ROOT / 'mmavg')):
            found.append(record.getMessage())
        handle(logger, record)

    with mock.patch.object(logging.Logger, 'handle', note):
        yield found


def executed(example, **names):
    """The names after an example that may use those of a plain loop."""
    net = Net()
    optimizer = sgd(net)

    def train_step(model, batch):
        optimizer.zero_grad()
        model.train()(**batch).mean().backward()
        optimizer.step()

    loop = dict(model=net, optimizer=optimizer, loader=batches('train'), train_step=train_step)
    loop.update(mmavg=mmavg, epochs=3, evaluate=lambda model: {'loss': loss_of(model)})
    exec(example, names := {**loop, **names})
    return names
