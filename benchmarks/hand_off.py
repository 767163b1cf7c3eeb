"""The hand-off's rate from pool to pool, beside its transport's raw rate between the same two processes.

Both ends are what a worker uses: `KvStore`, `BlockMover`, `Holder` and lanes. The raw rate is a bare socket, or bare
`transfer_sync_read`, moving as many bytes from one buffer to another, at the best of several sizes of call.
"""

import argparse
import asyncio
import multiprocessing
import os
import random
import socket
import statistics
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from types import SimpleNamespace

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as a worker does, before torch loads
os.environ.setdefault("MC_LOG_LEVEL", "ERROR")

import numpy as np
import psutil
import torch
import xxhash

from stoker_core.kv_format import CacheGroup, KvFormat
from stoker_core.mooncake import load_transfer_engine
from stoker_core.network import listen
from stoker_core.protocol import Ticket
from stoker_core.scheduling.leases import Leases
from stoker_core.serving.transfer import BlockMover, staging_bytes
from stoker_engine.executor import ThreadedExecutor
from stoker_engine.kv_store import KvStore
from stoker_engine.transfer.device_staging import DeviceStaging, gpu_of, slot_bytes_for
from stoker_engine.transfer.holder import Leased
from stoker_engine.transfer.medium import switched, switches_for
from stoker_engine.transfer.staging import Staging
from stoker_engine.transfer.transport import HOST_SLOT_BYTES, Transport

HOST = "127.0.0.1"
TOKEN = "the-token-of-this-benchmark"
SMOLLM2 = KvFormat("random", "float32", 16, (CacheGroup("attention", 30, 3, 64),))
RAW_CALL_BYTES = (2**20, 2**23, 2**25)
WORKER_POOL_BYTES = 2**35  # staging on a GPU is sized as for this
TARGET = 0.7


@dataclass(frozen=True)
class Setting:
    transport: str
    tokens: int = 4000
    rounds: int = 15
    wire: str = "auto"
    devices: tuple[str, str] = ("cpu", "cpu")  # the holder's and the puller's
    force_device_staging: bool = False

    @property
    def blocks(self) -> int:
        return SMOLLM2.blocks_for(self.tokens)

    @property
    def size_bytes(self) -> int:
        return self.blocks * SMOLLM2.block_bytes


class Held:
    """Stands in for a `Pin`: no scheduler here wants the blocks back."""

    def __init__(self, ids: list[int]) -> None:
        self.blocks = [ids]

    def part(self, first: int, count: int) -> "Held":
        return Held(self.blocks[0][first : first + count])

    def release(self) -> None:
        pass

    def __enter__(self) -> list[list[int]]:
        return self.blocks

    def __exit__(self, *_: object) -> None:
        pass


class Wanted:
    """Stands in for a `Fetch`."""

    fingerprint, block_bytes, moved_bytes = b"", SMOLLM2.block_bytes, 0

    def __init__(self, ticket: Ticket, table: Held) -> None:
        self.ticket, self.next_block, self.missing_blocks = ticket, 0, len(table.blocks[0])
        self._table = table

    @property
    def run_blocks(self) -> int:
        return self.missing_blocks

    def pin_next(self, count: int) -> Held:
        return self._table.part(self.next_block, count)

    def commit(self, count: int) -> None:
        self.next_block += count
        self.missing_blocks -= count


