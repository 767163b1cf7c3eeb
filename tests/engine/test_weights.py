"""Loading, against the `safetensors` package."""

import os
import threading
from contextlib import nullcontext
from math import prod

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from stoker_core.checkpoint.tensors import find_tensors
from stoker_core.errors import StokerError
from stoker_core.parallel.manifest import Cut, Held
from stoker_engine import landing, weights
from stoker_engine.arena import Arena
from stoker_engine.shard_reader import PIECE_BYTES, ShardReader
from stoker_engine.weights import Weights, torch_dtype

CPU = torch.device("cpu")
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, chance = tmp_path_factory.mktemp("weights"), torch.Generator().manual_seed(0)
    shapes = {"long": (PIECE_BYTES // 2 + 1001,), "top": (5, 7), "bottom": (3, 7), "unused": (11,)}
    shapes |= {f"small-{number}": (number + 1,) for number in range(40)}
    tensors = {name: torch.randn(shape, generator=chance).bfloat16() for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def stacked(stored, names, dtype=None):
    shapes = [stored[name].shape for name in names]
    cuts = [
        Cut(name, shape, range(prod(shape[:-1])), range(shape[-1])) for name, shape in zip(names, shapes, strict=True)
    ]
    return Held((sum(shape[0] for shape in shapes), *shapes[0][1:]), dtype or stored[names[0]].dtype, lambda: cuts)


def assert_loads(folder, device=CPU, dtype=None, arena=None, reader=None):
    expected = load_file(folder / "model.safetensors")
    stored, loader, steps = find_tensors(folder), Weights(device, arena), []
    groups = [["top", "bottom"], ["long"], *([name] for name in expected if name.startswith("small"))]
    loaded = [loader.tensor(stacked(stored, names, dtype)) for names in groups]
    loader.load(stored, reader or ShardReader(bypass_cache=False), steps.append)
    for names, tensor in zip(groups, loaded, strict=True):
        assert torch.equal(
            tensor.cpu(), torch.cat([expected[name] for name in names]).to(torch_dtype(dtype or "bfloat16"))
        )
    assert steps[-1].done_bytes == steps[-1].total_bytes == sum(tensor.nbytes for tensor in loaded)
    return loaded


@pytest.mark.parametrize("dtype", [None, "float32"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=ON_GPU)])
def test_tensors_arrive_whole(folder, device, dtype):
    assert_loads(folder, torch.device(device), dtype)


@pytest.mark.parametrize("arena_bytes", [4096, 4 * PIECE_BYTES])
def test_an_arena_of_any_size_changes_no_weight(folder, arena_bytes):
    assert_loads(folder, arena=Arena(arena_bytes))


def test_an_arena_gives_back_what_was_not_taken():
    arena = Arena(64 * 2**20)
    arena._toucher.join()
    assert arena.settle() == 64 * 2**20
    arena.take(5)[:] = b"hello"
    resident_bytes = psutil.Process().memory_info().rss
    arena.release_rest()
    assert psutil.Process().memory_info().rss < resident_bytes - 48 * 2**20


def test_a_pinned_buffer_is_not_used_again_before_its_copy_has_ended(folder, monkeypatch):
    """Without a GPU: a stand-in for CUDA that copies as late as it may."""
    current, empty, copies = threading.local(), torch.empty, []

    class LateStream:
        def __init__(self, device):
            self.queue = []

        def wait_stream(self, other):
            pass

        def synchronize(self):
            while self.queue:
                into, staged = self.queue.pop(0)
                into[:] = staged
                copies.append(into)

    monkeypatch.setattr(torch.cuda, "Stream", LateStream)
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: nullcontext(setattr(current, "stream", stream)))
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "default_stream", lambda device: None)
    monkeypatch.setattr(torch, "empty", lambda *size, pin_memory=False, **options: empty(*size, **options))
    monkeypatch.setattr(torch.Tensor, "copy_", lambda *pair, non_blocking: current.stream.queue.append(pair))
    monkeypatch.setattr(weights, "landing_for", landing.PinnedLanding)
    loaded = assert_loads(folder, dtype="float32")
    assert sum(map(len, copies)) == sum(tensor.numel() for tensor in loaded)


def test_only_what_is_declared_is_read(folder):
    sizes = []

    class Counting(ShardReader):
        def read(self, path, offset, into):
            sizes.append(len(into))
            super().read(path, offset, into)

    loaded = assert_loads(folder, reader=Counting(bypass_cache=False))
    assert sum(sizes) == sum(tensor.nbytes for tensor in loaded)


def test_a_slow_drive_does_not_hold_up_another(tmp_path, monkeypatch):
    stored, second_drive_was_read = {}, threading.Event()
    for drive in "ab":
        (tmp_path / drive).mkdir()
        save_file({f"{drive}{n}": torch.ones(4) for n in range(30)}, tmp_path / drive / "model.safetensors")
        stored |= find_tensors(tmp_path / drive)

    class Uneven(ShardReader):
        def read(self, path, offset, into):
            if path.parent.name == "b":
                second_drive_was_read.set()
            assert second_drive_was_read.wait(20)
            super().read(path, offset, into)

    monkeypatch.setattr(weights, "drive_of", lambda path: ord(path.parent.name))
    loader = Weights(CPU)
    loaded = loader.tensor(stacked(stored, list(stored)))
    loader.load(stored, Uneven(bypass_cache=False), lambda _: None)
    assert loaded.tolist() == [1] * 240


def test_a_file_cut_short_during_the_load_is_named(tmp_path):
    save_file({"a": torch.ones(1000)}, tmp_path / "model.safetensors")
    stored, loader = find_tensors(tmp_path), Weights(CPU)
    loader.tensor(stacked(stored, ["a"]))
    os.truncate(tmp_path / "model.safetensors", 500)
    with pytest.raises(StokerError, match="truncated while it was being read"):
        loader.load(stored, ShardReader(bypass_cache=False), lambda _: None)
