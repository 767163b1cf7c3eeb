"""What the listeners of our worker and of another engine's adapter do alike."""

from typing import Protocol, TypeVar

import msgspec
from aiohttp import web

from stoker_core.channel import HEARTBEAT_S, Channel
from stoker_core.protocol import MAX_MESSAGE_BYTES, Client, ToWorker

_DECODER: msgspec.msgpack.Decoder[ToWorker] = msgspec.msgpack.Decoder(ToWorker)

Body = TypeVar("Body")


class Worker(Protocol):
    def connect(self, client: Client) -> None: ...

    def receive(self, client: Client, message: ToWorker) -> None: ...

    def disconnect(self, client: Client) -> None: ...


async def serve_gateway(request: web.Request, worker: Worker) -> web.WebSocketResponse:
    """For as long as the gateway stays connected."""
    socket = web.WebSocketResponse(heartbeat=HEARTBEAT_S, max_msg_size=MAX_MESSAGE_BYTES, compress=False)
    await socket.prepare(request)
    channel = Channel(socket)
    client = channel.send
    worker.connect(client)
    try:
        await channel.run(_DECODER, lambda message: worker.receive(client, message))
    finally:
        worker.disconnect(client)
    return socket


async def body_of(request: web.Request, body_type: type[Body]) -> Body:
    try:
        return msgspec.json.decode(await request.read(), type=body_type)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        text = msgspec.json.encode({"error": str(error)}).decode()
        raise web.HTTPBadRequest(text=text, content_type="application/json") from error
