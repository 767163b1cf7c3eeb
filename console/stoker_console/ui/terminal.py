"""A terminal that may hang up at any moment."""

import os
import sys
from typing import Any, TextIO

from textual.drivers.linux_driver import LinuxDriver


class HangUpDriver(LinuxDriver):
    """Textual's writer thread dies of a failed write. Its queue then fills, and the app blocks for good."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        assert sys.__stderr__
        self._file = _Forgiving(sys.__stderr__)  # type: ignore[assignment]  # it has all that the writer uses


class _Forgiving:
    def __init__(self, file: TextIO) -> None:
        self._file = file

    def write(self, text: str) -> None:
        try:
            self._file.write(text)
        except OSError:
            self._go_quiet()

    def flush(self) -> None:
        try:
            self._file.flush()
        except OSError:
            self._go_quiet()

    def fileno(self) -> int:
        return self._file.fileno()

    def _go_quiet(self) -> None:
        """So that nothing printed on the way out fails either."""
        nowhere = os.open(os.devnull, os.O_WRONLY)
        for stream in (sys.__stdout__, self._file):
            if stream:
                os.dup2(nowhere, stream.fileno())
        os.close(nowhere)
