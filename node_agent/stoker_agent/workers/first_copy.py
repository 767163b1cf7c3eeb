"""Among several hosts, a worker waits for the store to fetch a hub's model, so that only one host downloads it."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable

from stoker_agent.host.machine import ModelStore
from stoker_agent.models.sources import is_hub_id, is_on_this_host
from stoker_agent.workers.record import Posting
from stoker_core.report import Progress
from stoker_fleet.stored import Version

KEY_PREFIX = "first-"  # the keeper ends these pulls
_POLL_S = 0.1
_ASK_S = 0.25


class FirstCopy:
    def __init__(self, models: ModelStore, posting: Posting) -> None:
        self._models, self.posting = models, posting
        version = posting.version
        self._source = version.source if version else posting.origin
        self._wanted_id = version.id if version else None
        self.found: Version | None = None
        self.progress: Progress | None = None  # while it waits

    @property
    def folder(self) -> str | None:
        return self._models.folder(self.found.id) if self.found else None

    async def wait_for(self, awaited: Callable[[], Awaitable[Progress | None]]) -> None:
        """For other weights that the worker needs, whose progress it shows as its own."""
        try:
            while progress := await awaited():
                self.progress = progress
                await asyncio.sleep(_ASK_S)
        finally:
            self.progress = None

    async def fetch(self) -> None:
        """If that fails, the worker tries the source itself, and says what is wrong with it."""
        models, source, wanted_id = self._models, self._source, self._wanted_id
        if not models.status().has_peers or (wanted_id and models.folder(wanted_id)):
            return
        if not await asyncio.to_thread(is_hub_id, source) or await is_on_this_host(source, {}, wanted_id):
            return
        key = KEY_PREFIX + (wanted_id or hashlib.sha256(source.encode()).hexdigest()[:12])
        models.start_pull(key, source, wanted_id)
        try:
            while (pull := next((each for each in models.status().pulls if each.key == key), None)) and not pull.error:
                if pull.version:
                    self.found = pull.version
                    return
                self.progress = pull.progress
                await asyncio.sleep(_POLL_S)
        finally:
            self.progress = None
