"""The manual's examples, run as they are written."""

import doctest
import logging
import re
import shlex
from contextlib import contextmanager
from unittest import mock

import torch

import mmavg
from support import ROOT, commands
from support.plain import Net, batches, loss_of, sgd


def blocks(page, language):
    return re.findall(rf'```{language}\n(.*?)```', (ROOT / page).read_text(encoding='utf-8'), re.S)


def type_in(script):
    """Run each line, which must be one of mmavg's commands, in this process. None may warn."""
    for line in script.splitlines():
        if line.startswith('#'):
            continue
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


def _names_of_a_loop():
    net = Net()
    optimizer = sgd(net)

    def train_step(model, batch):
        optimizer.zero_grad()
        model.train()(**batch).mean().backward()
        optimizer.step()

    loop = dict(model=net, optimizer=optimizer, loader=batches('train'), train_step=train_step)
    loop.update(mmavg=mmavg, epochs=3, evaluate=lambda model: {'loss': loss_of(model)})
    return loop


def executed(example, **names):
    """The names after an example that may use those of a plain loop."""
    exec(example, names := {**_names_of_a_loop(), **names})
    return names


def check_docstring(documented, **names):
    """Run the `>>>` examples of a class, a function or a module, which must show some result."""
    names = {**_names_of_a_loop(), 'torch': torch, **names}
    test = doctest.DocTestParser().get_doctest(documented.__doc__, names, 'example', None, 0)
    assert any(example.want for example in test.examples)
    failures = []
    logging.disable(logging.INFO)  # The log goes to the terminal, and is no result.
    try:
        doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test, out=failures.append)
    finally:
        logging.disable(logging.NOTSET)
    assert not failures, ''.join(failures)
