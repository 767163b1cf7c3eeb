"""On PYTHONPATH, this puts a relay on loopback between a real worker's KV and those who pull it.

While the file link-PID is in $STOKER_TEST_FAULTS, that worker's relay passes on only as many bytes a second as it says.
"""

import asyncio
import os
import socket
import sys
from contextlib import closing, suppress
from pathlib import Path

PIECE_BYTES = 4096


def bytes_per_s():
    with suppress(FileNotFoundError, ValueError):  # it is empty while a test writes it
        return float((Path(os.environ["STOKER_TEST_FAULTS"]) / f"link-{os.getpid()}").read_text())
    return None


async def pass_on(reader, writer, rate):
    with closing(writer), suppress(OSError):
        while piece := await reader.read(PIECE_BYTES):
            while (allowed := rate()) == 0:
                await asyncio.sleep(0.05)
            if allowed:
                await asyncio.sleep(len(piece) / allowed)
            writer.write(piece)
            await writer.drain()


def behind_a_relay(serve):
    async def serve_through_it(holder, listener):
        async def relay(from_puller, to_puller):
            from_holder, to_holder = await asyncio.open_connection(*inner.getsockname())
            await asyncio.gather(
                pass_on(from_puller, to_holder, lambda: None), pass_on(from_holder, to_puller, bytes_per_s)
            )

        with socket.create_server(("127.0.0.1", 0)) as inner, closing(await asyncio.start_server(relay, sock=listener)):
            await serve(holder, inner)

    return serve_through_it


if "stoker_engine" in sys.orig_argv:
    from stoker_engine.transfer.holder import Holder

    Holder.serve = behind_a_relay(Holder.serve)
