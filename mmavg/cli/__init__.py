"""The `mmavg` command."""

from __future__ import annotations

import sys
import warnings
from argparse import Namespace
from typing import Sequence

from mmavg.cli.arguments import build_parser
from mmavg.utils.errors import InputError, WriteError


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    _silence_upstream_deprecations()
    args = build_parser().parse_args(argv)
    from mmavg.utils.ranks import ending_the_process_group  # Only now is torch needed.

    with ending_the_process_group():  # After an error's traceback has let go of the runner.
        return _run(args)


def _run(args: Namespace) -> int:
    """Run a parsed command, and print an error that the user can mend as one line."""
    try:
        from mmavg.cli.running import run

        run(args)
    except (InputError, WriteError, FileNotFoundError, IsADirectoryError, PermissionError) as error:
        print(f'mmavg {args.command}: error: {error}', file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f'mmavg {args.command}: interrupted', file=sys.stderr)
        return 130
    return 0


def _silence_upstream_deprecations() -> None:
    """Hide the warnings that MMEngine and MMDetection set off, which users cannot mend."""
    warnings.filterwarnings('ignore', 'pkg_resources is deprecated')
    warnings.filterwarnings('ignore', r'`torch\.cuda\.amp\.\w+\(args', FutureWarning)
    warnings.filterwarnings('ignore', r'torch\.meshgrid: in an upcoming release')
