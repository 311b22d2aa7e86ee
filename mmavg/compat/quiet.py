"""Keeping MMEngine's and pycocotools' long print-outs off the terminal, and in the log file.

Can go when MMEngine has a log level for each handler.
"""

from __future__ import annotations

import logging
import re
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Iterator

from mmengine.logging import MMLogger, print_log

from mmavg.compat.patching import replaced

_COCO = 'pycocotools: '
_ROUTINE = re.compile(
    r'\n-+\nSystem environment|Config:\n|Hooks will be executed|Distributed training is not used'
    r'|paramwise_options|Exp name:|Evaluating \w+\.\.\.|Loads checkpoint by|Load checkpoint from'
    r'|load model from|Using env variable|Can not find env variable|Validating the '
    rf'|Name of parameter|\n\S+ - torch\.Size|{_COCO}'
)


def _is_news(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING or not _ROUTINE.match(record.getMessage())


def _to_the_log(*parts: object, **ignored: object) -> None:
    print_log(_COCO + ' '.join(map(str, parts)), 'current')


@contextmanager
def quiet_terminal() -> Iterator[None]:
    build = MMLogger.__init__
    with ExitStack() as stack:

        def quieten(logger: MMLogger) -> None:
            for handler in logger.handlers:
                if not isinstance(handler, logging.FileHandler):
                    handler.addFilter(_is_news)
                    stack.callback(handler.removeFilter, _is_news)

        def build_quiet(logger: MMLogger, *args: Any, **kwargs: Any) -> None:
            build(logger, *args, **kwargs)
            quieten(logger)

        quieten(MMLogger.get_current_instance())
        stack.enter_context(replaced(MMLogger, '__init__', build_quiet))
        for module in ('coco', 'cocoeval') if find_spec('pycocotools') else ():
            stack.enter_context(
                replaced(import_module(f'pycocotools.{module}'), 'print', _to_the_log)
            )
        yield
