"""The CPU's counterpart of CUDA graphs: notes a step's kernel calls and PyTorch operations, and makes them again.

Between two kernels, Python would leave memory idle for a third of a small model's decode step.
"""

import ctypes
import struct
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from stoker_kernels.cpu.calls import Caller, Operation
from stoker_kernels.cpu.kernels import CpuKernels
from stoker_kernels.interface import Kernels, Replay

_CALLS_PER_PART = 64  # whoever replays sees progress between parts
_UNFILLED = {torch.ops.aten.new_empty.default, torch.ops.aten.empty.memory_format, torch.ops.aten.empty_like.default}


class _Scratch:
    """Memory for temporaries, in sizes that are powers of two. Graphs run one at a time, so they all share it."""

    def __init__(self) -> None:
        self._blocks: dict[int, Tensor] = {}  # by address
        self._free: dict[int, list[Tensor]] = defaultdict(list)  # by size

    def lend(self, like: Tensor) -> Tensor:
        """The block is free again once the last view of the result has died."""
        size_bytes = 1 << max(like.untyped_storage().nbytes() - 1, 63).bit_length()
        free = self._free[size_bytes]
        block = free.pop() if free else torch.empty(size_bytes, dtype=torch.uint8)
        self._blocks[block.data_ptr()] = block
        weakref.finalize(lease := block.numpy(), free.append, block)
        return torch.frombuffer(lease, dtype=like.dtype).as_strided(like.shape, like.stride(), like.storage_offset())

    def unleased(self, tensor: Tensor) -> Tensor:
        """The same elements, through a tensor that does not keep a block on loan."""
        block = self._blocks.get(_address(tensor))
        if block is None:
            return tensor
        return block.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class _Calls:
    """Kernel calls that follow each other, made in one call to C."""

    def __init__(self, replay: Operation, calls: Sequence[tuple[Any, bytes]]) -> None:
        self._replay = replay
        self._arguments = [ctypes.create_string_buffer(arguments) for _, arguments in calls]
        addresses = [
            struct.pack("2P", ctypes.cast(operation, ctypes.c_void_p).value, ctypes.addressof(arguments))
            for (operation, _), arguments in zip(calls, self._arguments, strict=True)
        ]
        self._table = b"".join(addresses) + struct.pack("2P", 0, 0)

    def __call__(self) -> None:
        Caller().call(self._replay, self._table)


class _Recorder(Caller, TorchDispatchMode):
    def __init__(self, replay: Operation, scratch: _Scratch) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._replay, self._scratch = replay, scratch
        self._calls: list[tuple[Operation, bytes]] = []
        self.parts: list[Callable[[], object]] = []
        self.repeatable = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import the compiler, which takes seconds

    def call(self, operation: Operation, arguments: bytes) -> None:
        super().call(operation, arguments)
        self._calls.append((operation, arguments))
        if len(self._calls) == _CALLS_PER_PART:
            self.end_part()

    def fall_back(self) -> Kernels:
        self.repeatable = False  # the reference reads values into Python
        return super().fall_back()

    def end_part(self) -> None:
        if self._calls:
            self.parts.append(_Calls(self._replay, self._calls))
            self._calls = []

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs := kwargs or {}))
        if operation in _UNFILLED:
            return self._scratch.lend(result)
        inputs = {_address(each) for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)}
        results, mutates = tree_leaves(result), operation._schema.is_mutable
        if operation is torch.ops.aten.lift_fresh.default or not all(isinstance(each, Tensor) for each in results):
            self.repeatable = False  # a value has passed between Python and a tensor
            return result
        if torch.Tag.dynamic_output_shape in operation.tags:
            self.repeatable = False  # the result's shape may depend on values
        if not mutates and all(_address(each) in inputs for each in results):  # only views
            return result
        self.end_part()
        args, kwargs = tree_map_only(Tensor, self._scratch.unleased, (args, kwargs))
        again = partial(operation, *args, **kwargs)
        if mutates:
            self.parts.append(again)
            return result
        result = tree_map_only(Tensor, lambda each: self._scratch.lend(each).copy_(each), result)
        self.parts.append(partial(_fill, [self._scratch.unleased(each) for each in tree_leaves(result)], again))
        return result


def _fill(targets: list[Tensor], compute: Callable[[], Any]) -> None:
    results = compute()
    for target, result in zip(targets, [results] if isinstance(results, Tensor) else results, strict=True):
        target.copy_(result)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class CpuGraphs:
    """Implements `Graphs`. The step's kernels must be `kernels`, and what it reads must outlive the replay."""

    def __init__(self, kernels: CpuKernels) -> None:
        self._kernels = kernels
        self._scratch = _Scratch()

    def bucket(self, rows: int) -> int:
        return rows  # a graph is cheap here, and a row of padding is not

    def capture(self, step: Callable[[], None], largest_bytes: int = 0) -> Replay | None:
        kernels, usual = self._kernels, self._kernels.caller
        kernels.caller = recorder = _Recorder(kernels.library.stoker_replay, self._scratch)
        try:
            with recorder:
                step()
        finally:
            kernels.caller = usual
        recorder.end_part()
        return recorder.parts if recorder.repeatable else None
