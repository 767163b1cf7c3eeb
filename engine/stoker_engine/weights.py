"""Reads weights from a checkpoint straight into the tensors that use them."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from math import prod

import torch
from torch import Tensor

from stoker_core.checkpoint.tensors import StoredTensor
from stoker_core.errors import StokerError
from stoker_core.kv_format import DTYPE_BYTES
from stoker_core.report import OnProgress, Progress
from stoker_engine.arena import Arena
from stoker_engine.landing import landing_for
from stoker_engine.shard_reader import PIECE_BYTES, ShardReader, drive_of

_READERS_PER_DRIVE = 8


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


@dataclass(frozen=True)
class _Piece:
    stored: StoredTensor
    first_element: int
    into: Tensor  # flat


class Weights:
    """Layers declare what they need while they are built; `load` then fills it all. Nothing is initialised twice."""

    def __init__(
        self,
        stored: Mapping[str, StoredTensor],
        device: torch.device,
        dtype: torch.dtype | None,
        arena: Arena | None = None,
    ) -> None:
        """With no `dtype`, each tensor keeps the checkpoint's."""
        self._stored = stored
        self._dtype = dtype
        self._arena = arena
        self._pieces: list[_Piece] = []
        self.device = device
        self.size_bytes = 0

    def declare(self, parts: Mapping[str, tuple[int, ...]]) -> Tensor:
        """One tensor that stacks the named ones, of the given shapes, along the first axis."""
        stored = [self._find(name, shape) for name, shape in parts.items()]
        rows = [part.shape[0] for part in stored]
        dtype = self._dtype or torch_dtype(stored[0].dtype)
        tensor = self._allocate((sum(rows), *stored[0].shape[1:]), dtype)
        for part, into in zip(stored, torch.split(tensor, rows), strict=True):
            self._pieces += _split(part, into.view(-1))
        self.size_bytes += tensor.nbytes
        return tensor

    def load(self, reader: ShardReader, on_progress: OnProgress) -> None:
        """Reads what was declared and nothing else, with readers of its own for each drive."""
        if self._arena:
            self._arena.release_rest()
        per_thread = threading.local()

        def read(piece: _Piece) -> int:
            if not hasattr(per_thread, "landing"):
                per_thread.landing = landing_for(self.device)
            stored, dtype = piece.stored, torch_dtype(piece.stored.dtype)
            offset = stored.offset + piece.first_element * dtype.itemsize
            per_thread.landing.fill(piece.into, dtype, partial(reader.read, stored.file, offset))
            return piece.into.nbytes

        with ExitStack() as pools:
            reads = []
            for pieces in _by_drive(self._pieces):
                pool = ThreadPoolExecutor(_READERS_PER_DRIVE, "reader")
                pools.callback(pool.shutdown, cancel_futures=True)
                reads += [pool.submit(read, piece) for piece in pieces]
            done_bytes = 0
            for finished in as_completed(reads):
                done_bytes += finished.result()
                on_progress(Progress("loading", done_bytes, self.size_bytes))
        self._pieces = []

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self._arena and self.device.type == "cpu" and (memory := self._arena.take(prod(shape) * dtype.itemsize)):
            return torch.frombuffer(memory, dtype=dtype).view(shape)
        return torch.empty(shape, dtype=dtype, device=self.device)

    def _find(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        stored = self._stored.get(name)
        if stored is None:
            raise StokerError(f"the checkpoint has no tensor {name}")
        if stored.dtype not in DTYPE_BYTES:
            raise StokerError(f"{name} is stored as {stored.dtype}; supported: {', '.join(DTYPE_BYTES)}")
        if stored.shape != shape:
            raise StokerError(f"{name} has the shape {list(stored.shape)}, but config.json implies {list(shape)}")
        return stored


def _split(stored: StoredTensor, into: Tensor) -> Iterator[_Piece]:
    step = PIECE_BYTES // DTYPE_BYTES[stored.dtype]
    return (_Piece(stored, first, into[first : first + step]) for first in range(0, len(into), step))


def _by_drive(pieces: list[_Piece]) -> list[list[_Piece]]:
    """Each drive's pieces, in the order in which they lie in their files."""
    drives = {file: drive_of(file) for file in {piece.stored.file for piece in pieces}}
    groups = defaultdict(list)
    for piece in sorted(pieces, key=lambda piece: (piece.stored.file, piece.stored.offset, piece.first_element)):
        groups[drives[piece.stored.file]].append(piece)
    return list(groups.values())
