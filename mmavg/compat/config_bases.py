"""`_base_ = 'mmavg::...'`. Can go when MMEngine finds the configs of any package.

It knows only OpenMMLab's, and would build their parts in that package's scope.
"""

from __future__ import annotations

from pathlib import Path
from typing import ContextManager

from mmengine.config import Config

from mmavg.compat.patching import replaced


def bases_in(package: str, folder: Path) -> ContextManager[None]:
    find = Config._get_cfg_path

    def path_and_scope(name: str, filename: str) -> tuple[str, str | None]:
        if name.startswith(f'{package}::'):
            return str(folder / name.partition('::')[2]), None
        return find(name, filename)

    return replaced(Config, '_get_cfg_path', staticmethod(path_and_scope))
