"""Keeping MMEngine's and pycocotools' long print-outs off the terminal, and in the log file.

Can go when MMEngine has a log level for each handler.
"""

from __future__ import annotations

import logging
import re
import warnings
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Iterator

from mmengine.logging import MMLogger, print_log

from mmavg.compat.patching import replaced

_COCO = 'pycocotools: '
_ROUTINE = re.compile(
    r'(\[\S+\] )?(\n-+\nSystem environment|Config:\n|Hooks will be executed'
    r'|Distributed training is not used|paramwise_options|Exp name:|Evaluating \w+\.\.\.'
    r'|Loads checkpoint by|Load checkpoint from|load model from|Using env variable'
    r'|Can not find env variable|Name of parameter|\n\S+ - torch\.Size|\w+_copypaste:'
    r'|\S+ is duplicate\. It is skipped'
    rf'|"(FileClient" will be|HardDiskBackend" is the alias)|{_COCO})'
)


class _News(logging.Filter):
    """Lets through what is no routine, and each warning once."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()

    def is_new(self, text: str) -> bool:
        was_seen = text in self._seen
        self._seen.add(text)
        return not was_seen

    def filter(self, record: logging.LogRecord) -> bool:
        text = record.getMessage()
        return not _ROUTINE.match(text) and (record.levelno < logging.WARNING or self.is_new(text))


def _to_the_log(*parts: object, **ignored: object) -> None:
    print_log(_COCO + ' '.join(map(str, parts)), 'current')


@contextmanager
def quiet_terminal() -> Iterator[None]:
    build, show, news = MMLogger.__init__, warnings.showwarning, _News()
    with ExitStack() as stack:

        def quieten(logger: MMLogger) -> None:
            for handler in logger.handlers:
                if not isinstance(handler, logging.FileHandler):
                    handler.addFilter(news)
                    stack.callback(handler.removeFilter, news)

        def build_quiet(logger: MMLogger, *args: Any, **kwargs: Any) -> None:
            build(logger, *args, **kwargs)
            quieten(logger)

        def show_once(message: Warning | str, *args: Any, **kwargs: Any) -> None:
            # Python forgets what it has shown whenever a library changes a filter.
            if news.is_new(str(message)):
                show(message, *args, **kwargs)

        stack.enter_context(replaced(warnings, 'showwarning', show_once))
        quieten(MMLogger.get_current_instance())
        stack.enter_context(replaced(MMLogger, '__init__', build_quiet))
        for module in ('coco', 'cocoeval') if find_spec('pycocotools') else ():
            stack.enter_context(
                replaced(import_module(f'pycocotools.{module}'), 'print', _to_the_log)
            )
        yield
