from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path

from mmavg.averaging.methods import Method, Power, Uniform, Weighted, format_method
from mmavg.checkpoint.format import require_safetensors, write_averaged
from mmavg.cli import options
from mmavg.errors import InputError, check_int
from mmavg.offline import selection
from mmavg.offline.average import Average, average_files, average_from_state, read_raw_weights
from mmavg.offline.scorer import open_scorer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'sources', nargs='+', type=Path, metavar='DIR | CKPT', help='a work dir, or checkpoints'
    )
    parser.add_argument('-o', '--out', type=Path, required=True, help='a .pth or .safetensors file')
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
        help="a training checkpoint's running average; `stock` names MMEngine's",
    )
    options.add_metric_options(parser)
    how = parser.add_mutually_exclusive_group()
    how.add_argument('--sigma-rel', type=float, metavar='S', help='weigh as a power EMA, as 0.1')
    how.add_argument(
        '--weights',
        type=float,
        nargs='+',
        metavar='W',
        help='one for each file: in the order given, or else oldest first',
    )
    parser.add_argument('--config', help=f'for --update-bn: {options.CONFIG_HELP}')
    options.add_refresh_option(parser)
    options.add_config_options(parser)


def run(args: argparse.Namespace) -> None:
    if args.out.is_dir() or (args.out.exists() and not args.force):
        raise InputError(f'{args.out} exists. Choose another file name, or pass --force.')
    if args.out.suffix == '.safetensors':
        require_safetensors()
    if check_int('--update-bn', args.update_bn, 0) and not args.config:
        raise InputError('--update-bn needs the model and its training data. Add --config.')
    cfg = options.load_config(args.config, args.cfg_options) if args.config else None
    is_folder = len(args.sources) == 1 and args.sources[0].is_dir()
    if is_folder:
        paths = selection.checkpoints_in(args.sources[0])
    else:
        paths = selection.in_training_order(args.sources)
    if any(args.out.resolve() == path.resolve() for path in paths):
        raise InputError(f'{args.out} is one of the checkpoints. Choose another file name.')

    if args.from_state is not None:
        average = _from_state(args, paths, is_folder)
    else:
        paths = _select(args, paths, is_folder)
        read = partial(read_raw_weights, trust=args.trust_checkpoints)
        average = average_files(paths, _method(args, paths), read)
    if cfg is not None:
        with open_scorer(cfg) as scorer:
            scorer.load(average)
            if args.update_bn:
                scorer.refresh(average, args.update_bn)
        average.source_meta = {'cfg': cfg.pretty_text, **average.source_meta}
    write_averaged(average.as_checkpoint(), args.out)
    sources = selection.span([Path(source) for source in average.info['sources']])
    method, samples = format_method(average.info['method']), average.info['n_averaged']
    print(f'Wrote {args.out}: {method} over {samples} samples, from {sources}.')


def _from_state(args: argparse.Namespace, paths: list[Path], is_folder: bool) -> Average:
    if args.sigma_rel is not None or args.weights or not (is_folder or len(paths) == 1):
        raise InputError('--from-state takes one checkpoint, and no --sigma-rel or --weights.')
    return average_from_state(paths[-1], args.from_state or None, args.trust_checkpoints)


def _select(args: argparse.Namespace, paths: list[Path], is_folder: bool) -> list[Path]:
    if args.last is not None:
        return selection.last(paths, args.last)
    if args.range is not None:
        return selection.in_range(paths, *args.range)
    if args.best is not None:
        return selection.best(paths, args.best, args.metric, args.rule)
    if is_folder and args.sigma_rel is None:
        raise InputError(
            f'Say which of {selection.span(paths)} to average: --last K, --range A B or --best K. '
            'Or let `mmavg search` choose.'
        )
    if len(paths) < 2:
        raise InputError(f'{paths[0]} is the only checkpoint. Give two or more, or --from-state.')
    return paths


def _method(args: argparse.Namespace, paths: list[Path]) -> Method:
    if args.weights is None:
        return Uniform() if args.sigma_rel is None else Power(args.sigma_rel)
    if len(args.weights) != len(paths):
        raise InputError(
            f'--weights has {len(args.weights)} values for {len(paths)} files: '
            f'{selection.span(paths)}. Give one for each.'
        )
    as_given = [path for path in args.sources if path in paths] or paths
    return Weighted([args.weights[as_given.index(path)] for path in paths])
