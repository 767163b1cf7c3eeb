"""How an agent runs its parts of Mooncake Store."""

import os
import signal
import socket

import psutil
import pytest

from stoker_agent.cluster_cache import parts
from stoker_agent.cluster_cache.ssd import SsdFolder
from stoker_core.mooncake import split_address
from stoker_fleet.state import State
from support.cluster_store import MIB, cluster_store, until
from support.fleet import is_running


@pytest.mark.full
async def test_the_master_listens_only_on_its_address_and_frozen_parts_are_restarted(tmp_path, monkeypatch):
    async with cluster_store(tmp_path) as store:
        await store.start()
        connections = psutil.Process(store.master.pid).net_connections()
        assert [each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN] == ["127.0.0.1"] * 2

        monkeypatch.setattr(parts, "SILENT_AFTER_S", 1.5)
        monkeypatch.setattr(parts, "RESTART_AFTER_S", 4)
        frozen = {part: part.pid for part in (store.master, store.owners[0])}
        for pid in frozen.values():
            os.kill(pid, signal.SIGSTOP)
        await until(lambda: all(part.status().state is State.STALLED for part in frozen))
        assert "has not answered" in store.master.status().error
        await until(lambda: not any(map(is_running, frozen.values())))
        await until(lambda: all(part.status().state is State.READY for part in frozen))
        pids = [part.pid for part in frozen]
    assert not any(map(is_running, pids))


@pytest.mark.full
async def test_a_taken_port_and_too_little_memory_are_named(tmp_path):
    async with cluster_store(tmp_path, memory=MIB) as store:
        with socket.create_server(split_address(store.address)):
            store.master.supervise()
            store.owners[0].supervise()
            assert "already in use" in await until(lambda: store.master.status().error)
            assert "at least 16MiB" in await until(lambda: store.owners[0].status().error)


async def test_without_mooncake_each_part_gives_the_line_that_installs_it(tmp_path, monkeypatch):
    (tmp_path / "mooncake.py").write_text("raise ModuleNotFoundError('mooncake')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    async with cluster_store(tmp_path) as store:
        both = (store.master, store.owners[0])
        for part in both:
            part.supervise()
        for part in both:
            assert "pip install mooncake" in await until(lambda part=part: part.status().error)
        with socket.create_server(split_address(store.address)):
            tier = store.new_tier()
            assert "pip install mooncake" in await until(lambda: tier.report().warning)


def test_each_flush_empties_the_ssd_folder_once(tmp_path):
    folder = SsdFolder(tmp_path / "ssd")
    folder.prepare()
    survived = []
    for note in (500, 500, 400, 600):  # an older note can come back from another node's SSD
        (folder.data / "1.bucket").touch()
        folder.note_flush(note)
        folder.prepare()
        survived.append((folder.data / "1.bucket").exists())
    assert survived == [False, True, True, False]
