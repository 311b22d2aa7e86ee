"""What to install when an optional part of the stack is missing."""

from __future__ import annotations

from importlib.util import find_spec

from mmavg.errors import InputError


def install_hint(module: str, purpose: str) -> str:
    hint = (
        f'{purpose} needs {module}, which is not installed. Install mmavg with its det extra: '
        'pip install ".[det]" in a clone, or pip install "mmavg[det] @ URL" for a wheel or git URL.'
    )
    if module == 'mmengine':
        hint += ' Projects other than MMDetection need only: pip install mmengine'
    return hint


def require(module: str, purpose: str) -> None:
    if find_spec(module) is None:
        raise InputError(install_hint(module, purpose))
