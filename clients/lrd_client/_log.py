"""The `lrd` logger: one line on stderr, without touching the program's own logging set-up."""

import logging
import sys
from contextlib import suppress

from lrd._text import plain

log = logging.getLogger("lrd")


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not (log.propagate and any(_shows(handler, record) for handler in logging.root.handlers)):
            warning = "warning: " if record.levelno >= logging.WARNING else ""
            with suppress(OSError, ValueError, AttributeError):  # stderr may be closed or None
                sys.stderr.write(f"lrd: {warning}{plain(record.getMessage())}\n")


def _shows(handler: logging.Handler, record: logging.LogRecord) -> bool:
    return getattr(handler, "stream", None) in (sys.stderr, sys.stdout) and record.levelno >= handler.level


log.addHandler(_Stderr())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)
