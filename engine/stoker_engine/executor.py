"""Keeps steps and copies off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from stoker_core.scheduling.cache import Blocks
from stoker_core.scheduling.plan import Plan, StepResult
from stoker_core.tiers.tier import Pieces

if TYPE_CHECKING:
    from stoker_engine.runner import Runner

Result = TypeVar("Result")


class ThreadedExecutor:
    """For a worker with one rank."""

    def __init__(self, runner: "Runner", step_thread: ThreadPoolExecutor) -> None:
        """`step_thread` must be the one that built the runner: it holds the current device and the thread count."""
        self._runner = runner
        self._step_thread = step_thread
        self._copy_threads = ThreadPoolExecutor(2, "kv-copy")

    @property
    def progress(self) -> int:
        return self._runner.pulse.progress

    async def execute(self, plan: Plan) -> StepResult:
        return await asyncio.wrap_future(self._step_thread.submit(self._runner.execute, plan))

    async def read_blocks(self, blocks: Blocks, into: Pieces) -> None:
        await self.copy(lambda: self._runner.store.read_blocks(blocks, into))

    async def write_blocks(self, blocks: Blocks, data: Pieces) -> None:
        await self.copy(lambda: self._runner.store.write_blocks(blocks, data))

    async def copy(self, work: Callable[[], Result]) -> Result:
        copying = asyncio.wrap_future(self._copy_threads.submit(work))
        try:
            return await asyncio.shield(copying)
        finally:
            # A thread cannot be cancelled, and the caller is about to give its blocks and staging to someone else.
            await outlast(copying)


class OverlappedExecutor(ThreadedExecutor):
    """Takes a second plan while the device works on the first: one thread launches, and another waits."""

    def __init__(self, runner: "Runner", step_thread: ThreadPoolExecutor) -> None:
        super().__init__(runner, step_thread)
        self._waiting_thread = ThreadPoolExecutor(1, "step-end")

    async def execute(self, plan: Plan) -> StepResult:
        launched = self._step_thread.submit(self._runner.launch, plan)
        return await asyncio.wrap_future(self._waiting_thread.submit(lambda: self._runner.finish(launched.result())))


async def outlast(work: asyncio.Future[Any]) -> None:
    """Wait for its end, even if cancelled."""
    while not work.done():
        with suppress(asyncio.CancelledError):
            await asyncio.wait([work])
    if not work.cancelled():
        work.exception()  # which its waiter has raised already, or no longer wants
