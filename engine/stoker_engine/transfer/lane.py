"""Pulls chunks from a holder into staging."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import msgspec

from stoker_core.network import family_of
from stoker_core.protocol import Ticket
from stoker_core.serving.transfer import Chunk, ChunkReader, ChunkRequest, TransferError
from stoker_engine.transfer.mooncake import MooncakeReader
from stoker_engine.transfer.staging import Staging
from stoker_engine.transfer.wire import WIRE_VERSION, Denied, Hello, Pull, Staged, Wire

_ANSWER: msgspec.msgpack.Decoder[Staged | Denied] = msgspec.msgpack.Decoder(Staged | Denied)


class SocketLane:
    def __init__(self, staging_bytes: int, token: str, mooncake: MooncakeReader | None) -> None:
        self._staging = Staging(staging_bytes)
        self._token = token
        self._mooncake = mooncake

    @asynccontextmanager
    async def connect(self, ticket: Ticket) -> AsyncIterator[ChunkReader]:
        try:
            with socket.socket(family_of(ticket.host)) as connection:
                wire = Wire(connection)
                await asyncio.get_running_loop().sock_connect(connection, (ticket.host, ticket.port))
                await wire.send(Hello(WIRE_VERSION, self._token))
                yield _Reader(wire, self._staging, self._mooncake)
        except TimeoutError:
            raise  # an OSError too, but the caller counts these
        except OSError as error:
            raise TransferError(f"the holder at {ticket.host}:{ticket.port} is unreachable: {error}") from error


@dataclass
class _Reader:
    wire: Wire
    staging: Staging
    mooncake: MooncakeReader | None

    async def read(self, request: ChunkRequest) -> Chunk:
        # While Mooncake is still busy with an abandoned read, the socket carries the bytes, so that nobody waits.
        mooncake = self.mooncake if self.mooncake and not self.mooncake.busy else None
        await self.wire.send(Pull(request, by_mooncake=mooncake is not None))
        answer = await self.wire.receive(_ANSWER)
        if isinstance(answer, Denied):
            raise TransferError(answer.reason)
        if not 0 <= answer.size_bytes <= len(self.staging.view):
            raise TransferError(f"the holder staged {answer.size_bytes} bytes, which staging cannot take")
        if answer.remote and mooncake and answer.size_bytes:
            return Chunk(await mooncake.read(answer.remote, answer.size_bytes), answer.checksum)
        data = self.staging.view[: answer.size_bytes]
        await self.wire.receive_into(data)
        return Chunk(data, answer.checksum)
