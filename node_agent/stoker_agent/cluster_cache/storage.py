"""Lends a node's memory to Mooncake Store, and its SSD for what that memory cannot keep."""

import asyncio
import os
import socket
import time
from pathlib import Path
from typing import Any

from aiohttp import web

from stoker_agent.cluster_cache.specs import HEALTH_PATH, METRICS_PORT_PARAMETER, Health, StorageSpec
from stoker_agent.cluster_cache.ssd import SsdFolder, offload_settings
from stoker_core.auth import require_token
from stoker_core.errors import StokerError
from stoker_core.launch import json_response, run_child, serving
from stoker_core.mooncake import (
    FLUSHED_KEY,
    METRICS_PORT_KEY,
    join_store,
    master_listens,
    master_program,
    read_note,
    write_note,
)

_TEND_S = 0.5
_TTL_MARGIN_S = 2.5  # the mark's age, and the master's own pace of checking


class Storage:
    def __init__(self, spec: StorageSpec) -> None:
        self._spec = spec
        self._ssd = SsdFolder(Path(spec.folder))
        self._master = f"the master at {spec.master}"
        self._waiting_for: str | None = self._master
        self._metrics_port: int | None = None

    async def health(self, request: web.Request) -> web.Response:
        if (port := request.query.get(METRICS_PORT_PARAMETER, "")).isdecimal():
            self._metrics_port = int(port)
        return json_response(Health(self._waiting_for is None, self._waiting_for))

    async def run(self) -> None:
        store = await self._join()
        try:
            while True:
                await self._tend(store)
                await asyncio.sleep(_TEND_S)
        finally:
            if self._spec.ssd_bytes:
                self._ssd.mark_alive()
            if not self._spec.beside_master and self._waiting_for is None:
                store.close()  # or the master sends readers here until the TTL has passed

    async def _join(self) -> Any:
        spec = self._spec
        master_program()
        if spec.ssd_bytes:
            await self._prepare_ssd()
        else:
            self._ssd.remove()
        self._waiting_for = self._master
        while not await master_listens(spec.master):
            await asyncio.sleep(_TEND_S)
        ssd_folder = str(self._ssd.data) if spec.ssd_bytes else ""
        store = join_store(spec.master, spec.host, spec.wire, spec.memory_bytes, ssd_folder)
        self._waiting_for = None
        return store

    async def _prepare_ssd(self) -> None:
        os.umask(0o077)
        os.environ.update(offload_settings(self._spec.memory_bytes, self._spec.ssd_bytes))
        try:
            self._ssd.prepare()
        except OSError as error:
            raise StokerError(f"cannot use {self._spec.folder} for the cluster cache: {error.strerror}") from error
        # A master that still counts on the last process refuses this one's files, and then forgets them.
        self._waiting_for = "the master to forget its last process"
        await asyncio.sleep(self._spec.client_ttl_s + _TTL_MARGIN_S - self._ssd.owner_idle_s(time.time()))

    async def _tend(self, store: Any) -> None:
        if self._spec.ssd_bytes:
            self._ssd.mark_alive()
        if store.health_check() == 0:
            self._waiting_for = None
            await asyncio.to_thread(self._exchange_notes, store)
        elif self._waiting_for is None:
            self._waiting_for = self._master
            if self._ssd.flushed_files():
                raise StokerError("it lost its master, and starts again so that flushed blocks do not come back")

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
