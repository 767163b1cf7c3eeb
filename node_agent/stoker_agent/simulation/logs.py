"""Many agents and workers share this process, and each still has a log file of its own."""

import logging
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path

log_file: ContextVar[Path | None] = ContextVar("log_file", default=None)  # tasks inherit it from whoever starts them


def split_logs() -> None:
    """Call it once logging is configured."""

    def divert(handler: logging.Handler, record: logging.LogRecord) -> bool:
        if (path := log_file.get()) is None:
            return True
        # Lines are rare, and hundreds of open files would crowd out the sockets.
        with suppress(OSError), path.open("a", errors="replace") as file:
            file.write(handler.format(record) + "\n")
        return False

    for handler in logging.getLogger().handlers:
        handler.addFilter(partial(divert, handler))
