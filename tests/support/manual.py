"""The manual's examples, run as they are written."""

import re
import shlex

import mmavg
from support import ROOT, commands
from support.plain import Net, batches, loss_of, sgd


def blocks(page, language):
    return re.findall(rf'```{language}\n(.*?)```', (ROOT / page).read_text(encoding='utf-8'), re.S)


def type_in(script):
    """Each of its lines must be one of mmavg's commands, which then runs in this process."""
    for line in script.splitlines():
        program, *arguments = shlex.split(
            re.sub(r'^python tools/(\w+)\.py', r'mmavg \1', line), comments=True
        )
        assert program == 'mmavg', line
        commands.mmavg(*arguments)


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
