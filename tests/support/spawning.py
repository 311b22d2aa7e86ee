"""A fit whose ranks Lightning starts. It prints the best score, and that of the module."""

import sys

from mmavg.lightning import AutoAverage
from support.on_lightning import Module, trainer_in
from support.plain import batches, loss_of

if __name__ == '__main__':
    averaging, module = AutoAverage(load_best_at_end=True), Module()
    trainer = trainer_in(sys.argv[1], averaging, devices=2, strategy=sys.argv[2], max_epochs=2)
    trainer.fit(module, batches('train', 4), batches('val', 4))
    print(averaging.best.score, loss_of(module.net))