class End:
    """A worker without a model. Its blocks are scattered over its pool."""

    def __init__(self, setting: Setting, side: int) -> None:
        torch.set_num_threads(1)
        device = torch.device(setting.devices[side])
        self.store = KvStore(SMOLLM2, setting.blocks, device)
        self.table = Held(random.Random(side).sample(range(setting.blocks), setting.blocks))
        executor = ThreadedExecutor(SimpleNamespace(store=self.store), ThreadPoolExecutor(1))
        self.chunk_bytes = staging_bytes(SMOLLM2, HOST_SLOT_BYTES)
        self.mover = BlockMover(executor, Leases(), SMOLLM2, self.chunk_bytes // SMOLLM2.block_bytes, bool)
        self.transport = Transport(setting.transport, HOST, TOKEN, setting.wire, gpu_of(device))
        if self.transport.reaches_gpu or setting.force_device_staging:
            slot_bytes = slot_bytes_for(WORKER_POOL_BYTES if device.type == "cuda" else 0)
            self.transport.stage_on_device(lambda: DeviceStaging(self.store, executor.copy, slot_bytes))

        self.raw = Staging(setting.size_bytes)
        self.raw.view[:] = np.random.default_rng(side).bytes(setting.size_bytes)
        self.store.write_blocks(self.table.blocks, [self.raw.view])
        self.raw_address = self.raw.address
        if setting.transport == "mooncake":
            if self.transport.reaches_gpu:
                self._raw_on_gpu = torch.empty(setting.size_bytes, dtype=torch.uint8, device=device)
                self.raw_address = self._raw_on_gpu.data_ptr()
            self.engine = load_transfer_engine()()
            with switched(switches_for(setting.wire, self.transport.wire.startswith("nvlink"))):
                failed = self.engine.initialize(HOST, "P2PHANDSHAKE", "rdma", "")
            if failed or self.engine.register_memory(self.raw_address, setting.size_bytes):
                raise RuntimeError("Mooncake's bare engine did not start, or could not register its buffer")

    def digest(self) -> int:
        self.store.read_blocks(self.table.blocks, [self.raw.view])
        return xxhash.xxh3_64_intdigest(self.raw.view)


def hold(setting: Setting, parent: Connection) -> None:
    end = End(setting, 0)
    end.mover.leases.grant("lease", end.table, b"", 0.0)
    listener, raw_listener = listen(HOST), socket.create_server((HOST, 0))
    segment = f"{HOST}:{end.engine.get_rpc_port()}" if setting.transport == "mooncake" else ""
    parent.send((listener.getsockname()[1], raw_listener.getsockname(), segment, end.raw_address, end.digest()))

    def send_raw() -> None:
        connection, _ = raw_listener.accept()
        while call_bytes := int.from_bytes(connection.recv(8), "little"):
            for start in range(0, setting.size_bytes, call_bytes):
                connection.sendall(end.raw.view[start : start + call_bytes])
        os._exit(0)  # the puller has gone

    threading.Thread(target=send_raw, daemon=True).start()
    asyncio.run(
        end.transport.holder(end.mover.stage, end.chunk_bytes, Leased(end.mover.lend, end.store)).serve(listener)
    )


@dataclass(frozen=True)
class Rate:
    bytes_per_s: float  # the median round
    cpu_s_per_gb: float  # of both processes

    def __str__(self) -> str:
        return f"{self.bytes_per_s / 1e9:.2f} GB/s, {self.cpu_s_per_gb:.2f} CPU s/GB"


async def race(setting: Setting, holder: psutil.Process, ways: list[Callable[[], Awaitable[None]]]) -> list[Rate]:
    """They take turns, so that each sees the same machine. The first round warms up."""

    def cpu_s() -> float:
        return time.process_time() + sum(holder.cpu_times()[:2])

    rounds: list[list[tuple[float, float]]] = [[] for _ in ways]
    for _ in range(1 + setting.rounds):
        for way, costs in zip(ways, rounds, strict=True):
            began_cpu_s, began_s = cpu_s(), time.perf_counter()
            await way()
            costs.append((time.perf_counter() - began_s, cpu_s() - began_cpu_s))
    return [
        Rate(
            setting.size_bytes / statistics.median(wall_s for wall_s, _ in costs[1:]),
            statistics.mean(used_s for _, used_s in costs[1:]) / setting.size_bytes * 1e9,
        )
        for costs in rounds
    ]


async def pull(setting: Setting, holder: psutil.Process, child: Connection) -> tuple[bool, float]:
    end = End(setting, 1)
    port, raw_address, segment, remote_address, digest = child.recv()
    source, ticket = end.transport.source(end.chunk_bytes, end.store), Ticket(HOST, port, "lease", setting.tokens)

    async def hand_off() -> None:
        await end.mover.bring_in(Wanted(ticket, end.table), source)

    async def raw(call_bytes: int) -> None:
        if not segment:
            connection.sendall(call_bytes.to_bytes(8, "little"))
        for start in range(0, setting.size_bytes, call_bytes):
            size = min(call_bytes, setting.size_bytes - start)
            if segment:
                moved = not end.engine.transfer_sync_read(
                    segment, end.raw_address + start, remote_address + start, size
                )
            else:
                moved = connection.recv_into(end.raw.view[start:], size, socket.MSG_WAITALL) == size
            if not moved:
                raise RuntimeError("the raw transfer failed")

    with socket.create_connection(raw_address) as connection:
        ours, *raws = await race(setting, holder, [hand_off, *(partial(raw, size) for size in RAW_CALL_BYTES)])
    best = max(raws, key=lambda rate: rate.bytes_per_s)
    intact, share = end.digest() == digest, ours.bytes_per_s / best.bytes_per_s
    print(
        f"{'ok  ' if intact else 'FAIL'} {setting.transport} ({end.transport.wire}), "
        f"{setting.size_bytes / 1e6:.0f} MB: hand-off {ours}; raw {best}; {share:.0%} of raw",
        flush=True,
    )
    if end.transport.warning:
        print(f"     {end.transport.warning}", flush=True)
    return intact, share


def run(setting: Setting) -> tuple[bool, float]:
    """Whether the pools ended equal, and the hand-off's share of the raw rate."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    holder = context.Process(target=hold, args=(setting, theirs), daemon=True)
    holder.start()
    theirs.close()
    try:
        return asyncio.run(pull(setting, psutil.Process(holder.pid), ours))
    finally:
        holder.kill()
        holder.join()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transport", choices=["tcp", "mooncake"], action="append", help="default: both")
    parser.add_argument("--wire", choices=["auto", "rdma", "nvlink", "tcp"], default="auto")
    parser.add_argument("--devices", nargs=2, default=["cpu", "cpu"], metavar=("HOLDER", "PULLER"))
    parser.add_argument("--tokens", type=int, default=Setting.tokens)
    parser.add_argument("--rounds", type=int, default=Setting.rounds)
    arguments = parser.parse_args()
    if min(arguments.tokens, arguments.rounds) < 1:
        parser.error("--tokens and --rounds must be at least 1")
    results = [
        run(Setting(transport, arguments.tokens, arguments.rounds, arguments.wire, tuple(arguments.devices)))
        for transport in arguments.transport or ["tcp", "mooncake"]
    ]
    return 0 if all(intact and share >= TARGET for intact, share in results) else 1


if __name__ == "__main__":
    sys.exit(main())
