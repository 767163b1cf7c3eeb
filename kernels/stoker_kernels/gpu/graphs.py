"""CUDA graphs."""

import logging
from collections.abc import Callable

import torch

from stoker_kernels.gpu.tiles import power_of_two_from
from stoker_kernels.interface import Replay

log = logging.getLogger(__name__)


class CudaGraphs:
    """Implements `Graphs`. They run one at a time, and so share one pool of memory for their temporaries."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._pool = torch.cuda.graph_pool_handle()

    def bucket(self, rows: int) -> int:
        step = 8 if rows <= 64 else 16
        return min(power_of_two_from(rows), -(-rows // step) * step)

    def capture(self, step: Callable[[], None], largest_bytes: int = 0) -> Replay | None:
        """Without `torch.cuda.graph`, which would also free the pinned buffers that steps and copies reuse."""
        usual, graph = torch.cuda.current_stream(self._stream.device), torch.cuda.CUDAGraph()

        def step_with_room() -> None:
            # Buckets come smallest first. The allocator can split one large block, but not join smaller ones.
            torch.empty(2 * largest_bytes, dtype=torch.uint8, device=self._stream.device)
            step()

        self._stream.wait_stream(usual)
        with torch.cuda.stream(self._stream):
            step_with_room()  # a capture runs nothing; and here, cuBLAS gets its workspace outside the pool
            self._stream.synchronize()  # or `empty_cache` would wait instead, with the allocator locked
            try:
                torch.cuda.empty_cache()  # during a capture, the allocator cannot give up cached blocks to make room
                graph.capture_begin(self._pool, capture_error_mode="thread_local")  # other threads go on copying KV
                try:
                    step_with_room()
                finally:
                    graph.capture_end()
            except RuntimeError as error:
                log.warning("a CUDA graph could not be captured: %s", error)
                return None
        return [graph.replay]
