"""The callback for Lightning: `Trainer(callbacks=[AutoAverage()])`."""

from mmavg.integrations.lightning import AutoAverage

__all__ = ['AutoAverage']
