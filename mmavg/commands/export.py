"""A file's weights alone, for a program that has no mmavg."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from mmavg.checkpoint.config_text import without_mmavg, without_settings, without_trackers
from mmavg.checkpoint.format import EXPORT_KEY, averaged_info
from mmavg.commands.result import Result, check_output, preference, replacing
from mmavg.commands.sources import Source, check_finite, names_a_file, read_source
from mmavg.commands.targets import Target, resolve
from mmavg.utils.errors import InputError
from mmavg.utils.files import PathLike
from mmavg.workdir.metrics import Preference, choose_criterion
from mmavg.workdir.ranking import method_of

# They describe one start on one machine, and would make a later command resume or overwrite it.
_OF_THE_START = ('resume', 'load_from', 'work_dir', 'launcher')


@dataclass
class Export(Result):
    """What `export` wrote, and where its weights came from."""

    path: str
    source: str
    method: str | None
    key: str | None
    score: float | None


def export(
    source: PathLike,
    out: PathLike,
    *,
    force: bool = False,
    metric: str = 'auto',
    rule: str | None = None,
    trust_checkpoints: bool = False,
) -> Export:
    """Write weights without training state, for a program that has no mmavg.

    The config in it loses mmavg's hooks and schedulers, `resume`, `load_from`, `work_dir`,
    `launcher`, the settings of experiment trackers and passwords in URLs. `meta['mmavg_export']`
    has the `source`, the `method`, the `key` and its `score`. Safetensors has the meta as JSON in
    its header.

    Args:
        source: A checkpoint, or a work dir for its best checkpoint.
        out: A .pth, .ckpt or .safetensors file, or a folder for `from_pretrained`.
        force: Replace `out` if it exists.
        metric: The key of the score that ranks checkpoints. By default it is inferred.
        rule: Whether a `'greater'` or a `'less'` score is better. By default it is inferred.
        trust_checkpoints: Load files with any objects, which runs any code that they hold.

    Examples:
        >>> result = mmavg.export('run', out='model.pth')
        >>> sorted(torch.load('model.pth'))
        ['meta', 'state_dict']
    """
    out, asked = Path(out).expanduser(), preference(metric, rule)
    check_output(out, force)
    target = resolve(source, asked)
    path = Path(target.path)
    if not (names_a_file(out) or path.is_dir()):
        raise InputError(f'{out} has no known ending. Give a .pth, .ckpt or .safetensors file.')
    if out.resolve() == path.resolve():
        raise InputError(f'{out} is the file to export. Choose another file name.')
    found = read_source(path, trust_checkpoints, raw=False)
    check_finite(found.weights, path)
    if isinstance(text := found.meta.get('cfg'), str):
        found = replace(found, meta={**found.meta, 'cfg': _deployable(text)})
    method, key, score = _origin(target, found, asked)
    with replacing(out) as partial:
        origin = {'source': path.name, 'method': method, 'key': key, 'score': score}
        found.save(partial, out, {EXPORT_KEY: origin})
    return Export(f'Wrote {out}: the weights of {path}.', str(out), str(path), method, key, score)


def _deployable(config_text: str) -> str | None:
    try:
        return without_trackers(without_settings(without_mmavg(config_text), _OF_THE_START))
    except SyntaxError:  # No program could open it either.
        return None


def _origin(
    target: Target, source: Source, asked: Preference
) -> tuple[str | None, str | None, float | None]:
    """Return the method, the key and the score, as far as the file or its run knows them."""
    info, criterion = averaged_info({'meta': source.meta}), target.criterion
    method = metrics = None
    if target.row is not None:
        method, metrics = method_of(target.row), target.row.metrics
    elif info is not None:
        method, metrics = info.label, info.metrics
    with suppress(InputError):
        criterion = criterion or choose_criterion([metrics or {}], asked)
    score = criterion.score(metrics) if criterion else None
    return method, criterion.key if criterion and score is not None else None, score
