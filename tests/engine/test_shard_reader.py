import os
import random

import pytest

from stoker_core.errors import StokerError
from stoker_engine import shard_reader
from stoker_engine.shard_reader import PIECE_BYTES, ShardReader


@pytest.fixture(params=["cached", "direct", "direct is refused"])
def reader(request, monkeypatch):
    if request.param != "cached":
        monkeypatch.setattr(shard_reader, "_is_cached", lambda *_: False)
    if request.param == "direct is refused":
        monkeypatch.setattr(os, "O_DIRECT", os.O_DIRECTORY)
    return ShardReader(bypass_cache=True)


def test_any_range_reads_the_same(reader, tmp_path):
    chance = random.Random(0)
    data = chance.randbytes(PIECE_BYTES + 10_001)
    (tmp_path / "shard").write_bytes(data)
    ranges = [(0, 1), (4095, 2), (4096, 4096), (len(data) - 1, 1), (4095, PIECE_BYTES), (10_001, PIECE_BYTES)]
    ranges += [(chance.randrange(PIECE_BYTES), chance.randint(1, 10_000)) for _ in range(50)]
    for offset, size in ranges:
        into = bytearray(size)
        reader.read(tmp_path / "shard", offset, memoryview(into))
        assert into == data[offset : offset + size]


def test_a_file_that_has_shrunk_or_gone_is_named(reader, tmp_path):
    (tmp_path / "shard").write_bytes(b"short")
    with pytest.raises(StokerError, match="shard was truncated"):
        reader.read(tmp_path / "shard", 2, memoryview(bytearray(100)))
    with pytest.raises(StokerError, match=r"cannot read .*gone"):
        reader.read(tmp_path / "gone", 0, memoryview(bytearray(1)))
