"""Where a pull turns first: this host, its peers, or the source."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from stoker_agent.models.catalog import Entry
from stoker_agent.models.files import in_thread
from stoker_agent.models.gathering import Gathering
from stoker_agent.models.lending import Lender, Standing, manifest_of
from stoker_agent.models.peer_wire import Part, Want
from stoker_agent.models.peers import Peers, Throttle
from stoker_agent.models.pulling import stage
from stoker_agent.models.sources import Stored, is_hub_id, is_on_this_host, pinned
from stoker_agent.models.staging import Staging
from stoker_core.errors import StokerError
from stoker_core.report import OnProgress, Progress


class Sharing:
    def __init__(self, node_id: str, peers: Peers, lender: Lender, stored: Stored) -> None:
        self._node_id, self._peers, self._lender, self._stored = node_id, peers, lender, stored
        self._throttle = Throttle(peers.bytes_per_s)

    @asynccontextmanager
    async def staged(
        self, want: Want, staging: Staging, on_progress: OnProgress, on_sender: Callable[[str], None]
    ) -> AsyncIterator[Entry]:
        """Install the entry inside the block, or peers would for a moment find no node that has it."""
        on_progress(Progress("checking"))
        from_hub = await in_thread(lambda: is_hub_id(want.source))
        if want.version_id is None:
            # A folder's path, or a branch, says nothing of what a peer found there.
            if not from_hub or (source := await pinned(want.source)) is None:
                yield await stage(want.source, None, staging, self._stored, on_progress)
                return
            want = Want(source)
        standing = Standing(want, staging.folder)

        def show(progress: Progress) -> None:
            standing.done_bytes = progress.done_bytes
            on_progress(progress)

        def offer(entry: Entry) -> None:
            standing.manifest = manifest_of(entry)

        async def read_source() -> Entry:
            standing.part = Part.READING
            return await stage(want.source, want.version_id, staging, self._stored, show, offer if from_hub else None)

        gathering = Gathering(self._node_id, self._peers, self._throttle, standing, staging, show, on_sender)
        with self._lender.showing(standing):
            if from_hub:
                is_here = await is_on_this_host(want.source, self._stored(), want.version_id)
                entry = (None if is_here else await gathering.run()) or await read_source()
            else:
                try:
                    entry = await read_source()
                except StokerError:  # the folder is not on this host, or holds another version by now
                    standing.part = Part.FOLLOWING
                    if (gathered := await gathering.run()) is None:
                        raise
                    entry = gathered
            yield entry
