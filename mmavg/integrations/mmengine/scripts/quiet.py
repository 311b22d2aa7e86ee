"""Keeping MMEngine's and pycocotools' long print-outs off the terminal, and in the log file.

Can go when MMEngine has a log level for each handler.
"""

from __future__ import annotations

import logging
import re
import sys
import warnings
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any, Iterator, TextIO

from mmengine.logging import MMLogger, print_log

from mmavg.utils.patching import replaced

_COCO = 'pycocotools: '
_ROUTINE = re.compile(
    r'(\[\S+\] )?(\n-+\nSystem environment|Config:\n|Hooks will be executed'
    r'|Distributed training is not used|paramwise_options|Exp name:'
    r'|Loads checkpoint by|Load checkpoint from|load model from|Using env variable'
    r'|Can not find env variable|Name of parameter|\n\S+ - torch\.Size'
    r'|\S+ is duplicate\. It is skipped'
    r'|"(FileClient" will be|HardDiskBackend" is the alias))'
)
_OF_THE_EVALUATOR = re.compile(rf'(\[\S+\] )?(Evaluating \w+\.\.\.|\w+_copypaste:|{_COCO})')
_OF_PYCOCOTOOLS = re.compile(
    r'loading annotations into|D(one|ONE) \(t=|creating index|index created|Loading and preparing'
    r'|Running per image|Evaluate annotation type|Accumulating evaluation'
    r'| Average (Precision|Recall) '
)


class _News(logging.Filter):
    """Lets through what is no routine, and each warning once."""

    def __init__(self, show_evaluator: bool) -> None:
        super().__init__()
        self._show_evaluator = show_evaluator
        self._seen: set[str] = set()

    def is_new(self, text: str) -> bool:
        """Tell whether this text comes for the first time."""
        was_seen = text in self._seen
        self._seen.add(text)
        return not was_seen

    def filter(self, record: logging.LogRecord) -> bool:
        """Tell whether the record is to be shown."""
        text = record.getMessage()
        if _ROUTINE.match(text):
            return False
        if _OF_THE_EVALUATOR.match(text):
            return self._show_evaluator
        return record.levelno < logging.WARNING or self.is_new(text)


class _Stdout:
    """Sends pycocotools' lines, which it prints, to the log file."""

    def __init__(self, terminal: TextIO) -> None:
        self._terminal = terminal
        self._was_diverted = False

    def write(self, text: str) -> int:
        """Send the text to the log file if it is pycocotools', and else to the terminal."""
        is_its_newline = self._was_diverted and text == '\n'  # `print` writes that separately.
        self._was_diverted = bool(_OF_PYCOCOTOOLS.match(text))
        if self._was_diverted:
            print_log(_COCO + text, 'current')
        return len(text) if self._was_diverted or is_its_newline else self._terminal.write(text)

    def __getattr__(self, name: str) -> object:
        return getattr(self._terminal, name)


@contextmanager
def quiet_terminal(show_evaluator: bool) -> Iterator[None]:
    """Keep routine messages off the terminal.

    A training repeats the evaluator's pages at each validation, but in a test they are the result.
    """
    build, show, news = MMLogger.__init__, warnings.showwarning, _News(show_evaluator)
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
        if not show_evaluator:
            stack.enter_context(redirect_stdout(_Stdout(sys.stdout)))  # type: ignore[type-var]
        yield
