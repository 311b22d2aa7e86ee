"""The `mmavg` command: argument parsing and printing.

A command imports torch only in its `run`, so that its help comes at once.
"""

from __future__ import annotations

import argparse
import sys
import warnings
from contextlib import ExitStack
from importlib import import_module
from typing import Sequence

from mmavg.errors import InputError, WriteError, require
from mmavg.text import printing_notices
from mmavg.version import __version__

_COMMANDS = {
    'train': "Train with MMDetection's arguments. --average finds the best weight average too.",
    'test': "Score a checkpoint, or a work dir's best file, with MMDetection's arguments.",
    'compare': 'Score two files or runs, and say whether their difference is more than noise.',
    'export': "Write the weights of a run's best file alone, for deployment.",
    'report': "Tabulate and plot a run's raw and averaged scores, and name its best file.",
    'search': "Find the best average of a run's checkpoints, or the best soup of several runs.",
    'average': 'Average saved checkpoints into one file.',
    'demo': 'Train a small detector with --average on generated data.',
}
_TORCH_ONLY = ('report', 'export', 'average')


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog='mmavg',
        description='Weight averaging for MMDetection and other trainers.',
        epilog='\n'.join(f'  {name:9}{text}' for name, text in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument('--version', action='version', version=f'mmavg {__version__}')
    parser.add_argument('command', choices=_COMMANDS, help='see mmavg COMMAND --help')
    argv = sys.argv[1:] if argv is None else list(argv)
    name = parser.parse_args(argv[:1]).command
    _silence_upstream_deprecations()
    with ExitStack() as stack:  # It ends after an error's traceback has let go of the runner.
        return _run(name, argv[1:], stack)


def _run(name: str, argv: Sequence[str], stack: ExitStack) -> int:
    try:
        if name not in _TORCH_ONLY:
            require('mmengine', f'mmavg {name}')
        command = import_module(f'mmavg.cli.{name}')
        parser = argparse.ArgumentParser(f'mmavg {name}', description=_COMMANDS[name])
        command.add_arguments(parser)
        args = parser.parse_args(argv)
        from mmavg.ranks import ending_the_process_group

        stack.enter_context(ending_the_process_group())
        with printing_notices(use_stdout=not getattr(args, 'json', False)):
            command.run(args)
    except (InputError, WriteError, FileNotFoundError, IsADirectoryError, PermissionError) as error:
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
