"""Loading a config and building its runner, as the commands do."""

from __future__ import annotations

import argparse
import copy
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Mapping, Sequence

from mmengine import dist
from mmengine.config import Config, DictAction
from mmengine.logging import print_log
from mmengine.registry import HOOKS, RUNNERS
from mmengine.runner import Runner

from mmavg.checkpoint.config_text import hook_configs, is_averaging_hook, type_name
from mmavg.integrations.mmengine.cpu_distributed import prepare_cpu_ranks
from mmavg.integrations.mmengine.internals import reading_configs
from mmavg.integrations.mmengine.torchvision_ops import use_torchvision_ops
from mmavg.utils.errors import InputError, one_line, require
from mmavg.utils.files import PathLike, check_size

_MAX_CONFIG_BYTES = 20 * 10**6
UNSUPPORTED_STRATEGIES = {
    'DeepSpeedStrategy': 'never tells hooks of a checkpoint, so no average could be resumed',
    'ColossalAIStrategy': 'keeps the weights in chunks of its own',
}
# An `ema_type` of the user's own may take any argument.
_MMENGINE_EMAS = (
    'ExponentialMovingAverage',
    'MomentumAnnealingEMA',
    'StochasticWeightAverage',
    'ExpMomentumEMA',
)
_NOT_OF_THE_MMENGINE_EMA = (
    *('sigma_rel', 'half_life', 'by_epoch', 'begin', 'mode', 'copy', 'update_bn', 'prefix'),
    *('eval_hook', 'max_keep_ckpts', 'write_back', 'reset_optimizer'),
)


def load_config(name: PathLike, overrides: Mapping[str, object] | None = None) -> Config:
    """Read an MMEngine config as the commands do.

    Args:
        name: A file, or an installed one such as `mmdet::...` or `mmavg::bccd/rtmdet_micro.py`.
        overrides: Settings that replace the config's, such as `{'train_cfg.max_epochs': 24}`.

    Examples:
        >>> cfg = mmavg.load_config('config.py', {'train_cfg.max_epochs': 24})
        >>> cfg.train_cfg.max_epochs
        24
    """
    use_torchvision_ops()  # Before a config's custom_imports can import mmdet.models.
    name = str(name)
    path = _config_path(name)
    check_size(path, _MAX_CONFIG_BYTES, 'Check that it is a config.')
    try:
        with reading_configs(_example_configs()):
            cfg = Config.fromfile(os.path.abspath(path))
        cfg.merge_from_dict(dict(overrides or {}))
    except Exception as error:  # A config is a program, so it can raise anything.
        if isinstance(error, ModuleNotFoundError) and 'mmdet' in str(error):
            require('mmdet', name)
        if isinstance(error, UnicodeError):
            raise InputError(
                f'The config {name}, or one of its bases, is not UTF-8. Save it so.'
            ) from None
        raise InputError(f'Cannot load the config {name}: {one_line(error)}') from error
    if cfg.get('default_scope') == 'mmdet':
        require('mmdet', name)
    return cfg


def require_settings(cfg: Config, name: str, *settings: str) -> None:
    """Refuse a config that lacks one of these settings, as an empty file does."""
    if missing := [each for each in settings if cfg.get(each) is None]:
        raise InputError(
            f'{name} has no {" and no ".join(missing)}. Give a whole config, or name one in _base_.'
        )


def override_action(flags: Sequence[str], name: str) -> argparse.Action:
    """Return the action that parses `--cfg-options`."""
    return DictAction(flags, name)


def as_config(config: Config | PathLike, overrides: Mapping[str, object] | None = None) -> Config:
    """Load a config, or copy one that is loaded, with these overrides."""
    if not isinstance(config, Config):
        return load_config(config, overrides)
    use_torchvision_ops()
    config = copy.deepcopy(config)
    config.merge_from_dict(dict(overrides or {}))
    return config


def _example_configs() -> Path:
    """Find the example configs: inside an installed package, or beside it in a clone."""
    package = Path(__file__).parents[2]
    return package / 'configs' if (package / 'configs').is_dir() else package.parent / 'configs'


def _config_path(name: str) -> Path:
    """Find a config's file, which may be named as `PACKAGE::PATH`."""
    package, separator, inner = name.partition('::')
    path = Path(name).expanduser()
    if separator and package == 'mmavg':
        path = _example_configs() / inner
    elif separator:
        require(package, name)
        spec = find_spec(package)
        assert spec is not None
        path = Path(str(spec.origin)).parent / '.mim' / 'configs' / inner
    if not path.is_file():
        raise InputError(f'The config {name} does not exist. Check the path.')
    return path


