"""Keeps the API keys, and hands each change to the gateways."""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from stoker_agent.database.files import as_store
from stoker_agent.database.interface import Store
from stoker_core.errors import StokerError
from stoker_fleet.api_keys import (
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


class _Edit(NamedTuple):
    ring: KeyRing | None  # None if nothing changes
    key: ApiKey | None
    said: str


class KeyKeeper:
    def __init__(
        self, directory: Path | Store, gateway_nodes: Iterable[str], journal: Callable[[str, str], None]
    ) -> None:
        """`journal` takes what was done, and who asked."""
        self._store = as_store(directory)
        self._journal = journal
        self._ring: KeyRing | None = None
        self._stamps: dict[str, str | None] = dict.fromkeys(gateway_nodes)  # of the ring that each has
        self._news = asyncio.Event()
        self._turn = asyncio.Lock()  # at the store
        self._is_unsure = False  # whether a change that failed was saved all the same

    @property
    def ring(self) -> KeyRing:
        """A file that cannot be read raises, and so is never taken for one with no keys."""
        if self._ring is None:
            self._ring = self._store.read_keys() or KeyRing()
        return self._ring

    async def load(self) -> KeyRing:
        """After it, `ring` does not block."""
        if self._ring is None or self._is_unsure:
            async with self._turn:
                await self._read()
        return self.ring

    async def listed(self, _: None) -> KeyList:
        await self.load()
        return KeyList(self.ring.required, list(self.ring.keys.values()))

    async def next_ring(self, query: RingQuery) -> KeyRing:
        """Waits for one that the gateway lacks. If none comes, the answer has only the stamp."""
        await self.load()
        if query.node in self._stamps:
            self._stamps[query.node] = query.stamp
            self._announce()
        await self._wait_until(lambda: self.ring.stamp != query.stamp, RING_WAIT_S)
        return replace(self.ring, keys={}) if self.ring.stamp == query.stamp else self.ring

    async def create(self, creation: KeyCreation) -> KeyChange:
        return await self._change(lambda: self._with_key(creation), creation.actor)

    async def revoke(self, revocation: KeyRevocation) -> KeyChange:
        return await self._change(lambda: self._without_key(revocation), revocation.actor)

    async def stop_requiring(self, opening: Opening) -> KeyChange:
        return await self._change(self._opened, opening.actor)

    def _with_key(self, creation: KeyCreation) -> _Edit:
        keys = dict(self.ring.keys)
        if creation.digest in keys or any(key.id == creation.id for key in keys.values()):
            raise StokerError(f"there is a key {creation.id} already; try again")
        if len(keys) >= MAX_KEYS:
            if (revoked := next((digest for digest, key in keys.items() if key.revoked_at), None)) is None:
                raise StokerError(f"a fleet has at most {MAX_KEYS:,} keys; revoke one first")
            del keys[revoked]
        key = keys[creation.digest] = ApiKey(creation.id, creation.terms, time.time(), creation.actor)
        said = f"key {key_words(key)} created, with {limit_words(key.terms)}"
        return _Edit(KeyRing(required=True, keys=keys), key, said)

    def _without_key(self, revocation: KeyRevocation) -> _Edit:
        digest = next((digest for digest, key in self.ring.keys.items() if key.id == revocation.id), None)
        if digest is None:
            raise StokerError(f"there is no key {revocation.id}")
        if (key := self.ring.keys[digest]).revoked_at:
            return _Edit(None, key, "")
        key = replace(key, revoked_at=time.time(), revoked_by=revocation.actor)
        ring = replace(self.ring, keys=self.ring.keys | {digest: key})
        return _Edit(ring, key, f"key {key_words(key)} revoked")

    def _opened(self) -> _Edit:
        if active := [key.id for key in self.ring.keys.values() if not key.revoked_at]:
            raise StokerError(f"revoke every key first; {active[0]} is still in force")
        return _Edit(replace(self.ring, required=False), None, "keys no longer required")

    async def _change(self, edit: Callable[[], _Edit], actor: str) -> KeyChange:
        """Changes take turns, and a client that leaves does not cut one short."""

        async def make() -> ApiKey | None:
            async with self._turn:
                await self._read()
                ring, key, said = edit()
                if ring:
                    ring, self._is_unsure = replace(ring, stamp=secrets.token_hex(8)), self._store.is_remote
                    await asyncio.to_thread(self._store.save_keys, ring, said, actor)
                    self._ring, self._is_unsure = ring, False
                    self._journal(said, actor)
                    self._announce()
                return key

        return await self._spread(await asyncio.shield(make()))

    async def _read(self) -> None:
        if self._ring is None or self._is_unsure:
            self._ring, self._is_unsure = await asyncio.to_thread(self._store.read_keys) or KeyRing(), False
            self._announce()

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
