"""Naming the annotation file that a library failed to read, which its own errors do not."""

from __future__ import annotations

import traceback
from contextlib import contextmanager
from typing import Iterator

from mmavg.errors import InputError, one_line


@contextmanager
def naming_annotation_files() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AssertionError, RecursionError) as error:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            path = frame.f_locals.get('annotation_file')  # Of pycocotools and its forks.
            if frame.f_code.co_name == 'load_data_list':
                path = getattr(frame.f_locals.get('self'), 'ann_file', None)
            if path and isinstance(path, str):
                raise InputError(
                    f'Cannot read the annotation file {path} ({one_line(error)}). It must be UTF-8 '
                    "without a byte-order mark, and in the data set's format."
                ) from error
        raise
