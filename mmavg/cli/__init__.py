"""The `mmavg` command: argument parsing and printing."""

from __future__ import annotations

import argparse
import sys
import warnings
from importlib import import_module
from typing import Sequence

from mmavg.errors import InputError, WriteError
from mmavg.requirements import require
from mmavg.version import __version__

_COMMANDS = {
    'train': 'Train a model, with the arguments of MMDetection and an optional SWA phase.',
    'test': 'Score a checkpoint, with the arguments of MMDetection.',
    'demo': 'Train a small detector on generated data with SWA, LAWA and EMA side by side.',
    'average': 'Average saved checkpoints into one file.',
    'search': 'Find the average of saved checkpoints that scores best on the validation set.',
    'report': "Tabulate and plot a run's raw and averaged scores.",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog='mmavg',
        description='Weight averaging for MMDetection and any MMEngine project.',
        epilog='\n'.join(f'  {name:9}{text}' for name, text in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument('--version', action='version', version=f'mmavg {__version__}')
    parser.add_argument('command', choices=_COMMANDS, help='see mmavg COMMAND --help')
    argv = sys.argv[1:] if argv is None else list(argv)
    name = parser.parse_args(argv[:1]).command
    _silence_upstream_deprecations()
    try:
        require('mmengine', f'mmavg {name}')
        command = import_module(f'mmavg.cli.{name}')
        command_parser = argparse.ArgumentParser(f'mmavg {name}', description=_COMMANDS[name])
        command.add_arguments(command_parser)
        command.run(command_parser.parse_args(argv[1:]))
    except (InputError, WriteError, FileNotFoundError, PermissionError) as error:
        print(f'mmavg {name}: error: {error}', file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f'mmavg {name}: interrupted', file=sys.stderr)
        return 130
    return 0


def _silence_upstream_deprecations() -> None:
    """MMEngine and MMDetection set these off again and again, and users cannot mend them."""
    warnings.filterwarnings('ignore', 'pkg_resources is deprecated')
    warnings.filterwarnings('ignore', r'`torch\.cuda\.amp\.\w+\(args', FutureWarning)
    warnings.filterwarnings('ignore', r'torch\.meshgrid: in an upcoming release')
