"""Lends a node's memory to Mooncake Store, and its SSD for what that memory cannot keep."""

import asyncio
import os
import socket
import time
from pathlib import Path
from typing import Any

from aiohttp import web

from stoker_agent.cluster_cache.specs import (
    CLIENT_TTL_S,
    HEALTH_PATH,
    METRICS_PORT_PARAMETER,
    MOONCAKE_CLIENT_TTL_S,
    Health,
    StorageSpec,
)
from stoker_agent.cluster_cache.ssd import SsdFolder, offload_settings
from stoker_core.auth import require_token
from stoker_core.errors import StokerError
from stoker_core.launch import json_response, run_child, serving
from stoker_core.mooncake import (
    FLUSHED_KEY,
    LENDING_UNIT_BYTES,
    METRICS_PORT_KEY,
    join_store,
    load_store,
    master_listens,
    read_note,
    store_protocol,
    write_note,
)

_TEND_S = 0.5
_FLUSH_NOTICE_S = 1.0  # for other nodes to read the flush's note, which may be in this one's memory
_TTL_MARGIN_S = 2.5  # the mark's age, and the master's own pace of checking


class Storage:
    def __init__(self, spec: StorageSpec) -> None:
        self._spec = spec
        self._ssd = SsdFolder(Path(spec.folder))
        self._master = f"the master at {spec.master}"
        self._waiting_for: str | None = self._master
        self._metrics_port: int | None = None
        self._wants_restart = False
        self._segments: list[str] = []

    async def health(self, request: web.Request) -> web.Response:
        if (port := request.query.get(METRICS_PORT_PARAMETER, "")).isdecimal():
            self._metrics_port = int(port)
        return json_response(Health(self._waiting_for is None, self._waiting_for, self._wants_restart))

    async def run(self) -> None:
        store = await self._join()
        try:
            while True:
                await self._tend(store)
                # Somebody else's master may keep others' values here, so there it waits until they are lost anyway.
                must_empty_ssd = self._ssd.flushed and (self._spec.own_master or self._waiting_for is not None)
                await asyncio.sleep(_FLUSH_NOTICE_S if must_empty_ssd else _TEND_S)
                self._wants_restart |= must_empty_ssd
        finally:
            self._mark_alive()
            if self._waiting_for is None and (self._wants_restart or not self._spec.beside_master):
                self._leave(store)

    def _leave(self, store: Any) -> None:
        """Or the master sends readers here until the TTL has passed."""
        if self._spec.ssd_bytes:
            store.unmount_local_disk_segment()
        store.unmount_and_free_segment(self._segments)

    def _mark_alive(self) -> None:
        if self._spec.ssd_bytes:
            self._ssd.mark_alive()

    async def _join(self) -> Any:
        spec = self._spec
        if spec.memory_bytes < LENDING_UNIT_BYTES:
            raise StokerError(f"cluster_cache.memory must be at least {LENDING_UNIT_BYTES // 2**20}MiB, for Mooncake")
        load_store()
        if spec.ssd_bytes:
            await self._prepare_ssd()
        else:
            self._ssd.remove()
        self._waiting_for = self._master
        while not await master_listens(spec.master):
            await asyncio.sleep(_TEND_S)
        ssd_folder = str(self._ssd.data) if spec.ssd_bytes else ""
        store = join_store(spec.master, spec.host, spec.wire, ssd_folder)
        # Memory that is lent at setup instead stays mounted after `close`.
        lent_bytes = spec.memory_bytes - spec.memory_bytes % LENDING_UNIT_BYTES
        lent = store.allocate_and_mount_segment(lent_bytes, store_protocol(spec.host, spec.wire))
        if lent["ret"]:
            raise StokerError(f"Mooncake could not lend {lent_bytes} bytes of memory (code {lent['ret']})")
        self._segments = lent["segment_ids"]
        self._waiting_for = None
        return store

    async def _prepare_ssd(self) -> None:
        os.umask(0o077)
        os.environ.update(offload_settings(self._spec.memory_bytes, self._spec.ssd_bytes))
        self._waiting_for = "its SSD folder"
        try:
            await asyncio.to_thread(self._ssd.prepare)
        except OSError as error:
            raise StokerError(f"cannot use {self._spec.folder} for the cluster cache: {error.strerror}") from error
        # A master that still counts on the last process refuses this one's files, and then forgets them.
        self._waiting_for = "the master to forget its last process"
        ttl_s = CLIENT_TTL_S if self._spec.own_master else MOONCAKE_CLIENT_TTL_S
        await asyncio.sleep(ttl_s + _TTL_MARGIN_S - self._ssd.owner_idle_s(time.time()))

    async def _tend(self, store: Any) -> None:
        self._mark_alive()
        self._waiting_for = self._master if store.health_check() else None
        if self._waiting_for is None:
            await asyncio.to_thread(self._exchange_notes, store)

    def _exchange_notes(self, store: Any) -> None:
        if self._metrics_port and read_note(store, METRICS_PORT_KEY) != self._metrics_port:
            write_note(store, METRICS_PORT_KEY, self._metrics_port)
        if self._spec.ssd_bytes and (flush := read_note(store, FLUSHED_KEY)):
            self._ssd.note_flush(flush)


async def serve(spec: StorageSpec, listener: socket.socket, token: str) -> None:
    storage = Storage(spec)
    app = web.Application(middlewares=[require_token(token)])
    app.router.add_get(HEALTH_PATH, storage.health)
    async with serving(app, listener, grace_s=0.1):
        await storage.run()


if __name__ == "__main__":
    run_child(StorageSpec, serve)
