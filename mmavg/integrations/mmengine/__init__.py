"""MMEngine and its toolboxes: the hooks, the schedules, and building a runner from a config."""

from importlib.util import find_spec

from mmavg.utils.errors import install_hint

# Three distributions provide mmengine, so setup.py requires none, and it may be missing.
if find_spec('mmengine') is None:
    raise ImportError(install_hint('mmengine', 'This part of mmavg'))
