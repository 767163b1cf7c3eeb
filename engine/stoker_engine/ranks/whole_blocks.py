"""Puts whole KV blocks together from the ranks' parts, and takes them apart, in rank 0's host memory."""

import socket
import threading
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from stoker_core.kv_format import KvFormat
from stoker_core.network import fill
from stoker_core.parallel.kv_parts import KvPart
from stoker_core.scheduling.cache import Blocks
from stoker_core.tiers.tier import Pieces
from stoker_engine.kv_store import KvStore, Rows, rows_of
from stoker_engine.ranks.messages import Copy, framed

_BATCH_BYTES = 32 * 2**20

Bytes = NDArray[np.uint8]


class WholeBlocks:
    """Its calls block, and take turns. They raise `OSError` if a rank has gone."""

    def __init__(
        self, kv_format: KvFormat, parts: Sequence[KvPart], own: KvStore, lines: Mapping[int, socket.socket]
    ) -> None:
        self._format, self._parts, self._own, self._lines = kv_format, parts, own, lines
        self._turn = threading.Lock()
        for line in lines.values():
            line.setblocking(True)

    def read_blocks(self, blocks: Blocks, into: Pieces) -> None:
        for ids, rows in rows_of(self._format, blocks, into, _BATCH_BYTES):
            ranks = [rank for rank in self._holders(ids) if not self._parts[rank].is_copy]
            with self._turn:
                for rank in filter(None, ranks):
                    self._lines[rank].sendall(framed(Copy(ids, writes=False)))
                for rank in ranks:
                    data = self._buffer(rank, ids)
                    if rank:
                        fill(self._lines[rank], data.data.cast("B"))
                    else:
                        self._own.read_blocks(ids, [data.data.cast("B")])
                    for in_whole, in_part in self._views(rank, ids, rows, data):
                        in_whole[...] = in_part

    def write_blocks(self, blocks: Blocks, pieces: Pieces) -> None:
        for ids, rows in rows_of(self._format, blocks, pieces, _BATCH_BYTES):
            ranks = self._holders(ids)
            with self._turn:
                for rank in reversed(ranks):
                    data = self._buffer(rank, ids)
                    for in_whole, in_part in self._views(rank, ids, rows, data):
                        in_part[...] = in_whole
                    if rank:
                        self._lines[rank].sendall(framed(Copy(ids, writes=True)))
                        self._lines[rank].sendall(data.data.cast("B"))
                    else:
                        self._own.write_blocks(ids, [data.data.cast("B")])
                for rank in filter(None, ranks):
                    fill(self._lines[rank], memoryview(bytearray(1)))

    def _holders(self, blocks: Blocks) -> list[int]:
        return [rank for rank, part in enumerate(self._parts) if part.format.bytes_of(blocks)]

    def _buffer(self, rank: int, blocks: Blocks) -> Bytes:
        return np.empty(self._parts[rank].format.bytes_of(blocks), np.uint8).reshape(len(blocks[0]), -1)

    def _views(self, rank: int, blocks: Blocks, whole: Rows, data: Bytes) -> Iterator[tuple[Bytes, Bytes]]:
        """For each group, the rank's part as it lies in the whole blocks, and as the rank has it."""
        part = self._parts[rank]
        heads, tokens = _slice(part.heads), _slice(part.tokens)
        own = _by_group(part.format, blocks, data)
        for group, in_whole in _by_group(self._format, blocks, whole.view(np.uint8)).items():
            if group in own and part.format.layout[group].whole_tokens:
                yield in_whole, own[group]
            elif group in own:
                yield in_whole[:, _slice(part.layers[group]), :, heads, tokens], own[group]


def _by_group(kv_format: KvFormat, blocks: Blocks, rows: Bytes) -> dict[int, Bytes]:
    """Views of [block, layer, key or value, head, token, byte]."""
    views, start = {}, 0
    for index, (group, size_bytes) in enumerate(zip(kv_format.layout, kv_format.group_bytes, strict=True)):
        if blocks[index] and size_bytes:
            axes = group.block_shape(kv_format.block_size)[:-1]
            views[index] = rows[:, start : start + size_bytes].reshape(len(rows), *axes, -1)
            start += size_bytes
    return views


def _slice(span: range) -> slice:
    return slice(span.start, span.stop, span.step)
