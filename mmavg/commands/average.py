"""`mmavg average`: which checkpoints, by which method, into which file."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Mapping, Sequence

from mmavg.averaging.methods import Method, Power, Uniform, Weighted, format_method
from mmavg.averaging.tensors import check_patterns
from mmavg.commands import selection
from mmavg.commands.combining import Average, average_files, average_from_state
from mmavg.commands.rebuilding import rebuild, stored_averages
from mmavg.commands.result import Result, check_output, preference, replacing
from mmavg.commands.scorers import weights_for
from mmavg.commands.similarity import Similarity
from mmavg.commands.sources import Source, read_source, tensors_of
from mmavg.commands.targets import resolve
from mmavg.utils.errors import InputError, check_int, require
from mmavg.utils.files import PathLike
from mmavg.utils.text import progress_bar
from mmavg.workdir.checkpoints import is_checkpoint, run_folder

if TYPE_CHECKING:
    from mmavg.integrations.mmengine.config import Config


@dataclass
class Averaged(Result):
    """What `average` wrote."""

    path: str
    method: str
    n_averaged: int
    sources: list[str]


def average(
    *sources: PathLike,
    out: PathLike,
    force: bool = False,
    last: int | None = None,
    range: Sequence[int] | None = None,
    best: int | None = None,
    metric: str = 'auto',
    rule: str | None = None,
    from_state: str | bool | None = None,
    sigma_rel: float | None = None,
    weights: Sequence[float] | None = None,
    copy: Sequence[str] = (),
    config: Config | PathLike | None = None,
    cfg_options: Mapping[str, object] | None = None,
    update_bn: int = 0,
    trust_checkpoints: bool = False,
    allow_mismatch: bool = False,
) -> Averaged:
    """Average saved checkpoints into one file.

    The mean of a run's epochs equals `SWAHook`'s file. In a work dir it takes the newest run's
    numbered checkpoints, follows `last_checkpoint`, and passes over best, published and averaged
    files. Of a checkpoint with its trainer's own EMA it uses the raw weights.

    It reads bare state dicts, `model_state_dict` or `model`, a `module.` or `_orig_mod.` prefix,
    MMDetection 2.x's files, and folders of `torch.distributed.checkpoint`. Optimizer state stays on
    disk, except in files from before torch 1.6.

    A model's folder keeps its subfolders, whose weights are averaged too, and gets safetensors
    shards of 500 MB. Training state and copies of the weights in other formats are left out. So are
    hyperparameters other than plain values, a Namespace or OmegaConf's, unless the checkpoints are
    trusted. The result gets its name when it is complete.

    `sigma_rel` weighs the chosen files' raw weights. With no choice of files it is rebuilt from the
    power EMAs inside up to 64 checkpoints, or without any from all raw weights. That is closest
    with many checkpoints, and between the stored widths.

    Args:
        *sources: Checkpoints, one work dir, or several work dirs for their best checkpoints.
        out: A .pth, .ckpt or .safetensors file, or a folder for `from_pretrained`.
        force: Replace `out` if it exists.
        last: Take the newest so many checkpoints.
        range: Take those with the numbers from the first to the second.
        best: Take the best so many by their logged score.
        metric: The key of the score that ranks checkpoints. By default it is inferred.
        rule: Whether a `'greater'` or a `'less'` score is better. By default it is inferred.
        from_state: Take the running average in a checkpoint. True, or the prefix of one of several.
        sigma_rel: Make a power EMA of this width, and not the equal mean.
        weights: One positive weight for each file.
        copy: Patterns for the names of tensors to take from the newest file.
        config: An MMEngine config whose model the result must fit.
        cfg_options: Settings that override the config's, such as `{'model.test_cfg.nms_pre': 500}`.
        update_bn: The config's training batches on which to estimate BatchNorm's statistics anew.
        trust_checkpoints: Load files with any objects, which runs any code that they hold.
        allow_mismatch: Go on although the files differ in their classes or settings.

    Examples:
        >>> result = mmavg.average('run', last=3, out='mean.pth')
        >>> 'state_dict' in torch.load('mean.pth')
        True
    """
    out, given = Path(out).expanduser(), [Path(each).expanduser() for each in sources]
    if isinstance(from_state, bool):  # '' stands for the checkpoint's only average.
        from_state = '' if from_state else None
    _refuse_together(last=last, range=range, best=best, from_state=from_state)
    _refuse_together(sigma_rel=sigma_rel, weights=weights)
    check_output(out, force)
    if check_int('--update-bn', update_bn, 0) and config is None:
        raise InputError('--update-bn needs the model and its training data. Add --config.')
    runs = [each for each in given if len(given) > 1 and _is_a_run(each)]
    bests = {run: Path(resolve(run, preference(metric, rule)).path) for run in runs}
    given = [bests.get(each, each) for each in given]

    def read(path: Path) -> Source:
        return read_source(path, trust_checkpoints, raw=path not in bests.values())

    folder, paths = _checkpoints(given, out, last is not None, allow_mismatch)
    copied, result = check_patterns(copy), None
    if from_state is not None:
        if sigma_rel is not None or weights or not (folder or len(paths) == 1):
            raise InputError('--from-state takes one checkpoint, and no --sigma-rel or --weights.')
        result = average_from_state(paths[-1], from_state or None, trust_checkpoints)
    elif last is not None:
        paths = selection.last(paths, last)
    elif range is not None:
        paths = selection.in_range(paths, *range)
    elif best is not None:
        paths = selection.best(paths, best, folder or paths[0].parent, preference(metric, rule))
    elif sigma_rel is None and folder:
        raise InputError(
            f'Say which of {selection.span(paths)} to average: --last K, --range A B or --best K. '
            'Or let `mmavg search` choose.'
        )
    else:
        stored = [] if sigma_rel is None else stored_averages(paths, trust_checkpoints)
        is_one_run = len({each.path.parent for each in stored}) == 1
        if sigma_rel is not None and is_one_run and len(stored) > 1:
            result = rebuild(stored, sigma_rel, trust_checkpoints, copied)
        elif len(paths) < 2:
            raise InputError(
                f'{paths[0]} is the only checkpoint. Give two or more, or --from-state.'
            )
    with progress_bar() as progress, replacing(out) as partial:
        if result is None:
            method = _method(paths, given, sigma_rel, weights)
            check = Similarity(allow_mismatch).check
            result = average_files(paths, method, read, copied, check, progress.update)
            floats = (
                t for t in tensors_of(result.source.weights).values() if t.is_floating_point()
            )
            progress.reset(len(paths) * sum(each.nbytes for each in floats))
        if config is not None:
            result = _fitted(result.computed(), config, cfg_options, update_bn, trust_checkpoints)
        result.save(partial, out)
    info = result.info
    names = selection.span(list(map(Path, info.sources or ())))
    text = f'Wrote {out}: the {info.label}, from {names}.'
    return Averaged(text, str(out), format_method(info.method), info.n_averaged, info.sources or [])


def _refuse_together(**arguments: object) -> None:
    given = [name for name, value in arguments.items() if value is not None]
    if len(given) > 1:
        raise InputError(f'Give {given[0]} or {given[1]}, not both.')


def _checkpoints(
    given: list[Path], out: Path, must_tell: bool, allow_mismatch: bool
) -> tuple[Path | None, list[Path]]:
    """Return the work dir, if one was given, and the checkpoints in the order of their training."""
    if not given:
        raise InputError('Give a work dir, or the checkpoints to average.')
    folder = run_folder(given[0]) if len(given) == 1 and _is_a_run(given[0]) else None
    paths = (
        selection.checkpoints_in(folder)
        if folder
        else selection.in_training_order(given, must_tell, allow_mismatch)
    )
    if any(out.resolve() == path.resolve() for path in paths):
        raise InputError(f'{out} is one of the checkpoints. Choose another file name.')
    return folder, paths


def _is_a_run(path: Path) -> bool:
    return path.is_dir() and not is_checkpoint(path)


def _method(
    paths: list[Path], given: list[Path], sigma_rel: float | None, weights: Sequence[float] | None
) -> Method:
    """Choose how the files are weighted."""
    if weights is None:
        return Uniform() if sigma_rel is None else Power(sigma_rel)
    if len(weights) != len(paths):
        raise InputError(
            f'--weights has {len(weights)} values for {len(paths)} files: '
            f'{selection.span(paths)}. Give one for each.'
        )
    as_given = [path for path in given if path in paths] or paths
    return Weighted([weights[as_given.index(path)] for path in paths])


def _fitted(
    result: Average,
    config: Config | PathLike,
    options: Mapping[str, object] | None,
    batches: int,
    trust: bool,
) -> Average:
    """Check the average against the config's model, and refresh it if that was asked for."""
    require('mmengine', '--config')
    from mmavg.integrations.mmengine.scoring import config_for, open_scoring

    cfg = config_for(config, options)
    with open_scoring(cfg, trust) as scoring:
        weights_for(scoring, result.source, result.name).copy_to(scoring.host.model)
        result = result.refreshed(scoring, batches) if batches else result
    meta = {'cfg': cfg.pretty_text, **result.source.meta}
    return replace(result, source=replace(result.source, meta=meta, holder='state_dict'))
