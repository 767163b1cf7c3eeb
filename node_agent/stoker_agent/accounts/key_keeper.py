"""Keeps the API keys, and hands each change to the gateways."""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from stoker_core.errors import StokerError
from stoker_fleet.api_keys import (
    KEYS_VERSION,
    MAX_KEYS,
    RING_WAIT_S,
    SPREAD_WAIT_S,
    ApiKey,
    KeyChange,
    KeyCreation,
    KeyList,
    KeyRevocation,
    KeyRing,
    Opening,
    RingQuery,
    key_words,
    limit_words,
)
from stoker_fleet.saved import read_saved, save

KEYS_FILE = "keys.json"


class KeyKeeper:
    def __init__(self, directory: Path, gateway_nodes: Iterable[str], journal: Callable[[str, str], None]) -> None:
        """`journal` takes what was done, and who asked."""
        self._path = directory / KEYS_FILE
        self._journal = journal
        self._ring: KeyRing | None = None
        self._stamps: dict[str, str | None] = dict.fromkeys(gateway_nodes)  # of the ring that each has
        self._news = asyncio.Event()

    @property
    def ring(self) -> KeyRing:
        """A file that cannot be read raises, and so is never taken for one with no keys."""
        if self._ring is None:
            self._ring = read_saved(self._path, KeyRing, KEYS_VERSION) or KeyRing()
        return self._ring

    async def listed(self, _: None) -> KeyList:
        return KeyList(self.ring.required, list(self.ring.keys.values()))

    async def next_ring(self, query: RingQuery) -> KeyRing:
        """Waits for one that the gateway lacks. If none comes, the answer has only the stamp."""
        if query.node in self._stamps:
            self._stamps[query.node] = query.stamp
            self._announce()
        await self._wait_until(lambda: self.ring.stamp != query.stamp, RING_WAIT_S)
        return replace(self.ring, keys={}) if self.ring.stamp == query.stamp else self.ring

    async def create(self, creation: KeyCreation) -> KeyChange:
        keys = dict(self.ring.keys)
        if creation.digest in keys or any(key.id == creation.id for key in keys.values()):
            raise StokerError(f"there is a key {creation.id} already; try again")
        if len(keys) >= MAX_KEYS:
            if (revoked := next((digest for digest, key in keys.items() if key.revoked_at), None)) is None:
                raise StokerError(f"a fleet has at most {MAX_KEYS:,} keys; revoke one first")
            del keys[revoked]
        key = keys[creation.digest] = ApiKey(creation.id, creation.terms, time.time(), creation.actor)
        said = f"key {key_words(key)} created, with {limit_words(key.terms)}"
        return await self._change(KeyRing(required=True, keys=keys), key, said, creation.actor)

    async def revoke(self, revocation: KeyRevocation) -> KeyChange:
        digest = next((digest for digest, key in self.ring.keys.items() if key.id == revocation.id), None)
        if digest is None:
            raise StokerError(f"there is no key {revocation.id}")
        if (key := self.ring.keys[digest]).revoked_at:
            return await self._spread(key)
        key = replace(key, revoked_at=time.time(), revoked_by=revocation.actor)
        ring = replace(self.ring, keys=self.ring.keys | {digest: key})
        return await self._change(ring, key, f"key {key_words(key)} revoked", revocation.actor)

    async def stop_requiring(self, opening: Opening) -> KeyChange:
        if active := [key.id for key in self.ring.keys.values() if not key.revoked_at]:
            raise StokerError(f"revoke every key first; {active[0]} is still in force")
        return await self._change(replace(self.ring, required=False), None, "keys no longer required", opening.actor)

    async def _change(self, ring: KeyRing, key: ApiKey | None, said: str, actor: str) -> KeyChange:
        """Nothing is awaited until it is saved and journalled, so changes cannot cross, nor be cut short."""
        ring = replace(ring, stamp=secrets.token_hex(8))
        save(self._path, msgspec.json.encode(ring))
        self._ring = ring
        self._journal(said, actor)
        self._announce()
        return await self._spread(key)

    async def _spread(self, key: ApiKey | None) -> KeyChange:
        def behind() -> list[str]:
            return [node for node, stamp in self._stamps.items() if stamp != self.ring.stamp]

        await self._wait_until(lambda: not behind(), SPREAD_WAIT_S)
        return KeyChange(key, behind())

    def _announce(self) -> None:
        self._news.set()
        self._news = asyncio.Event()

    async def _wait_until(self, done: Callable[[], bool], patience_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(patience_s):
                while not done():
                    await self._news.wait()
