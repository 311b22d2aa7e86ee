"""The versions of the package and of the data that it stores."""

from __future__ import annotations

from mmavg.utils.errors import InputError

__version__ = '0.3.0'
FORMAT = 1


def check_format(found: object, name: str) -> None:
    """Refuse data that a newer release of mmavg stored."""
    if not isinstance(found, int) or found > FORMAT:
        raise InputError(
            f'{name} has mmavg format {found}, and mmavg {__version__} reads formats up to '
            f'{FORMAT}. Upgrade mmavg.'
        )
