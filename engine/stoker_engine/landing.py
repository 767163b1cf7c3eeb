"""Where bytes from the disk land on their way into a tensor. Each reading thread has its own."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from stoker_engine.shard_reader import PIECE_BYTES

Read = Callable[[memoryview], None]


class Window(NamedTuple):
    """What one read brings, and the part of it that is wanted."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    columns: slice = slice(None)


class Landing(Protocol):
    def fill(self, into: Tensor, window: Window, read: Read) -> None:
        """The window takes at most `PIECE_BYTES`. `into` is complete on return."""


class HostLanding:
    def fill(self, into: Tensor, window: Window, read: Read) -> None:
        if (into.dtype, into.shape) == window[:2] and into.is_contiguous():
            read(_bytes_of(into))
        else:
            into.copy_(_read_into(torch.empty(window.shape, dtype=window.dtype), read)[..., window.columns])


class PinnedLanding:
    """A pinned buffer and a stream. While one thread's copy crosses the bus, the others read."""

    def __init__(self, device: torch.device) -> None:
        torch.cuda.set_device(device)  # or this thread would make a context on GPU 0
        self._buffer = torch.empty(PIECE_BYTES, dtype=torch.uint8, pin_memory=True)
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        # A tensor may have been given memory that a kernel queued earlier is still to write.
        self._stream.wait_stream(torch.cuda.default_stream(device))

    def fill(self, into: Tensor, window: Window, read: Read) -> None:
        staged = _read_into(self._buffer.view(window.dtype)[: prod(window.shape)].view(window.shape), read)
        with torch.cuda.stream(self._stream):
            into.copy_(staged[..., window.columns], non_blocking=True)
        self._stream.synchronize()  # before the buffer is used again


def landing_for(device: torch.device) -> Landing:
    return PinnedLanding(device) if device.type == "cuda" else HostLanding()


def _read_into(tensor: Tensor, read: Read) -> Tensor:
    read(_bytes_of(tensor))
    return tensor


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
