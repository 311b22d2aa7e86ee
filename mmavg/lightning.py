"""The callback for Lightning: `Trainer(callbacks=[AutoAverage()])`."""

from mmavg.integrations.lightning.callback import AutoAverage

__all__ = ['AutoAverage']
