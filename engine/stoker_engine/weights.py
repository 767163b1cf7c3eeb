"""Reads weights from a checkpoint straight into the tensors that use them."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from stoker_core.checkpoint.tensors import StoredTensor
from stoker_core.errors import StokerError
from stoker_core.kv_format import DTYPE_BYTES
from stoker_core.report import OnProgress, Progress
from stoker_engine.shard_reader import PIECE_BYTES, ShardReader

_READERS = 8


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

    def __init__(self, stored: Mapping[str, StoredTensor], device: torch.device, dtype: torch.dtype | None) -> None:
        """With no `dtype`, each tensor keeps the checkpoint's."""
        self._stored = stored
        self._dtype = dtype
        self._pieces: list[_Piece] = []
        self.device = device
        self.size_bytes = 0

    def declare(self, parts: Mapping[str, tuple[int, ...]]) -> Tensor:
        """One tensor that stacks the named ones, of the given shapes, along the first axis."""
        stored = [self._find(name, shape) for name, shape in parts.items()]
        rows = [part.shape[0] for part in stored]
        dtype = self._dtype or torch_dtype(stored[0].dtype)
        tensor = torch.empty((sum(rows), *stored[0].shape[1:]), dtype=dtype, device=self.device)
        for part, into in zip(stored, torch.split(tensor, rows), strict=True):
            self._pieces += _split(part, into.view(-1))
        self.size_bytes += tensor.nbytes
        return tensor

    def load(self, reader: ShardReader, on_progress: OnProgress) -> None:
        pieces = sorted(self._pieces, key=lambda piece: (piece.stored.file, piece.stored.offset, piece.first_element))
        done_bytes = 0
        with ThreadPoolExecutor(_READERS) as readers:
            for piece, _ in zip(pieces, readers.map(partial(_read, reader), pieces), strict=True):
                done_bytes += piece.into.nbytes
                on_progress(Progress("loading", done_bytes, self.size_bytes))
        self._pieces = []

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


def _read(reader: ShardReader, piece: _Piece) -> None:
    stored, into = piece.stored, piece.into
    dtype = torch_dtype(stored.dtype)
    direct = into.is_cpu and into.dtype == dtype
    landing = into if direct else torch.empty(len(into), dtype=dtype)
    offset = stored.offset + piece.first_element * dtype.itemsize
    reader.read(stored.file, offset, landing.view(torch.uint8).numpy().data)
    if not direct:
        into.copy_(landing)
