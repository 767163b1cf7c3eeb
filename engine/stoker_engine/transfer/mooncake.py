"""Mooncake Transfer Engine, used in the few ways in which its failures are safe.

- A failed batch goes on writing, so each read is a single piece, and staging that saw a failure is never used again.
- First contact with a frozen peer blocks a whole engine for a minute, so each lane has an engine of its own.
- A call cannot be cancelled, so each engine has a thread of its own.
"""

import asyncio
import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from stoker_core.mooncake import load_transfer_engine
from stoker_core.serving.transfer import TransferError
from stoker_engine.transfer.staging import Staging
from stoker_engine.transfer.wire import RemoteMemory

_SETTINGS = {
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_PROGRESS_TIMEOUT_SEC": "2",  # below the transfer timeout: a read that ends this way writes nothing late
    "MC_TRANSFER_TIMEOUT": "5",
    "MC_LOG_LEVEL": "WARNING",
}
_RETIRED_PER_LANE = 64  # address ranges, with no memory behind them


class MooncakeEngine:
    def __init__(self, host: str) -> None:
        for name, value in _SETTINGS.items():
            os.environ.setdefault(name, value)
        self._engine: Any = load_transfer_engine()()
        # It takes RDMA where it finds the hardware, and TCP otherwise.
        if code := self._engine.initialize(host, "P2PHANDSHAKE", "rdma", ""):
            raise TransferError(f"Mooncake's engine did not start (code {code})")
        self.segment = f"[{host}]" if ":" in host else host
        self.segment += f":{self._engine.get_rpc_port()}"

    def register(self, staging: Staging) -> None:
        if code := self._engine.register_memory(staging.address, len(staging.view)):
            raise TransferError(f"Mooncake could not register memory (code {code}); check `ulimit -l`")

    def unregister(self, staging: Staging) -> None:
        self._engine.unregister_memory(staging.address)

    def read(self, remote: RemoteMemory, into: Staging, size_bytes: int) -> bool:
        return bool(self._engine.transfer_sync_read(remote.segment, into.address, remote.address, size_bytes) == 0)


class MooncakeReader:
    """Reads for one lane. Everything but `busy` and `read` runs on its thread."""

    def __init__(self, host: str, size_bytes: int) -> None:
        self._host = host
        self._size_bytes = size_bytes
        self._thread = ThreadPoolExecutor(1, "mooncake")
        self._engine: MooncakeEngine | None = None
        self._staging: Staging | None = None
        self._retired: deque[Staging] = deque(maxlen=_RETIRED_PER_LANE)
        self._reading: Future[memoryview] | None = None

    @property
    def busy(self) -> bool:
        """True while a read that its caller gave up on is still running."""
        return self._reading is not None and not self._reading.done()

    async def read(self, remote: RemoteMemory, size_bytes: int) -> memoryview:
        self._reading = self._thread.submit(self._read, remote, size_bytes)
        return await asyncio.wrap_future(self._reading)

    def _read(self, remote: RemoteMemory, size_bytes: int) -> memoryview:
        engine = self._engine = self._engine or MooncakeEngine(self._host)
        for _ in range(2):  # a pooled connection to a peer that has recovered fails once
            staging, self._staging = self._staging or self._new_staging(engine), None
            if engine.read(remote, staging, size_bytes):
                self._staging = staging
                return staging.view[:size_bytes]
            engine.unregister(staging)
            staging.drop_pages()
            self._retired.append(staging)
        raise TransferError(f"Mooncake could not read from {remote.segment}")

    def _new_staging(self, engine: MooncakeEngine) -> Staging:
        staging = Staging(self._size_bytes)
        engine.register(staging)
        return staging
