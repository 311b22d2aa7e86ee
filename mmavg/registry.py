"""The `mmavg` scope. MMEngine imports this module when a config names a type `mmavg.X`."""

from mmavg.integrations.mmengine.registry import HOOKS, METHODS, PARAM_SCHEDULERS

__all__ = ['HOOKS', 'METHODS', 'PARAM_SCHEDULERS']
