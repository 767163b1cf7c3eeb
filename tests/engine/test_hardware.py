import os
import subprocess
import sys

import psutil
import pytest

from stoker_core.checkpoint.config import parse_config
from stoker_core.errors import StokerError
from stoker_core.kv_format import CacheGroup, KvFormat
from stoker_core.launch import WorkerSpec
from stoker_core.memory_plan import kv_blocks
from stoker_core.parallel.footprint import Setup
from stoker_core.protocol import Role
from stoker_engine.hardware import choose_hardware, require_fp8_if_needed
from stoker_engine.memory_share import memory_share
from support.giants import DEEPSEEK, KIMI

MIB_BLOCKS = KvFormat("", "bfloat16", 16, (CacheGroup("full", 16, 8, 128),))


def choose(gpu_count, **settings):
    hardware = choose_hardware(WorkerSpec("worker", "model", "", Role.MIXED, "", **settings), gpu_count)
    return str(hardware.device), hardware.sharers


def test_workers_spread_over_the_gpus_and_know_who_shares_theirs():
    assert [choose(2, peer_index=index, peer_count=3) for index in range(3)] == [
        ("cuda:0", 2),
        ("cuda:1", 1),
        ("cuda:0", 2),
    ]
    assert choose(0, peer_count=3) == choose(8, device="cpu", peer_count=3) == ("cpu", 3)
    with pytest.raises(StokerError, match=r"cuda:2 was asked for, but torch .* sees 2 GPUs"):
        choose(2, device="cuda:2")


def test_each_worker_gets_the_same_share_whoever_starts_first(tmp_path):
    with memory_share(tmp_path, 2, free_bytes=lambda: 60, own_bytes=lambda: 28) as first:
        assert first == 30
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as peer:
        (tmp_path / f"{os.getpid()}.claim").unlink()
        (tmp_path / f"{peer.pid}.claim").write_text(f"{psutil.Process(peer.pid).create_time()} 28")
        with memory_share(tmp_path, 2, lambda: 32, lambda: 0) as beside_a_live_peer:
            assert beside_a_live_peer == 30
        (tmp_path / f"{peer.pid}.claim").write_text(f"{psutil.Process(peer.pid).create_time()} resident")
        with memory_share(tmp_path, 2, lambda: 2**30, lambda: 0) as on_the_host:
            assert on_the_host > 2**29
        peer.communicate(b"\n")
    with memory_share(tmp_path, 2, lambda: 60, lambda: 0) as after_it_died:
        assert after_it_died == 30


def test_the_pool_takes_the_room_up_to_what_can_be_used():
    assert MIB_BLOCKS.block_bytes == 2**20
    assert kv_blocks(MIB_BLOCKS, 100 * 2**20, None, wanted_tokens=10**6) == 100
    assert kv_blocks(MIB_BLOCKS, 100 * 2**20, None, wanted_tokens=160) == 10
    assert kv_blocks(MIB_BLOCKS, 100 * 2**20, 64 * 2**20, wanted_tokens=160) == 64


@pytest.mark.parametrize(
    ("room_mib", "requested_bytes", "message"),
    [(100, 2**30, "1,024 MiB does not fit: 100 MiB"), (100, 0, "too small"), (-300, None, "300 MiB short")],
)
def test_a_pool_that_cannot_be_had_says_why(room_mib, requested_bytes, message):
    with pytest.raises(StokerError, match=message):
        kv_blocks(MIB_BLOCKS, room_mib * 2**20, requested_bytes, 10**6)


def test_a_server_may_open_more_files_than_the_usual_limit_allows():
    script = (
        "import resource as r; from stoker_core.host import allow_open_files;"
        "r.setrlimit(r.RLIMIT_NOFILE, (256, 1000)); allow_open_files(); print(*r.getrlimit(r.RLIMIT_NOFILE))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["1000", "1000"]


@pytest.mark.parametrize(
    ("config", "kv_dtype", "cause"), [(DEEPSEEK, None, "an FP8 checkpoint"), (KIMI, "float8", 'kv_dtype = "float8"')]
)
def test_fp8_is_refused_on_a_gpu_that_lacks_it(config, kv_dtype, cause):
    setup = Setup(parse_config(config), None, "cuda", kv_dtype=kv_dtype)
    with pytest.raises(StokerError, match=f"{cause} needs .* 8.9 or later, and this one has 8.0"):
        require_fp8_if_needed(setup, (8, 0))
    require_fp8_if_needed(setup, (8, 9))
    require_fp8_if_needed(Setup(parse_config(KIMI), None, "cuda"), (8, 0))
