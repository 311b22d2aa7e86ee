"""A file's weights alone, for a program that has no mmavg."""

from __future__ import annotations

from pathlib import Path

from mmavg.checkpoint.config_text import without_mmavg
from mmavg.checkpoint.format import is_safetensors, require_safetensors, write_weights
from mmavg.compat.modules import versions_of, with_versions, without_wrappers
from mmavg.errors import InputError
from mmavg.offline.average import Source, read_source
from mmavg.offline.report import file_to_use


def check_output(out: Path, force: bool) -> None:
    if out.is_dir() or (out.exists() and not force):
        raise InputError(f'{out} exists. Choose another file name, or pass --force.')
    if is_safetensors(out):
        require_safetensors()


def export(target: str, out: Path, force: bool = False, trust: bool = False) -> Path:
    """Return the file that the weights came from."""
    if out.suffix.lower() not in ('.pth', '.pt', '.safetensors'):
        raise InputError(f'{out} has no known ending. Give a .pth or a .safetensors file.')
    check_output(out, force)
    path = Path(file_to_use(target)).expanduser()
    if out.resolve() == path.resolve():
        raise InputError(f'{out} is the file to export. Choose another file name.')
    stored, meta = read_source(path, trust, raw=False)
    weights, versions = (
        {without_wrappers(key): value for key, value in each.items()}
        for each in (stored, versions_of(stored))
    )
    cfg = meta.get('cfg') and without_mmavg(meta['cfg'])
    source = Source(with_versions(weights, versions), {**meta, 'cfg': cfg})
    write_weights(source.as_checkpoint(info=None), out)
    return path
