"""The process that calls Mooncake Store for one worker. It ends when the worker hangs up.

It is not a thread of the worker because Mooncake holds the GIL while it connects, can block for a minute on a frozen
owner, and goes on writing after a failed read. Killing a process ends all three.
"""

import ctypes
import mmap
import os
import secrets
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
import xxhash

from stoker_core.errors import StokerError
from stoker_core.mooncake import FLUSHED_KEY, METRICS_PORT_KEY, join_store, read_note, split_address, write_note
from stoker_engine.cluster.calls import READ_SLOTS, Call, ClientSpec, Outcome, Reply, Usage, Verb
from stoker_engine.cluster.usage import METRICS_PORT_VARIABLE, fetch_usage

_BLOCK_KEYS = "stoker/kv/"
_FORMAT_VERSION = 1
_THREADS = READ_SLOTS + 6  # so that a lookup waits for no transfer
_REFRESH_STEPS = 32
_NO_SPACE, _WRONG_SIZE, _NOT_READY, _NOT_FOUND = -200, -600, -703, -704


def key_of(name: bytes) -> str:
    return f"{_BLOCK_KEYS}{_FORMAT_VERSION}/{name.hex()}"


class StoreClient:
    def __init__(self, spec: ClientSpec) -> None:
        self._spec = spec
        self._layout = spec.layout
        memory = mmap.mmap(spec.memory_fd, spec.layout.size_bytes)
        self._view = memoryview(memory)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self._store: Any = None
        given_port = os.environ.get(METRICS_PORT_VARIABLE, "")
        self._given_port = int(given_port) if given_port.isdecimal() else None
        self._metrics_port = self._given_port

    def answer(self, call: Call) -> Reply:
        keys = list(map(key_of, call.names))
        match call.verb:
            case Verb.PROBE:
                return Reply(call.id, [self._probe()])
            case Verb.SURVEY:
                return Reply(call.id, usage=self._survey())
            case Verb.FIND:
                return Reply(call.id, self._find(keys))
            case Verb.REFRESH:
                return Reply(call.id, self._refresh(keys))
            case Verb.GET:
                return Reply(call.id, self._get(keys, call.cells))
            case Verb.PUT:
                return Reply(call.id, self._put(keys, call.cells))
            case Verb.FLUSH:
                self._check(self._store.remove_by_regex(f"^{_BLOCK_KEYS}", True))
                write_note(self._store, FLUSHED_KEY, int(time.time() * 1000))
                return Reply(call.id)

    def _probe(self) -> Outcome:
        spec = self._spec
        if self._store is None:
            self._store = join_store(spec.master, spec.host, spec.wire)
            if code := self._store.register_buffer(self._address, len(self._view)):
                raise StokerError(f"Mooncake could not register memory (code {code}); check `ulimit -l`")
        key = f"stoker/probe/{secrets.token_hex(8)}"
        if (code := self._store.put(key, b"probe")) == _NO_SPACE:
            return Outcome.FULL
        returned = code == 0 and self._store.get(key) == b"probe"
        self._store.remove(key, True)
        return Outcome.DONE if returned else Outcome.FAILED

    def _survey(self) -> Usage | None:
        self._find(["stoker/probe"])
        port = self._metrics_port or read_note(self._store, METRICS_PORT_KEY)
        usage = fetch_usage(split_address(self._spec.master)[0], port) if port else None
        self._metrics_port = port if usage else self._given_port
        return usage

    def _find(self, keys: list[str]) -> list[Outcome]:
        codes = self._store.batch_is_exist(keys)
        self._check(min(codes))
        return [Outcome.DONE if code == 1 else Outcome.ABSENT for code in codes]

    def _refresh(self, keys: list[str]) -> list[Outcome]:
        """The master goes through a batch in an order of its own, so only separate batches are ordered."""
        size = -(-len(keys) // _REFRESH_STEPS)
        return [outcome for start in range(0, len(keys), size) for outcome in self._find(keys[start : start + size])]

    def _get(self, keys: list[str], cells: list[int]) -> list[Outcome]:
        codes = self._store.batch_get_into(keys, *self._places(cells))
        outcomes = [self._judge(*each) for each in zip(keys, cells, codes, strict=True)]
        if damaged := [key for key, outcome in zip(keys, outcomes, strict=True) if outcome is Outcome.DAMAGED]:
            self._store.batch_remove(damaged, True)  # a put would keep the old value
        return outcomes

    def _judge(self, key: str, cell: int, code: int) -> Outcome:
        if code in (_NOT_FOUND, _NOT_READY):
            return Outcome.ABSENT
        if code < 0 and code != _WRONG_SIZE:
            return Outcome.FAILED
        block, stored = self._cell(cell)
        return Outcome.DONE if code == self._layout.value_bytes and stored == _checksum(key, block) else Outcome.DAMAGED

    def _put(self, keys: list[str], cells: list[int]) -> list[Outcome]:
        for key, cell in zip(keys, cells, strict=True):
            block, stored = self._cell(cell)
            stored[:] = _checksum(key, block)
        codes = self._store.batch_put_from(keys, *self._places(cells))
        return [{0: Outcome.DONE, _NO_SPACE: Outcome.FULL}.get(code, Outcome.FAILED) for code in codes]

    def _cell(self, cell: int) -> tuple[memoryview, memoryview]:
        value = self._view[self._layout.offset(cell) :][: self._layout.value_bytes]
        return value[: self._layout.block_bytes], value[self._layout.block_bytes :]

    def _places(self, cells: list[int]) -> tuple[list[int], list[int]]:
        return [self._address + self._layout.offset(cell) for cell in cells], [self._layout.value_bytes] * len(cells)

    def _check(self, code: int) -> None:
        if code < 0:
            raise StokerError(f"its master at {self._spec.master} does not answer (code {code})")


def _checksum(key: str, block: memoryview) -> bytes:
    """Of the key too, since a late write can leave one block's value in another's place."""
    digest = xxhash.xxh3_64(key.encode())
    digest.update(block)
    return digest.digest()


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    spec = msgspec.json.decode(sys.argv[1], type=ClientSpec)
    client, worker, sending = StoreClient(spec), socket.socket(fileno=spec.socket_fd), threading.Lock()

    def answer(call: Call) -> None:
        try:
            reply = client.answer(call)
        except Exception as error:
            reply = Reply(call.id, error=str(error) if isinstance(error, StokerError) else repr(error))
        with sending:
            worker.sendall(msgspec.json.encode(reply) + b"\n")

    threads = ThreadPoolExecutor(_THREADS)
    try:
        for line in worker.makefile("rb"):
            threads.submit(answer, msgspec.json.decode(line, type=Call))
    finally:
        os._exit(0)  # a thread may be stuck in Mooncake


if __name__ == "__main__":
    main()