def add_auto_average(cfg: Config) -> None:
    """Add the hook of `--average`.

    A `default_hooks.swa` without a type holds that hook's arguments.
    """
    if any(type_name(hook) == 'AutoAverageHook' for hook in hook_configs(cfg)):
        return
    cfg.default_hooks = cfg.get('default_hooks') or {}
    is_free = 'type' not in (cfg.default_hooks.get('swa') or {})
    hook = dict(cfg.default_hooks.get('swa') or {}) if is_free else {}
    taken = {each.get('prefix', 'swa_') for each in hook_configs(cfg) if is_averaging_hook(each)}
    if hook.get('prefix', 'swa_') in taken:
        hook['prefix'] = 'auto_'
        print_log('Another hook has the prefix swa_, so that of --average is auto_.', 'current')
    cfg.default_hooks['swa' if is_free else 'auto'] = {**hook, 'type': 'mmavg.AutoAverageHook'}


def build_runner(cfg: Config) -> Runner:
    """Build the runner of the config `cfg` as the commands do, after checking its hooks.

    Examples:
        >>> cfg = mmavg.load_config('config.py', {'work_dir': 'built'})
        >>> mmavg.build_runner(cfg).max_epochs
        6
    """
    check_hooks(cfg)
    prepare_cpu_ranks(cfg)
    if cfg.get('default_scope') == 'mmdet':
        from mmdet.utils import setup_cache_size_limit_of_dynamo

        setup_cache_size_limit_of_dynamo()
    if 'FlexibleRunner' in str(cfg.get('runner_type')):
        from mmengine.runner import FlexibleRunner

        return FlexibleRunner.from_cfg(cfg)
    return RUNNERS.build(cfg) if 'runner_type' in cfg else Runner.from_cfg(cfg)


def join_ranks(cfg: Config) -> None:
    """Start the process group ahead of the runner, for work that only rank 0 should do."""
    prepare_cpu_ranks(copy.deepcopy(cfg))
    if cfg.get('launcher', 'none') != 'none' and not dist.is_distributed():
        dist.init_dist(cfg.launcher, **cfg.get('env_cfg', {}).get('dist_cfg', {}))


def without_strategy(cfg: Config) -> Config:
    """Copy a config for scoring whole files, which needs no sharding."""
    cfg = copy.deepcopy(cfg)
    if 'FlexibleRunner' in str(cfg.get('runner_type')):
        cfg.pop('runner_type')
        cfg.pop('strategy', None)
    return cfg


def check_strategy(name: str) -> None:
    """Refuse one of MMEngine's strategies under which no average can be kept."""
    if name in UNSUPPORTED_STRATEGIES:
        raise InputError(
            f'{name} {UNSUPPORTED_STRATEGIES[name]}. Use FSDPStrategy or DDP, or run '
            '`mmavg average` on consolidated checkpoints afterwards.'
        )


def check_safe_loading(cfg: Config, trust: bool) -> None:
    """Refuse a strategy that unpickles checkpoints itself, unless they are trusted."""
    strategy = type_name(cfg.get('strategy') or {})
    if strategy in UNSUPPORTED_STRATEGIES and not trust:
        raise InputError(
            f'{strategy} runs any code that a checkpoint holds. If you trust its author, pass '
            '--trust-checkpoints.'
        )


def _check_mmengine_ema(hook: Mapping[str, object]) -> None:
    """Refuse MMEngine's EMAHook with an argument that only mmavg's has."""
    is_known = type_name({'type': hook.get('ema_type', _MMENGINE_EMAS[0])}) in _MMENGINE_EMAS
    if is_known and (ours := [name for name in _NOT_OF_THE_MMENGINE_EMA if name in hook]):
        raise InputError(
            f"type='EMAHook' is MMEngine's hook, which has no {ours[0]}. Write "
            "type='mmavg.EMAHook'."
        )


def check_hooks(cfg: Config) -> None:
    """Refuse faulty hooks, before the runner prints pages of config and builds the model."""
    for hook in hook_configs(cfg):
        kind = hook.get('type')
        if kind is None:
            raise InputError(
                f'The hook {dict(hook)} has no type. Add one, or --average or --swa N.'
            )
        if isinstance(kind, str) and kind.startswith('mmavg.') and HOOKS.get(kind) is None:
            raise InputError(
                f'There is no {kind}. Use mmavg.AutoAverageHook, SWAHook, LAWAHook or EMAHook.'
            )
        if type_name(hook) == 'EMAHook' and not is_averaging_hook(hook):
            _check_mmengine_ema(hook)
        if is_averaging_hook(hook):
            check_strategy(type_name(cfg.get('strategy') or {}))
            HOOKS.build({k: v for k, v in hook.items() if k not in ('priority', '_scope_')})
