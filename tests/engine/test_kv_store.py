"""Copies between the pools and host memory, and the checksum that a device takes."""

import ctypes
import queue
import random
import threading
from types import SimpleNamespace

import pytest
import torch

from stoker_core.kv_format import CacheGroup, KvFormat
from stoker_engine import kv_store
from stoker_engine.host_memory import ThreadedMemory
from stoker_engine.kv_store import KvStore
from stoker_engine.transfer.device_staging import DeviceChecksum

ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
GROUPS = (CacheGroup("wide", 2, 2, 5), CacheGroup("narrow", 1, 1, 1))


def cut(view, block_bytes, chance):
    edges = sorted(chance.choices(range(0, len(view) + 1, block_bytes), k=3))
    return [view[start:end] for start, end in zip([0, *edges], [*edges, len(view)], strict=True)]


def as_the_model_sees_them(store, blocks):
    return b"".join(
        half[block].cpu().contiguous().view(torch.uint8).numpy().tobytes()
        for ids in zip(*blocks, strict=True)
        for layers, block in zip(store.layers, ids, strict=True)
        for layer in layers
        for half in (layer.keys, layer.values)
    )


@pytest.mark.parametrize("where", ["cpu", "cpu, as on a GPU", pytest.param("cuda:0", marks=ON_GPU)])
@pytest.mark.parametrize(("dtype", "groups"), [("float32", 1), ("bfloat16", 2)])
def test_any_blocks_go_in_and_out_in_any_pieces_and_touch_no_others(where, dtype, groups, monkeypatch):
    kv_format, chance = KvFormat("any", dtype, 3, GROUPS[:groups]), random.Random(1)
    size = kv_format.block_bytes
    monkeypatch.setattr(kv_store, "_BATCH_BYTES", 3 * size)
    store = KvStore(kv_format, 24, torch.device(where.split(",")[0]))
    if where != "cpu":
        store._host_pools = {}
    for _ in range(20):
        orders, count = [chance.sample(range(24), 24) for _ in range(groups)], chance.randint(1, 23)
        blocks, others = [order[:count] for order in orders], [order[count:] for order in orders]
        before, data = as_the_model_sees_them(store, others), bytearray(chance.randbytes(count * size))
        store.write_blocks(blocks, cut(memoryview(data), size, chance))
        assert (as_the_model_sees_them(store, blocks), as_the_model_sees_them(store, others)) == (data, before)
        back = bytearray(len(data) + size)
        store.read_blocks(blocks, cut(memoryview(back), size, chance))
        assert back == data + bytes(size)
        if where == "cpu":
            assert b"".join(store.in_place(blocks)) == data
    with pytest.raises(ValueError, match="do not fit"):
        store.read_blocks(orders, [memoryview(bytearray(size))])


@pytest.mark.parametrize("count", [1, 4095, 4096, 3 * 4096 + 7])
def test_the_device_checksum_sees_flips_swaps_and_length(count):
    checksum, chance = DeviceChecksum(torch.device("cpu")), random.Random(count)
    words = torch.frombuffer(bytearray(chance.randbytes(4 * count)), dtype=torch.int32)
    right = checksum(words)
    assert checksum(words.clone()) == right != checksum(torch.cat([words, words.new_zeros(1)]))
    for bit in range(32):
        damaged = words.clone()
        for word in chance.sample(range(count), min(count, 1 + bit % 2)):
            damaged.view(torch.uint8)[4 * word + bit // 8] ^= 1 << bit % 8
        assert checksum(damaged) != right
    if count > 4096:
        assert right not in (checksum(words.roll(1)), checksum(torch.cat([words[:8192].roll(4096), words[8192:]])))


@pytest.mark.parametrize("where", [pytest.param("cuda:0", marks=ON_GPU)])
def test_a_gpu_and_a_cpu_agree_on_the_checksum(where):
    words = torch.frombuffer(bytearray(random.Random(0).randbytes(4 * 50_001)), dtype=torch.int32)
    assert DeviceChecksum(torch.device(where))(words.to(where)) == DeviceChecksum(torch.device("cpu"))(words)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
async def test_the_host_tiers_memory_is_pinned_beside_a_gpu():
    view = await ThreadedMemory(torch.device("cuda", 0), executor=None).allocate(2**20)
    host = torch.frombuffer(view, dtype=torch.uint8).fill_(7)
    assert host.is_pinned()
    assert int(host.cuda(non_blocking=True).sum()) == 7 * 2**20


async def test_pinned_memory_is_given_back_on_its_own_gpu_while_it_is_mapped_and_off_the_event_loop(monkeypatch):
    current, device, unpinned = threading.local(), torch.device("cuda", 3), queue.Queue()

    def unregister(address):
        unpinned.put((getattr(current, "device", None), ctypes.string_at(address, 2), threading.current_thread()))

    runtime = SimpleNamespace(
        cudaHostRegister=lambda _address, size_bytes, _flags: 2 * (size_bytes > 2**20),
        cudaHostUnregister=unregister,
        cudaGetErrorString={2: "out of memory"}.get,
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "set_device", lambda chosen: setattr(current, "device", chosen))
    memory = ThreadedMemory(device, executor=None)
    part = (await memory.allocate(2**20))[:2]
    with pytest.raises(MemoryError, match="could not pin host memory: out of memory"):
        await memory.allocate(2**21)
    part[:] = b"kv"
    del part
    *where, thread = unpinned.get(timeout=10)
    assert where == [device, b"kv"] and thread is not threading.current_thread()


@pytest.mark.parametrize("where", [pytest.param("cuda:0", marks=ON_GPU)])
def test_a_block_that_lies_past_two_to_the_31_words_goes_in_and_out(where):
    kv_format = KvFormat("any", "bfloat16", 16, (CacheGroup("kv", 16, 8, 128),))
    last = 4 * 2**31 // kv_format.block_bytes + 1
    store, blocks = KvStore(kv_format, last + 1, torch.device(where)), [[last, 1]]
    data, back = bytearray(random.Random(0).randbytes(2 * store.block_bytes)), bytearray(2 * store.block_bytes)
    store.write_blocks(blocks, [memoryview(data)])
    store.read_blocks(blocks, [memoryview(back)])
    assert as_the_model_sees_them(store, blocks) == data == back
