"""Runs the engine's CUDA branches with no GPU. A tensor on `cuda:0` is one on the `meta` device, and reads as zeros.

It raises where CUDA would: for tensors on two devices, a product of two dtypes, and for what a graph cannot hold.
Triton's own binder says which launches would need a compilation. Streams, events and the allocator are only noted.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import triton
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

from stoker_engine.weights import Weights

CUDA, META = torch.device("cuda", 0), torch.device("meta")
TOTAL_BYTES, CONTEXT_BYTES = 80 * 2**30, 500 * 2**20
_READS = {Tensor.tolist, Tensor.item, Tensor.__int__, Tensor.__float__, Tensor.cpu}
_PRODUCTS = {torch.nn.functional.linear, torch.mm, torch.bmm, Tensor.matmul}


def _on_meta(value):
    is_cuda = isinstance(value, torch.device | str) and str(value).startswith("cuda")
    return META if is_cuda else value


def _load_zeros(weights, *_):
    """The readers' threads would be outside the mode."""
    for tensor in weights._tensors.values():
        tensor.zero_()


class AbsentGpu(TorchFunctionMode):
    def __init__(self, capability=(9, 0)):
        super().__init__()
        self.compiled = set()
        self.calls = []  # of the allocator and the graphs, and each wait for the device
        self.free_bytes, self.allowed_bytes = TOTAL_BYTES - CONTEXT_BYTES, TOTAL_BYTES
        self._capability, self._capturing, self._patches = capability, False, pytest.MonkeyPatch()

    def __enter__(self):
        capability, monkeypatch = self._capability, self._patches
        stream = SimpleNamespace(device=CUDA, wait_stream=lambda _: None, synchronize=self._wait)
        graph = SimpleNamespace(capture_begin=self._begin, capture_end=self._end, replay=self._noting("replay"))
        stand_ins = {
            "device_count": lambda: 1,
            "set_device": lambda _: None,
            "get_device_capability": lambda _: capability,
            "mem_get_info": lambda _: (self.free_bytes, TOTAL_BYTES),
            "memory_reserved": lambda _: 0,
            "set_per_process_memory_fraction": self._allow,
            "empty_cache": self._noting("empty_cache"),
            "Stream": lambda _, priority=0: stream,
            "current_stream": lambda _: stream,
            "stream": nullcontext,
            "Event": lambda blocking: SimpleNamespace(record=lambda _: None, synchronize=self._wait),
            "graph_pool_handle": lambda: None,
            "CUDAGraph": lambda: graph,
        }
        for name, stand_in in stand_ins.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        driver = SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 10 * capability[0] + capability[1], 32))
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr(triton.JITFunction, "run", lambda *given, **named: self._launch(*given, **named))
        monkeypatch.setattr(Weights, "load", _load_zeros)
        return super().__enter__()

    def __exit__(self, *error):
        self._patches.undo()
        super().__exit__(*error)

    def __torch_function__(self, operation, types, args=(), kwargs=None):
        if operation is torch.device:
            return operation(*args)
        args, kwargs = [*map(_on_meta, args)], {key: _on_meta(each) for key, each in (kwargs or {}).items()}
        kwargs.pop("pin_memory", None)
        if operation is Tensor.pin_memory:
            return args[0]
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if any(each.is_meta for each in tensors):
            return self._on_device(operation, tensors, args, kwargs)
        if operation is Tensor.to and META in args[1:]:
            assert not self._capturing, "a capture cannot copy from the host"
        return operation(*args, **kwargs)

    def _on_device(self, operation, tensors, args, kwargs):
        if operation == Tensor.device.__get__:
            return CUDA
        if operation == Tensor.is_cuda.__get__:
            return True
        if operation in _READS or operation is Tensor.__bool__ or (operation is Tensor.to and args[1:2] == ["cpu"]):
            if not kwargs.get("non_blocking"):
                self._wait()
            zeros = torch.zeros_like(args[0], device="cpu")
            return operation is Tensor.__bool__ or operation(zeros, *args[1:], **kwargs)
        if operation in _PRODUCTS:
            assert len({each.dtype for each in tensors}) == 1, f"{operation} has two dtypes"
        if any(each.dim() and not each.is_meta for each in tensors):
            assert operation is Tensor.copy_, f"{operation} has tensors on two devices"
            assert not self._capturing, "a capture cannot copy from the host"
        return operation(*args, **kwargs)

    def _launch(self, kernel, *args, grid, warmup, **options):
        with torch._C.DisableTorchFunction():
            assert all(each.is_meta for each in args if isinstance(each, Tensor)), "a kernel has the host's memory"
            assert 0 < grid[0] < 2**31 and all(0 < side < 2**16 for side in grid[1:]), grid
            _, specialisation, options = kernel.device_caches["absent"][-1](*args, **options)
        self.compiled.add((kernel.fn.__name__, *specialisation, *options.items()))

    def _noting(self, name):
        return lambda: self.calls.append(name)

    def _allow(self, fraction, device):
        assert isinstance(fraction, float) and 0 <= fraction <= 1
        self.allowed_bytes = fraction * TOTAL_BYTES

    def _wait(self):
        assert not self._capturing, "a capture cannot wait for the device"
        self.calls.append("wait")

    def _begin(self, pool, capture_error_mode):
        self.calls.append("capture")
        self._capturing = True

    def _end(self):
        self._capturing = False
