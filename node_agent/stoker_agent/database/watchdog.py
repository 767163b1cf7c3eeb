"""Bounds a wait on a socket. A frozen server's kernel goes on acknowledging, so no TCP time-out would."""

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_LOOK_S = 0.2


class Watchdog:
    def __init__(self, descriptor: int) -> None:
        self.has_cut = False
        self._socket = socket.socket(fileno=os.dup(descriptor))  # the client may close its own at any time
        self._deadline_s: float | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="store-watchdog", daemon=True).start()

    @contextmanager
    def within(self, patience_s: float) -> Iterator[None]:
        """Beyond it, the socket is shut, which wakes whoever waits on it."""
        self._deadline_s = time.monotonic() + patience_s
        try:
            yield
        finally:
            self._deadline_s = None

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        with self._socket:
            while not self._closed.wait(_LOOK_S):
                if (deadline_s := self._deadline_s) is not None and time.monotonic() > deadline_s:
                    self.has_cut = True
                    with suppress(OSError):
                        self._socket.shutdown(socket.SHUT_RDWR)
