"""One pull's dealings with its peers."""

import asyncio
import logging
import random
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

import aiohttp

from stoker_agent.models.catalog import Blob, Entry
from stoker_agent.models.files import in_thread, size_of
from stoker_agent.models.lending import Standing
from stoker_agent.models.origin import Outline, Tally
from stoker_agent.models.peer_wire import STOCK_PATH, Manifest, Part, Stock, StockQuery
from stoker_agent.models.peers import Peer, Peers, Throttle
from stoker_agent.models.receiving import Attempt, Receipt
from stoker_agent.models.staging import Staging
from stoker_agent.models.swarming import Stocks, next_part, senders_of
from stoker_core.checkpoint.source import SMALL_FILES
from stoker_core.errors import StokerError
from stoker_core.report import OnProgress, Progress
from stoker_fleet.client.agent_link import AgentLink
from stoker_fleet.stored import SourceFacts

log = logging.getLogger(__name__)

PHASE = "from peers"
MAX_CUTS = 3  # by one peer
PATIENCE_S = 120.0  # while neither this pull nor any peer's advances
LOOK_S = 0.25
_LOOK_S_PER_PEER = 0.02  # so that an agent is asked at most 50 times a second, however large the fleet
_ASK_WAIT_S = 5.0
_SKIP_SILENT_S = 30.0
_LANES = 2
_FAULTS = {Attempt.CUT: "keeps breaking off", Attempt.STALLED: "has stalled", Attempt.WRONG: "sent wrong bytes"}


