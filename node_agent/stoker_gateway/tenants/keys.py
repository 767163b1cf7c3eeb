"""The gateway's copy of the lead's keys. It is kept on disk, so that it outlasts both the lead and this process."""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path

import msgspec

from stoker_core.errors import StokerError
from stoker_fleet.api_keys import KEYS_VERSION, RING_WAIT_S, KeyRing, KeyTerms, RingQuery
from stoker_fleet.client.account_client import RING_PATH
from stoker_fleet.client.agent_link import CALL_TIMEOUT_S, AgentLink
from stoker_fleet.saved import read_saved, save

log = logging.getLogger(__name__)

COPY_FILE = "gateway-keys.json"
_FIRST_ANSWER_S = 1.0
_RETRY_S = 0.5


class KnownKeys:
    def __init__(self, node_id: str, directory: Path, lead: AgentLink) -> None:
        self._node_id = node_id
        self._path = directory / COPY_FILE
        self._lead = lead
        self._heard_stamp: str | None = None
        self._terms: dict[str, KeyTerms] = {}  # by key id
        self._problem: str | None = None
        self.ring: KeyRing | None = None  # None until it is known whether there are keys
        try:
            self._use(read_saved(self._path, KeyRing, KEYS_VERSION))
        except StokerError as error:
            log.warning("%s", error)

    @property
    def warnings(self) -> list[str]:
        return [self._problem] if self._problem else []

    def terms_of(self, key_id: str) -> KeyTerms | None:
        return self._terms.get(key_id)

    async def catch_up(self) -> None:
        """Before the first request, since a key may have been revoked while this gateway was down."""
        with suppress(StokerError):
            await self._ask(_FIRST_ANSWER_S)

    async def follow(self) -> None:
        while True:
            try:
                await self._ask(CALL_TIMEOUT_S + (0 if self._heard_stamp is None else RING_WAIT_S))
            except StokerError as error:
                if self.ring is None:
                    self._problem = f"the gateway does not know the fleet's API keys: {error}"
                await asyncio.sleep(_RETRY_S)

    async def _ask(self, timeout_s: float) -> None:
        ring = await self._lead.ask(RING_PATH, RingQuery(self._node_id, self._heard_stamp), KeyRing, timeout_s)
        if ring.version > KEYS_VERSION:
            raise StokerError(f"the lead's have format {ring.version}, and this Stoker reads {KEYS_VERSION}")
        if ring.stamp != self._heard_stamp:
            await self._take(ring)
            self._heard_stamp = ring.stamp

    async def _take(self, ring: KeyRing) -> None:
        if self.ring and self.ring.stamp and not ring.stamp:  # another node leads now, or the lead has lost its disk
            self._problem = f"the lead has no API keys, so the gateway keeps those in {self._path}"
            return
        self._use(ring)
        self._problem = None
        try:
            await asyncio.to_thread(save, self._path, msgspec.json.encode(ring))
        except StokerError as error:
            self._problem = f"after a restart, the gateway will need the lead for its API keys: {error}"
            with suppress(OSError):
                self._path.unlink()  # the old copy would bring revoked keys back

    def _use(self, ring: KeyRing | None) -> None:
        self.ring = ring
        self._terms = {key.id: key.terms for key in ring.keys.values()} if ring else {}
