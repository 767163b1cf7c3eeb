"""Brings in the KV that admitted requests wait for, each on a task of its own."""

import asyncio
import logging
from collections.abc import Callable, Container
from dataclasses import dataclass, field

from stoker_core.cost import StepRecorder
from stoker_core.kv_format import KvFormat
from stoker_core.protocol import Pull
from stoker_core.scheduling.fetch import Fetch, Restore
from stoker_core.serving.transfer import BlockMover, KvSource, TransferError
from stoker_core.tiers.restorer import Restorer

log = logging.getLogger(__name__)


@dataclass
class Fetches:
    kv_format: KvFormat
    mover: BlockMover
    source: KvSource
    restorer: Restorer
    recorder: StepRecorder
    on_pull: Callable[[Fetch, Pull], None]
    on_end: Callable[[], None]
    failed_transfers: int = 0
    _tasks: dict[str, asyncio.Task[None]] = field(default_factory=dict)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._tasks

    def start(self, fetch: Fetch | Restore, tasks: asyncio.TaskGroup) -> None:
        def end(_: object) -> None:
            # A callback, because a task that is cancelled before it starts runs none of its own code.
            fetch.end()
            del self._tasks[fetch.request_id]
            self.on_end()

        task = self._tasks[fetch.request_id] = tasks.create_task(self._fetch(fetch))
        task.add_done_callback(end)

    def cancel(self, request_id: str) -> None:
        if task := self._tasks.get(request_id):
            task.cancel()

    def cancel_all_but(self, request_ids: Container[str]) -> None:
        for request_id, task in self._tasks.items():
            if request_id not in request_ids and not task.cancelling():  # a second could cut a copy's ending short
                task.cancel()

    async def _fetch(self, fetch: Fetch | Restore) -> None:
        if isinstance(fetch, Restore):
            await self.restorer.restore(fetch)
            return
        await self.restorer.restore_from_host(fetch.by_name())
        if fetch.missing_blocks and not await self._pull(fetch):
            await self.restorer.restore(fetch.by_name())

    async def _pull(self, fetch: Fetch) -> bool:
        now_s = asyncio.get_running_loop().time
        began_s, failure = now_s(), None
        tokens = fetch.missing_blocks * self.kv_format.block_size
        try:
            await self.mover.bring_in(fetch, self.source)
            self.recorder.add_fetch(tokens, now_s() - began_s)
        except TransferError as error:
            self.failed_transfers += 1
            log.warning("computing %d blocks of %s here: %s", fetch.missing_blocks, fetch.request_id, error)
            failure = str(error) or "the transfer failed"
        self.on_pull(fetch, Pull(now_s() - began_s, fetch.moved_bytes, failure))
        return failure is None
