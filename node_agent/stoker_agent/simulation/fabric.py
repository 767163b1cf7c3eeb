"""The network between simulated workers. Leases, checksums, lanes and deadlines are real; the wire is a sleep."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from stoker_agent.simulation.costs import LINK_BYTES_PER_S, LINK_LATENCY_S
from stoker_agent.simulation.faults import SLOW_TRANSFER_FACTOR, FaultKind
from stoker_core.protocol import Ticket
from stoker_core.serving.service import WorkerService
from stoker_core.serving.transfer import Chunk, ChunkReader, ChunkRequest, TransferError

Address = tuple[str, int]


@dataclass(frozen=True)
class Port:
    """One worker's end of the network."""

    staging_bytes: int
    model_block_bytes: int  # what a block would weigh
    suffers: Callable[[FaultKind], bool]


class Fabric:
    def __init__(self, slowdown: float) -> None:
        self.slowdown = slowdown
        self._holders: dict[Address, tuple[Port, WorkerService]] = {}

    @contextmanager
    def holding(self, address: Address, port: Port, service: WorkerService) -> Iterator[None]:
        self._holders[address] = (port, service)
        try:
            yield
        finally:
            del self._holders[address]

    async def carry(self, puller: Port, address: Address, request: ChunkRequest, staging: memoryview) -> Chunk:
        holder, _ = self._holder(address)
        wire_s = LINK_LATENCY_S + request.block_count * puller.model_block_bytes / LINK_BYTES_PER_S
        if any(end.suffers(FaultKind.SLOW_TRANSFERS) for end in (puller, holder)):
            wire_s *= SLOW_TRANSFER_FACTOR
        await asyncio.sleep(wire_s * self.slowdown)
        holder, service = self._holder(address)  # it may have died meanwhile
        if any(end.suffers(FaultKind.FAILING_TRANSFERS) for end in (puller, holder)):
            raise TransferError("the connection was reset (simulated)")
        return await service.stage(request, staging)

    def _holder(self, address: Address) -> tuple[Port, WorkerService]:
        if address not in self._holders:
            raise TransferError("the holder is gone")
        return self._holders[address]


class SimulatedLane:
    def __init__(self, fabric: Fabric, port: Port) -> None:
        self._fabric = fabric
        self._port = port
        self._staging = memoryview(bytearray(port.staging_bytes))
        self._address: Address = ("", 0)

    @asynccontextmanager
    async def connect(self, ticket: Ticket) -> AsyncIterator[ChunkReader]:
        self._address = (ticket.host, ticket.port)
        yield self

    async def read(self, request: ChunkRequest) -> Chunk:
        return await self._fabric.carry(self._port, self._address, request, self._staging)
