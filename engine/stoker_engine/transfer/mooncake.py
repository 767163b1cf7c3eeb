"""Mooncake Transfer Engine, used in the few ways in which its failures are safe.

- A failed batch goes on writing, so each read is a single piece, and host staging that saw a failure is retired.
- First contact with a frozen peer blocks a whole engine for a minute, so each lane has an engine of its own.
- A call cannot be cancelled, so each engine has a thread of its own.
"""

import asyncio
import os
import socket
import struct
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from stoker_core.mooncake import load_transfer_engine
from stoker_core.serving.transfer import TransferError
from stoker_engine.transfer.medium import Medium, Switches, switched
from stoker_engine.transfer.staging import Staging
from stoker_engine.transfer.wire import RemoteMemory

if TYPE_CHECKING:
    from stoker_engine.transfer.device_staging import DeviceSlot, DeviceStaging

_SETTINGS = {
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_PROGRESS_TIMEOUT_SEC": "2",  # below the transfer timeout: a read that ends this way writes nothing late
    "MC_TRANSFER_TIMEOUT": "5",
}
_RETIRED_PER_LANE = 64  # address ranges, with no memory behind them
_READ_DEADLINE_S = 5.0
_MIN_NAP_S, _MAX_NAP_S = 0.0001, 0.008
_FIRST_NAP_SHARE = 0.7  # of the time that the last read's pace foretells
_HANDSHAKE_HEADER = struct.Struct("=QB")  # the length of the kind and the JSON after it; the kind
_METADATA = 1

Result = TypeVar("Result")


class MooncakeEngine:
    def __init__(self, host: str, nics: list[str], switches: Switches) -> None:
        """With no `nics`, it takes all that it finds."""
        for name, value in _SETTINGS.items():
            os.environ.setdefault(name, value)
        self._host, self._nics, self._switches = host, nics, switches
        self._staging: set[Staging] = set()  # freed while registered, its addresses would expose other memory
        self._s_per_byte = 0.0
        self._engine: Any = load_transfer_engine()()
        # The protocol named here decides nothing: the environment and the hardware do.
        with switched(switches):
            code = self._engine.initialize(host, "P2PHANDSHAKE", "rdma", ",".join(nics))
        if code:
            raise TransferError(f"Mooncake's engine did not start (code {code})")
        self.segment = f"[{host}]" if ":" in host else host
        self.segment += f":{self._engine.get_rpc_port()}"
        self.medium = self._ask_for_medium()

    def twin(self) -> "MooncakeEngine":
        twin = MooncakeEngine(self._host, self._nics, self._switches)
        if twin.medium.protocol != self.medium.protocol:
            raise TransferError(f"Mooncake has now chosen {twin.medium.name}, and no longer {self.medium.name}")
        return twin

    def register(self, address: int, size_bytes: int, location: str = "*") -> None:
        if code := self._engine.register_memory(address, size_bytes, location):
            raise TransferError(f"Mooncake could not register memory (code {code}); check `ulimit -l`")

    def new_staging(self, size_bytes: int) -> Staging:
        staging = Staging(size_bytes)
        self.register(staging.address, size_bytes)
        self._staging.add(staging)
        return staging

    def unregister(self, staging: Staging) -> None:
        self._engine.unregister_memory(staging.address)
        self._staging.remove(staging)

    def read(self, remote: RemoteMemory, address: int, size_bytes: int) -> bool:
        if self.medium.protocol != "tcp":
            return bool(self._engine.transfer_sync_read(remote.segment, address, remote.address, size_bytes) == 0)
        # The blocking call spins, which over TCP takes a core from the threads that move the bytes.
        batch = self._engine.batch_transfer_async_read(remote.segment, [address], [remote.address], [size_bytes])
        began_s, nap_s = time.monotonic(), _FIRST_NAP_SHARE * self._s_per_byte * size_bytes
        while batch and time.monotonic() < began_s + _READ_DEADLINE_S:
            time.sleep(min(max(nap_s, _MIN_NAP_S), _MAX_NAP_S))
            took_s = time.monotonic() - began_s
            if status := self._engine.transfer_check_status(batch):
                self._s_per_byte = took_s / max(1, size_bytes)
                return bool(status == 1)
            nap_s = took_s / 32
        return False

    def _ask_for_medium(self) -> Medium:
        """No call says which transport the engine installed, but its handshake port tells any peer."""
        try:
            with socket.create_connection((self._host, self._engine.get_rpc_port()), _READ_DEADLINE_S) as connection:
                connection.sendall(_HANDSHAKE_HEADER.pack(3, _METADATA) + b"{}")
                with connection.makefile("rb") as answer:
                    length, _ = _HANDSHAKE_HEADER.unpack(answer.read(_HANDSHAKE_HEADER.size))
                    return msgspec.json.decode(answer.read(min(length - 1, 2**20)), type=Medium)
        except (OSError, ValueError, struct.error) as error:
            raise TransferError(f"Mooncake's engine at {self.segment} does not describe itself: {error}") from error


