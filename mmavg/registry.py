"""The `mmavg` scope. MMEngine imports this module when a config names a type `mmavg.X`."""

from mmengine import registry

HOOKS = registry.Registry('hook', parent=registry.HOOKS, scope='mmavg', locations=['mmavg.hooks'])
PARAM_SCHEDULERS = registry.Registry(
    'parameter scheduler',
    parent=registry.PARAM_SCHEDULERS,
    scope='mmavg',
    locations=['mmavg.schedules'],
)
