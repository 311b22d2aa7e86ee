"""The `mmavg` scope. MMEngine imports this module when a config names a type `mmavg.X`.

Examples:
    >>> @mmavg.registry.METHODS.register_module(force=True)
    ... class Halving(mmavg.Method):
    ...     def weight(self, n_averaged):
    ...         return 0.5
    >>> mmavg.registry.METHODS.build(dict(type='Halving')).weight(3)
    0.5
"""

from mmavg.integrations.mmengine.registry import HOOKS, METHODS, PARAM_SCHEDULERS

__all__ = ['HOOKS', 'METHODS', 'PARAM_SCHEDULERS']