class MooncakeReader:
    """Reads for one lane. Its private methods run on its thread."""

    def __init__(self, like: MooncakeEngine, size_bytes: int, device: "DeviceStaging | None") -> None:
        self.reach = like.medium.reach
        self._like = like
        self._size_bytes = size_bytes
        self._device = device
        self._thread = ThreadPoolExecutor(1, "mooncake")
        self._engine: MooncakeEngine | None = None
        self._slots: dict[int, Staging] = {}
        self._retired: deque[Staging] = deque(maxlen=_RETIRED_PER_LANE)
        self._reading: Future[Any] | None = None

    @property
    def busy(self) -> bool:
        """True while a read that its caller gave up on is still running."""
        return self._reading is not None and not self._reading.done()

    @contextmanager
    def device_slots(self) -> "Iterator[list[DeviceSlot] | None]":
        """If there are any to spare. They go back once no read is running."""
        pool = self._device.for_lanes if self._device and not self.busy else None
        if pool is None or not (slots := pool.take()):
            yield None
            return
        try:
            yield slots
        finally:
            if self._reading:
                self._reading.add_done_callback(lambda _: pool.give_back(slots))
            else:
                pool.give_back(slots)

    async def read(self, remote: RemoteMemory, size_bytes: int, turn: int) -> memoryview:
        staging = await self._twice(remote, lambda engine: self._to_host(engine, remote, size_bytes, turn))
        return staging.view[:size_bytes]

    async def read_to_device(self, remote: RemoteMemory, size_bytes: int, slot: "DeviceSlot") -> None:
        await self._twice(remote, lambda engine: engine.read(remote, slot.address, size_bytes))

    async def _twice(self, remote: RemoteMemory, attempt: Callable[[MooncakeEngine], Result | None]) -> Result:
        def read() -> Result:
            engine = self._engine = self._engine or self._new_engine()
            # A pooled connection to a peer that has recovered fails once.
            if result := attempt(engine) or attempt(engine):
                return result
            raise TransferError(f"Mooncake could not read from {remote.segment}")

        self._reading = reading = self._thread.submit(read)
        return await asyncio.wrap_future(reading)

    def _new_engine(self) -> MooncakeEngine:
        engine = self._like.twin()
        if self._device:  # this thread keeps the device too: over NVLink, reads use whichever is current
            self._device.register_with(engine.register)
        return engine

    def _to_host(self, engine: MooncakeEngine, remote: RemoteMemory, size_bytes: int, turn: int) -> Staging | None:
        staging = self._slots.pop(turn, None) or engine.new_staging(self._size_bytes)
        if engine.read(remote, staging.address, size_bytes):
            self._slots[turn] = staging
            return staging
        engine.unregister(staging)
        staging.drop_pages()
        self._retired.append(staging)
        return None
