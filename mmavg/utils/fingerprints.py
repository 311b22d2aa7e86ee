"""Telling one file of weights from another, without reading all of it.

A fingerprint has two parts, with a colon between them. The first is the size and a checksum of
the end, which is all that a `torch.save` file needs: it is a zip file, and closes with the
checksums of its entries. The second covers the weights of any other format.
"""

from __future__ import annotations

import json
import os
import re
import zlib
from pathlib import Path
from typing import BinaryIO, Iterator

from mmavg.utils.files import PathLike

_TAIL_BYTES = 1 << 16
_PIECE_BYTES = 1 << 10
_BYTES_BETWEEN_PIECES = 1 << 22
_LONGEST_HEADER = 10**8  # As safetensors itself has it.
# In a model's folder, these tell its weights. A model card or a tokenizer may be added freely.
_TELLING = ('*.safetensors', '*model*.bin', 'mmavg.json')
_NO_PART_OF_A_MODEL = re.compile(r'[._].*|checkpoint.*|set_aside|kept')


def fingerprint(path: PathLike) -> str | None:
    """Hash enough of a file or a model's folder to tell it from others. None if it is missing."""
    if os.path.isdir(path):
        return _of_folder(Path(path))
    try:
        with open(path, 'rb') as stream:
            end, weights = _end_of(stream), _checksum_of_weights(stream)
    except OSError:
        return None
    return end if weights is None else f'{end}:{weights:08x}'


def first_part(content: str | None) -> str | None:
    """Cut a fingerprint down to the part that covers the ends of its files."""
    return content and content.partition(':')[0]


def weight_files_in(folder: Path) -> list[Path]:
    """List the files that have a model's weights, in its folder and in those of its parts."""
    parts = [each for each in folder.glob('*/') if not _NO_PART_OF_A_MODEL.fullmatch(each.name)]
    patterns = (*_TELLING, '.metadata')  # That of a distributed checkpoint has an id of its own.
    return sorted(
        file for part in (folder, *parts) for each in patterns for file in part.glob(each)
    )


def _of_folder(folder: Path) -> str | None:
    own = sorted(file for pattern in _TELLING for file in folder.glob(pattern))
    # A named adapter and a pipeline have their files one level down.
    own = own or sorted(file for pattern in _TELLING for file in folder.glob(f'*/{pattern}'))
    own = own or [*folder.glob('__0_0.distcp'), *folder.glob('*/__0_0.distcp')]
    if not own:
        return None
    contents = {file: fingerprint(file) for file in {*own, *weight_files_in(folder)}}
    ends = '+'.join(str(first_part(contents[file])) for file in own)
    whole = ' '.join(str(contents[file]) for file in sorted(contents))
    return f'{ends}:{zlib.crc32(whole.encode()):08x}'


def _end_of(stream: BinaryIO) -> str:
    size = stream.seek(0, os.SEEK_END)
    stream.seek(max(0, size - _TAIL_BYTES))
    return f'{size}-{zlib.crc32(stream.read()):08x}'


def _checksum_of_weights(stream: BinaryIO) -> int | None:
    """Sum pieces of each tensor of a safetensors file, or all of a file of any other format.

    It is None where the file's end tells enough.
    """
    size = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    beginning = stream.read(9)
    if size <= _TAIL_BYTES or beginning.startswith(b'PK'):
        return None
    checksum = 0
    try:
        for offset in _offsets_in_each_tensor(stream, beginning, size):
            stream.seek(offset)
            checksum = zlib.crc32(stream.read(_PIECE_BYTES), checksum)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):  # No safetensors.
        stream.seek(0)
        while block := stream.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _offsets_in_each_tensor(stream: BinaryIO, beginning: bytes, size: int) -> Iterator[int]:
    """Yield where each tensor begins and ends, and points in between in a large one."""
    length = int.from_bytes(beginning[:8], 'little')
    if beginning[8:] != b'{' or length > _LONGEST_HEADER:
        raise ValueError('The file is in another format.')
    stream.seek(8)
    header = json.loads(stream.read(length))
    header.pop('__metadata__', None)
    for entry in header.values():
        first, last = (min(size, 8 + length + offset) for offset in entry['data_offsets'])
        yield from range(first, last, _BYTES_BETWEEN_PIECES)
        if last - first > _PIECE_BYTES:
            yield (first + last) // 2
            yield last - _PIECE_BYTES
