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
from stoker_core.parallel.manifest import Cut, Held, HeldMatrix, stored_for
from stoker_core.report import OnProgress, Progress
from stoker_engine.arena import Arena
from stoker_engine.landing import HostLanding, Window, landing_for
from stoker_engine.shard_reader import PIECE_BYTES, ShardReader, drive_of
from stoker_kernels.interface import Matrix, Packed

_READERS_PER_DRIVE = 8
_STRIDED_PIECE_BYTES = 2**20  # each reader holds one beside the weights


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = torch.float8_e4m3fn if name == "float8" else getattr(torch, name)
    return dtype


@dataclass(frozen=True)
class _Piece:
    stored: StoredTensor
    first_element: int
    window: Window
    into: Tensor


class Weights:
    """Layers take what they need while they are built; `load` then fills it all. Nothing is initialised twice."""

    def __init__(self, device: torch.device, arena: Arena | None = None) -> None:
        self._arena = arena
        self._tensors: dict[Held, Tensor] = {}
        self.device = device
        self.size_bytes = 0

    def tensor(self, held: Held) -> Tensor:
        if held not in self._tensors:
            self._tensors[held] = self._allocate(held.shape, torch_dtype(held.dtype), held.on_host)
            self.size_bytes += self._tensors[held].nbytes
        return self._tensors[held]

    def matrix(self, held: HeldMatrix) -> Matrix:
        data = self.tensor(held.data)
        return Packed(data, self.tensor(held.scales), *held.block) if held.scales else data

    def load(self, stored: Mapping[str, StoredTensor], reader: ShardReader, on_progress: OnProgress) -> None:
        """Reads the rows of what was taken and nothing else, with readers of its own for each drive."""
        every_piece = [piece for held, tensor in self._tensors.items() for piece in _pieces(held, tensor, stored)]
        if self._arena:
            self._arena.release_rest()
        per_thread = threading.local()

        def read(piece: _Piece) -> int:
            if not hasattr(per_thread, "landing"):
                per_thread.landing = landing_for(self.device)
            offset = piece.stored.offset + piece.first_element * piece.window.dtype.itemsize
            landing = per_thread.landing if piece.into.device.type == self.device.type else HostLanding()
            landing.fill(piece.into, piece.window, partial(reader.read, piece.stored.file, offset))
            return piece.into.nbytes

        with ExitStack() as pools:
            reads = []
            for pieces in _by_drive(every_piece):
                pool = ThreadPoolExecutor(_READERS_PER_DRIVE, "reader")
                pools.callback(pool.shutdown, cancel_futures=True)
                reads += [pool.submit(read, piece) for piece in pieces]
            done_bytes = 0
            for finished in as_completed(reads):
                done_bytes += finished.result()
                on_progress(Progress("loading", done_bytes, self.size_bytes))

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype, on_host: bool) -> Tensor:
        if on_host and self.device.type == "cuda":
            return torch.empty(shape, dtype=dtype, pin_memory=True)
        if self._arena and self.device.type == "cpu" and (memory := self._arena.take(prod(shape) * dtype.itemsize)):
            return torch.frombuffer(memory, dtype=dtype).view(shape)
        return torch.empty(shape, dtype=dtype, device=self.device)


def _pieces(held: Held, tensor: Tensor, tensors: Mapping[str, StoredTensor]) -> Iterator[_Piece]:
    rest = tensor.view(-1)
    for cut in held.cuts():
        size = len(cut.rows) * len(cut.columns)
        yield from _split(cut, stored_for(cut, held, tensors), rest[:size])
        rest = rest[size:]


def _split(cut: Cut, stored: StoredTensor, into: Tensor) -> Iterator[_Piece]:
    dtype, rows, columns, width = torch_dtype(stored.dtype), cut.rows, cut.columns, cut.shape[-1]
    if not cut.transposed and (len(columns) == width or len(rows) == 1):
        start, step = rows.start * width + columns.start, PIECE_BYTES // dtype.itemsize
        for first in range(0, len(into), step):
            part = into[first : first + step]
            yield _Piece(stored, start + first, Window(dtype, (len(part),)), part)
        return
    # Whole rows are read, since a read for each part of a row would be slower than the bytes that it spared.
    grid = into.view(len(columns), -1).T if cut.transposed else into.view(len(rows), -1)
    step = max(1, _STRIDED_PIECE_BYTES // (width * dtype.itemsize))
    for first in range(0, len(rows), step):
        part = grid[first : first + step]
        window = Window(dtype, (len(part), width), slice(columns.start, columns.stop))
        yield _Piece(stored, (rows.start + first) * width, window, part)


def _by_drive(pieces: list[_Piece]) -> list[list[_Piece]]:
    """Each drive's pieces, in the order in which they lie in their files."""
    drives = {file: drive_of(file) for file in {piece.stored.file for piece in pieces}}
    groups = defaultdict(list)
    for piece in sorted(pieces, key=lambda piece: (piece.stored.file, piece.stored.offset, piece.first_element)):
        groups[drives[piece.stored.file]].append(piece)
    return list(groups.values())
