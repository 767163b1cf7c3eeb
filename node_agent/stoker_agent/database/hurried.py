"""Lets the event loop call a store on another host, and bounds how long that can hold it."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from stoker_agent.database.interface import StoreError

PATIENCE_S = 1.5
_REST_S = 3.0

Result = TypeVar("Result")


class Hurried:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "ledger")
        self._late: Future[Any] | None = None
        self._rests_until_s = 0.0
        self._finished = False

    def call(self, work: Callable[[], Result]) -> Result:
        """Work that is given up on goes on by itself. Until a while after, calls fail at once."""
        if self._finished:
            raise StoreError("the lead has closed its ledger; try again")
        if self._late is None or (self._late.done() and time.monotonic() > self._rests_until_s):
            future = self._thread.submit(work)
            try:
                return future.result(PATIENCE_S)
            except TimeoutError:
                self._late, self._rests_until_s = future, time.monotonic() + _REST_S
        raise StoreError("the store does not answer")

    def finish(self, last: Callable[[], None]) -> None:
        """Does not wait for it."""
        self._finished = True
        self._thread.submit(last)
        self._thread.shutdown(wait=False)
