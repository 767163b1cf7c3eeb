"""A real holder with made-up blocks. It prints its port."""

import asyncio
import random
import sys

import xxhash

from stoker_core.network import listen
from stoker_core.serving.transfer import Chunk, TransferError
from stoker_engine.transfer.transport import Transport

TOKEN = "the-token-of-this-test"
BLOCK_BYTES = 2**21
STAGING_BYTES = 4 * BLOCK_BYTES
HELD = b"a name it holds!"


def content(first, count):
    return b"".join(random.Random(block).randbytes(BLOCK_BYTES) for block in range(first, first + count))


async def main(transport):
    async def stage(request, staging):
        if request.lease_id == "unknown":
            raise TransferError("no such lease")
        count = request.names.count(HELD) if request.names else request.block_count
        data = staging[: count * BLOCK_BYTES]
        data[:] = content(request.first_block, count)
        return Chunk(data, xxhash.xxh3_64_intdigest(data))

    listener = listen("127.0.0.1")
    holder = Transport(transport, "127.0.0.1", TOKEN).holder(stage, STAGING_BYTES)
    print(listener.getsockname()[1], flush=True)
    await holder.serve(listener)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
