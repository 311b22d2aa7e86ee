"""The commands and their flags. It needs no torch, so that the help comes at once."""

from __future__ import annotations

import argparse
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mmavg.utils.errors import install_hint
from mmavg.utils.version import __version__

_COMMANDS = {
    'train': "Train with MMDetection's arguments. --average finds the best weight average too.",
    'test': "Score a checkpoint, or a work dir's best file, with MMDetection's arguments.",
    'compare': 'Score two files or runs, and say whether their difference is more than noise.',
    'export': "Write the weights of a run's best file alone, for deployment.",
    'report': "Tabulate and plot a run's raw and averaged scores, and name its best file.",
    'search': "Find the best average of a run's checkpoints, or the best soup of several runs.",
    'average': 'Average saved checkpoints into one file.',
    'demo': 'Train a small detector with EMAHook on generated data.',
}
OUT_HELP = 'a .pth, .ckpt or .safetensors file, or a folder for from_pretrained'
CONFIG_HELP = 'config file, or an installed one: mmdet::FOLDER/NAME.py or mmavg::FOLDER/NAME.py'


def build_parser() -> argparse.ArgumentParser:
    """Make the parser of all commands."""
    parser = argparse.ArgumentParser(
        'mmavg', description='Weight averaging for MMDetection and other trainers.'
    )
    parser.add_argument('--version', action='version', version=f'mmavg {__version__}')
    commands = parser.add_subparsers(dest='command', required=True)
    for add_flags in (_train, _test, _compare, _export, _report, _search, _average, _demo):
        name = add_flags.__name__.lstrip('_')
        add_flags(commands.add_parser(name, help=_COMMANDS[name], description=_COMMANDS[name]))
    return parser


