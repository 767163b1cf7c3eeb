"""Threads for one kind of work on prompts, away from the event loop that relays every stream."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar, TypeVarTuple

from stoker_gateway.refusals import overloaded

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")


class Lane:
    def __init__(self, name: str, threads: int, max_waiting: int, waiters: str) -> None:
        """`waiters` follows their number in a refusal."""
        self._threads = ThreadPoolExecutor(threads, name)
        self._max_waiting, self._waiters = max_waiting, waiters
        self._waiting = 0

    @contextmanager
    def place(self) -> Iterator[None]:
        """Hold one while calling `run`."""
        if self._waiting >= self._max_waiting:
            raise overloaded(f"{self._waiting} {self._waiters}")
        self._waiting += 1
        try:
            yield
        finally:
            self._waiting -= 1

    async def run(self, work: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        return await asyncio.wrap_future(self._threads.submit(work, *arguments))
