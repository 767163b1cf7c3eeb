"""A step's small transfers between host and device. Only `Fence.wait` makes the host wait."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

ALIGNMENT_BYTES = 16  # Triton compiles another kernel for an address that is not a multiple
_DTYPES = {np.dtype(name): getattr(torch, name) for name in ("int32", "int64", "float32")}


def upload(arrays: Sequence[NDArray[Any]], device: torch.device, into: Tensor | None = None) -> list[Tensor]:
    """Vectors, in one copy. Inside `into`, which must be no view, an address depends only on the sizes before it."""
    starts, end = [], 0
    for array in arrays:
        starts.append(end)
        end += array.nbytes + -array.nbytes % ALIGNMENT_BYTES
    on_host = torch.empty(end, dtype=torch.uint8, pin_memory=device.type == "cuda")
    memory = on_host.numpy().data
    for start, array in zip(starts, arrays, strict=True):
        memory[start : start + array.nbytes] = array.tobytes()
    sent = on_host.to(device, non_blocking=True) if into is None else into[:end].copy_(on_host, non_blocking=True)
    typed = {dtype: sent.view(_DTYPES[dtype]) for dtype in {array.dtype for array in arrays}}
    return [
        typed[array.dtype].as_strided((len(array),), (1,), start // array.itemsize)
        for start, array in zip(starts, arrays, strict=True)
    ]


def download(tensor: Tensor) -> Tensor:
    """A copy on the host, which may be read after a later fence."""
    return tensor.to("cpu", non_blocking=True, copy=True)


class Fence:
    """Stands behind all that this thread has asked of the device so far."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._event = device, None
        if device.type == "cuda":  # a blocking event lets the waiting thread sleep, where another would spin
            self._event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
            self._event.record(torch.cuda.current_stream(device))

    def wait(self) -> None:
        """From any thread."""
        if self._event:
            torch.cuda.set_device(self._device)  # or a new thread might open a context on GPU 0
            self._event.synchronize()
