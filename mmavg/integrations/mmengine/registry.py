"""The registries of the `mmavg` scope."""

from mmengine import registry

from mmavg.averaging.methods import Exponential, Power, Uniform
from mmavg.averaging.window import Window

HOOKS = registry.Registry(
    'hook', parent=registry.HOOKS, scope='mmavg', locations=['mmavg.integrations.mmengine.hooks']
)
PARAM_SCHEDULERS = registry.Registry(
    'parameter scheduler',
    parent=registry.PARAM_SCHEDULERS,
    scope='mmavg',
    locations=['mmavg.integrations.mmengine.schedules'],
)
METHODS = registry.Registry('averaging method', scope='mmavg', locations=['mmavg.averaging'])
for _method in (Uniform, Exponential, Power, Window):
    METHODS.register_module(module=_method)