class Gathering:
    def __init__(
        self,
        node_id: str,
        peers: Peers,
        throttle: Throttle,
        standing: Standing,
        staging: Staging,
        on_progress: OnProgress,
        on_sender: Callable[[str], None],
    ) -> None:
        self._node_id, self._peers, self._throttle = node_id, peers, throttle
        self._standing, self._staging = standing, staging
        self._on_progress, self._on_sender = on_progress, on_sender
        self._look_s = max(LOOK_S, _LOOK_S_PER_PEER * len(peers.others))
        self._cuts: Counter[Peer] = Counter()
        self._shunned: set[Peer] = set()
        self._silent_until_s: dict[Peer, float] = {}
        self._manifest: Manifest | None = None
        self._missing: dict[str, Receipt] = {}  # by checksum
        self._lanes: dict[str, asyncio.Task[None]] = {}  # likewise
        self._asked: Counter[Peer] = Counter()  # for files that are under way

    async def run(self) -> Entry | None:
        """None when it is for this node to read the source. What has come by then stays in the staging."""
        async with self._peers.open_session() as session:
            try:
                return await self._gather(session)
            finally:
                for lane in self._lanes.values():
                    lane.cancel()
                await asyncio.gather(*self._lanes.values(), return_exceptions=True)

    async def _gather(self, session: aiohttp.ClientSession) -> Entry | None:
        standing, activity, active_s = self._standing, None, time.monotonic()
        while True:
            stocks = await self._look(session)
            if self._manifest is None:
                await self._adopt_manifest(stocks)
            self._start_lanes(session, stocks)
            if self._manifest and not self._missing:
                if entry := await in_thread(partial(self._checked_entry, self._manifest)):
                    return entry
                log.warning("a peer's list of files is not that of version %s", self._manifest.version.id)
                standing.manifest = None
                return None
            now = (standing.done_bytes, sum(stock.done_bytes for stock in stocks.values()))
            if now != activity or self._lanes:
                activity, active_s = now, time.monotonic()
            if self._lanes or any(not stock.blobs.isdisjoint(self._missing) for stock in stocks.values()):
                standing.part = Part.FOLLOWING
            else:
                before, standing.part = standing.part, next_part(self._node_id, standing.part, stocks)
                if (before, standing.part) == (Part.FOLLOWING, Part.CLAIMING):
                    continue
            if standing.part is Part.READING or time.monotonic() - active_s > PATIENCE_S:
                return None
            if self._manifest is None:
                self._on_progress(Progress(PHASE))
            await self._rest()

    async def _look(self, session: aiohttp.ClientSession) -> Stocks:
        """A claim is put to every peer, even one that has lately been silent."""
        query, stocks = StockQuery(self._standing.want, self._manifest is None), {}

        async def ask(peer: Peer) -> None:
            try:
                stocks[peer] = await AgentLink(peer.id, peer.url, session).ask(STOCK_PATH, query, Stock, _ASK_WAIT_S)
                self._silent_until_s.pop(peer, None)
            except StokerError as error:
                if isinstance(error.__cause__, TimeoutError):  # it would hold up every look
                    self._silent_until_s[peer] = time.monotonic() + _SKIP_SILENT_S

        now_s, claims = time.monotonic(), self._standing.part is Part.CLAIMING
        trusted = (peer for peer in self._peers.others if peer not in self._shunned)
        await asyncio.gather(*(ask(peer) for peer in trusted if claims or self._silent_until_s.get(peer, 0) <= now_s))
        return stocks

    async def _adopt_manifest(self, stocks: Stocks) -> None:
        offered = (stock.manifest for stock in stocks.values() if stock.manifest)
        want, staging = self._standing.want, self._staging
        manifest = next((each for each in offered if want.agrees_with(each.version.source, each.version.id)), None)
        if manifest is None:
            return
        sizes = dict(random.sample(sorted(manifest.files.values()), len(manifest.files)))  # each node its own order
        tally = Tally(PHASE, sizes, self._on_progress)

        def take_stock() -> dict[str, Receipt]:
            missing, needed_bytes = {}, 0
            for sha256, size_bytes in sizes.items():
                if staging.has(blob := Blob(sha256, size_bytes)):
                    tally.reach(sha256, size_bytes)
                else:
                    missing[sha256] = Receipt(blob, staging, self._throttle, partial(tally.reach, sha256))
                    needed_bytes += max(0, size_bytes - (size_of(missing[sha256].path) or 0))
            staging.require_room(needed_bytes, want.source)
            return missing

        self._missing = await in_thread(take_stock)
        self._manifest = self._standing.manifest = manifest

    def _start_lanes(self, session: aiohttp.ClientSession, stocks: Stocks) -> None:
        """The rarest files first, each from the least busy peer."""
        for sha256 in [sha256 for sha256, lane in self._lanes.items() if lane.done()]:
            self._lanes.pop(sha256).result()
        stocks = {peer: stock for peer, stock in stocks.items() if peer not in self._shunned}
        idle = (sha256 for sha256 in self._missing if sha256 not in self._lanes)
        choices = {sha256: senders_of(sha256, self._node_id, self._peers.zone, stocks) for sha256 in idle}
        offered = sorted(filter(choices.get, choices), key=lambda sha256: len(choices[sha256]))

        def reluctance(peer: Peer) -> tuple[float, ...]:
            return self._cuts[peer], stocks[peer].sending + self._asked[peer], random.random()

        for sha256 in sorted(offered, key=lambda each: min(map(reluctance, choices[each]))[:2])[
            : _LANES - len(self._lanes)
        ]:
            peer = min(choices[sha256], key=reluctance)
            self._asked[peer] += 1
            self._lanes[sha256] = asyncio.create_task(self._take(session, sha256, peer))

    async def _take(self, session: aiohttp.ClientSession, sha256: str, peer: Peer) -> None:
        attempt = await self._missing[sha256].attempt(session, peer)
        self._asked[peer] -= 1
        if attempt is Attempt.DONE:
            del self._missing[sha256]
            self._on_sender(peer.id)
            return
        self._cuts[peer] += attempt is Attempt.CUT
        if attempt in (Attempt.STALLED, Attempt.WRONG) or (attempt is Attempt.CUT and self._cuts[peer] >= MAX_CUTS):
            log.warning("%s %s, so the pull of %s avoids it", peer.id, _FAULTS[attempt], self._standing.want.source)
            self._shunned.add(peer)
        else:
            await asyncio.sleep(self._look_s)

    async def _rest(self) -> None:
        if self._lanes:
            wait_s = None if len(self._lanes) in (_LANES, len(self._missing)) else self._look_s
            await asyncio.wait(self._lanes.values(), timeout=wait_s, return_when=asyncio.FIRST_COMPLETED)
        else:
            await asyncio.sleep(self._look_s)

    def _checked_entry(self, manifest: Manifest) -> Entry | None:
        """Each file has its checksum. A version's id is a hash of those, so it vouches for the list itself."""
        files, version = {name: Blob(*blob) for name, blob in sorted(manifest.files.items())}, manifest.version
        small = {
            name: (self._staging.folder / files[name].sha256).read_bytes() for name in SMALL_FILES if name in files
        }
        checksums = {name: blob.sha256 for name, blob in files.items() if name not in small}
        outline = Outline(SourceFacts(version.source, "", version.weight_bytes), small, checksums)
        if "config.json" in small and outline.version_id(checksums) == version.id:
            return Entry(version, files, time.time())
        return None
