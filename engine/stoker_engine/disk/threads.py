"""Runs blocking calls with a deadline. A call that hangs keeps its thread, and none is started behind it."""

import asyncio
import errno
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")


class Threads:
    def __init__(self, count: int, deadline_s: float) -> None:
        self._pool = ThreadPoolExecutor(count, "disk")
        self._free = asyncio.Semaphore(count)
        self._deadline_s = deadline_s
        self._closed = False
        self.complaint = f"it has not answered in {deadline_s:g} s"
        self._due_s: dict[asyncio.Future[Any], float] = {}

    @property
    def hung(self) -> bool:
        return any(call.get_loop().time() >= due_s for call, due_s in self._due_s.items())

    async def run(self, function: Callable[[], Result]) -> Result:
        if not self.hung:
            try:
                async with asyncio.timeout(self._deadline_s) as deadline:
                    await self._free.acquire()
                    if self._closed:
                        self._free.release()
                        raise OSError(errno.ESHUTDOWN, "the worker is stopping")
                    call = asyncio.get_running_loop().run_in_executor(self._pool, function)
                    self._due_s[call] = deadline.when() or 0.0
                    call.add_done_callback(self._ended)
                    return await asyncio.shield(call)
            except TimeoutError:
                if not deadline.expired():
                    raise
        raise TimeoutError(errno.ETIMEDOUT, self.complaint)

    def close(self, last: Callable[[], None] = lambda: None) -> asyncio.Future[None]:
        """With one thread, `last` runs after any call that is still running."""
        self._closed = True
        done = asyncio.get_running_loop().run_in_executor(self._pool, last)
        self._pool.shutdown(wait=False)
        return done

    def _ended(self, call: asyncio.Future[Any]) -> None:
        del self._due_s[call]
        self._free.release()
        if not call.cancelled():
            call.exception()  # its caller may have gone, and asyncio would log it as unseen
