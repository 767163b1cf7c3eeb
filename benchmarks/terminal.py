"""The real `stoker console` in a pseudo-terminal, timed from the terminal's side."""

import fcntl
import os
import pty
import random
import re
import select
import struct
import subprocess
import sys
import termios
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

_MOVE = re.compile(rb"\x1b\[(\d+);\d+H")
_STYLE = re.compile(rb"\x1b\[[0-9;?]*[a-zA-Z]")
_CURSOR = re.compile(r"(?:^|│)► ?([^\s│]+)")
_FRAME_GAP_S = 0.004  # a frame comes in pieces, closer together than this


class Terminal:
    """The console paints whole rows, so the last thing written to each row is what it shows."""

    def __init__(self, descriptor: int, pid: int) -> None:
        self._descriptor, self.process = descriptor, psutil.Process(pid)
        self._rows: dict[int, bytes] = {}
        self._row = 0

    def text(self) -> dict[int, str]:
        return {row: _STYLE.sub(b"", raw).decode(errors="replace") for row, raw in self._rows.items()}

    def tabs(self) -> bytes:
        """With their styles, which tell the open one."""
        return self._rows.get(2, b"").partition(b"Try")[0]

    def cursor(self) -> list[tuple[int, str]]:
        return sorted((row, match[1]) for row, line in self.text().items() if (match := _CURSOR.search(line)))

    def read_frame(self, wait_s: float) -> float | None:
        """When its last byte came."""
        frame, ended_s = b"", None
        while select.select([self._descriptor], [], [], _FRAME_GAP_S if frame else max(wait_s, 0))[0]:
            frame += os.read(self._descriptor, 2**16)
            ended_s = time.perf_counter()
        rest, *moves = _MOVE.split(frame)
        self._rows[self._row] = (self._rows.get(self._row, b"") + rest)[-(2**16) :]
        for row, content in zip(moves[::2], moves[1::2], strict=True):
            if _STYLE.sub(b"", content).strip(b"\r\n"):  # not the cursor being parked
                self._row, self._rows[int(row)] = int(row), content
        return ended_s

    def watch(self, seconds: float) -> None:
        deadline_s = time.perf_counter() + seconds
        while (left_s := deadline_s - time.perf_counter()) > 0:
            self.read_frame(left_s)

    def until(self, shown: Callable[[], bool], patience_s: float) -> float | None:
        deadline_s = time.perf_counter() + patience_s
        while (left_s := deadline_s - time.perf_counter()) > 0:
            if (ended_s := self.read_frame(left_s)) and shown():
                return ended_s
        return None

    def type(self, keys: str) -> None:
        os.write(self._descriptor, keys.encode())

    def press(self, key: str, effect: Callable[[], object], patience_s: float) -> float | None:
        """The seconds until `effect` changes."""
        self.watch(random.uniform(0.05, 0.25))  # so that keys meet refreshes as often as a person's would
        before, pressed_s = effect(), time.perf_counter()
        self.type(key)
        painted_s = self.until(lambda: effect() != before, patience_s)
        return painted_s and painted_s - pressed_s


@contextmanager
def console_on(fleet_file: Path, columns: int, rows: int) -> Iterator[Terminal]:
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))
    environment = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES", "NO_COLOR")}
    environment |= {"TERM": "xterm-256color", "LC_ALL": "C.UTF-8"}
    command = [sys.executable, "-m", "stoker_console", "console", "--fleet", str(fleet_file)]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        try:
            yield Terminal(ours, process.pid)
        finally:
            process.kill()
            os.close(ours)