def _train(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `mmavg train`."""
    parser.add_argument('config', help=CONFIG_HELP)
    parser.add_argument('--work-dir', help='folder for logs and checkpoints')
    parser.add_argument(
        '--average',
        action='store_true',
        help='track several weight averages, and keep the one that validates best',
    )
    parser.add_argument(
        '--hold-lr',
        action='store_true',
        help='--average, with the learning rate held at half its peak instead of decayed',
    )
    parser.add_argument(
        '--hold-fraction',
        type=float,
        metavar='F',
        help="--hold-lr at this share of the config's highest learning rate, not at 0.5",
    )
    parser.add_argument(
        '--eval-interval',
        type=int,
        metavar='N',
        help='score the average at every Nth validation and at the last, not at each',
    )
    parser.add_argument('--amp', action='store_true', help='train in mixed precision')
    parser.add_argument(
        '--auto-scale-lr', action='store_true', help='scale the learning rate with the batch size'
    )
    parser.add_argument(
        '--resume',
        nargs='?',
        const='auto',
        metavar='CKPT',
        help='resume from CKPT, or from the newest readable checkpoint in the work dir',
    )
    _config_options(parser)
    _launcher_options(parser)
    _verbose_option(parser)
    phase = parser.add_argument_group('SWA phase')
    phase.add_argument('--swa', type=int, metavar='N', help='add N epochs, and average their ends')
    phase.add_argument(
        '--swa-from',
        metavar='CKPT',
        help='run only the added epochs (12 without --swa), from these weights',
    )
    phase.add_argument(
        '--swa-lr',
        type=float,
        metavar='LR',
        help="peak learning rate (default: the optimizer's for SGD, otherwise 1/8 of it)",
    )
    phase.add_argument('--swa-policy', choices=['cyclic', 'constant'], help='default: cyclic')


def _test(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `mmavg test`."""
    parser.add_argument('config', help=CONFIG_HELP)
    parser.add_argument('checkpoint', help='a checkpoint, or a work dir for its best file')
    parser.add_argument('--work-dir', help='folder for the log and the metrics')
    parser.add_argument('--out', metavar='FILE.pkl', help='dump the predictions')
    parser.add_argument('--show', action='store_true', help='show the predictions')
    parser.add_argument('--show-dir', help='save painted images here, under the log folder')
    parser.add_argument('--wait-time', type=float, default=2, help='seconds to show each image')
    parser.add_argument('--tta', action='store_true', help='use test-time augmentation')
    _config_options(parser)
    _launcher_options(parser)
    _verbose_option(parser)


def _compare(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `mmavg compare`."""
    parser.add_argument('config', help=CONFIG_HELP)
    parser.add_argument('a', metavar='A', help='a checkpoint, or a work dir for its best file')
    parser.add_argument('b', metavar='B', help='likewise; the difference is B minus A')
    parser.add_argument('--config-b', metavar='CONFIG', help="B's own config (default: A's)")
    parser.add_argument('--split', choices=['val', 'test'], default='val', help='default: val')
    parser.add_argument(
        '--draws', type=int, default=1000, metavar='N', help='bootstrap draws (default: 1000)'
    )
    _json_option(parser)
    _metric_options(parser)
    _mismatch_option(parser)
    _config_options(parser)


def _export(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `mmavg export`."""
    parser.add_argument(
        'source', metavar='DIR | CKPT', help='a work dir for its best file, or a checkpoint'
    )
    parser.add_argument('-o', '--out', type=Path, required=True, help=OUT_HELP)
    parser.add_argument('--force', action='store_true', help='replace OUT if it exists')
    _metric_options(parser)
    _trust_option(parser)
    _json_option(parser)


def _report(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `mmavg report`."""
    parser.add_argument(
        'folders', nargs='+', type=Path, metavar='DIR', help='a work dir, or several side by side'
    )
    parser.add_argument(
        '-o', '--out', type=Path, help='the plot: .png, .svg or .pdf (default: DIR/swa_report.png)'
    )
    _json_option(parser)
    _metric_options(parser)


def _search(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `mmavg search`."""
    parser.add_argument('config', help=CONFIG_HELP)
    parser.add_argument(
        'folders', nargs='+', type=Path, metavar='DIR', help='a work dir, or several for a soup'
    )
    parser.add_argument('--out-dir', type=Path, help='folder for the results (default: DIR)')
    parser.add_argument(
        '--budget', type=int, default=40, metavar='N', help='most evaluations (default: 40)'
    )
    _metric_options(parser)
    _refresh_option(parser)
    _mismatch_option(parser)
    _config_options(parser)
    _launcher_options(parser)
    _json_option(parser)


def _average(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `mmavg average`."""
    parser.add_argument(
        'sources',
        nargs='+',
        type=Path,
        metavar='DIR | CKPT',
        help='checkpoints, a work dir, or several for their best files',
    )
    parser.add_argument('-o', '--out', type=Path, required=True, help=OUT_HELP)
    parser.add_argument('--force', action='store_true', help='replace OUT if it exists')
    which = parser.add_mutually_exclusive_group()
    which.add_argument('--last', type=int, metavar='K', help='the newest K checkpoints')
    which.add_argument(
        '--range', type=int, nargs=2, metavar=('A', 'B'), help='numbers A to B, both included'
    )
    which.add_argument('--best', type=int, metavar='K', help='the K best by their logged score')
    which.add_argument(
        '--from-state',
        nargs='?',
        const='',
        metavar='PREFIX',
        help="a training checkpoint's running average; `stock` names the trainer's own",
    )
    _metric_options(parser)
    how = parser.add_mutually_exclusive_group()
    how.add_argument(
        '--sigma-rel',
        type=float,
        metavar='S',
        help="a power EMA of this width, as 0.1; from the run's stored averages if it has any",
    )
    how.add_argument(
        '--weights',
        type=float,
        nargs='+',
        metavar='W',
        help='one for each file: in the order given, or else oldest first',
    )
    parser.add_argument(
        '--copy',
        nargs='+',
        default=[],
        metavar='PATTERN',
        help='take these tensors from the newest file',
    )
    parser.add_argument('--config', help=f'for --update-bn: {CONFIG_HELP}')
    _refresh_option(parser)
    _mismatch_option(parser)
    _config_options(parser)
    _json_option(parser)


def _demo(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `mmavg demo`."""
    parser.add_argument(
        '--work-dir', type=Path, default=Path('work_dirs/demo'), help='default: work_dirs/demo'
    )
    parser.add_argument('--epochs', type=int, default=24, help='default: 24')


class _ConfigOptions(argparse.Action):
    """MMEngine's `DictAction`, which is imported only if the option is given."""

    def __call__(self, parser: argparse.ArgumentParser, *arguments: Any, **keywords: Any) -> None:
        if find_spec('mmengine') is None:
            parser.error(install_hint('mmengine', '--cfg-options'))
        from mmavg.integrations.mmengine.config import override_action

        override_action(self.option_strings, self.dest)(parser, *arguments, **keywords)


def _config_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--cfg-options',
        nargs='+',
        action=_ConfigOptions,
        metavar='KEY=VALUE',
        help='override config settings; write lists as key="[a,b]" or key=a,b',
    )
    _trust_option(parser)


def _trust_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--trust-checkpoints',
        action='store_true',
        help='load checkpoints with weights_only off, which runs any code that they hold',
    )


def _mismatch_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--allow-mismatch',
        action='store_true',
        help='go on although the files differ in their classes or settings, or look unrelated',
    )


def _launcher_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--launcher',
        choices=['none', 'pytorch', 'slurm', 'mpi'],
        default='pytorch' if 'TORCHELASTIC_RUN_ID' in os.environ else 'none',
        help='job launcher (default: pytorch under torchrun, else none)',
    )
    parser.add_argument('--local_rank', '--local-rank', type=int, default=0, help='set by torch')


def _metric_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--metric',
        default='auto',
        help="raw key (default: the config's save_best, else the headline key, as mAP)",
    )
    parser.add_argument(
        '--rule', choices=['greater', 'less'], help='which is better (default: from the name)'
    )


def _refresh_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--update-bn',
        type=int,
        default=0,
        metavar='N',
        help='estimate BatchNorm statistics anew on N training batches',
    )


def _json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--json', action='store_true', help='print one JSON object and nothing else'
    )


def _verbose_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--verbose',
        action='store_true',
        help="also print the environment, the config and the hooks' order, as in the log file",
    )
