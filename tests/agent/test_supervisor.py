"""The supervisor over real processes: a stand-in for rank 0, which starts one child."""

import asyncio
import os
import signal
import sqlite3
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import msgspec
import psutil
import pytest

from stoker_agent.host import supervisor as supervisor_module
from stoker_agent.host.processes import find_survivors
from stoker_agent.host.real_machine import start_process
from stoker_agent.host.supervisor import Backoff, NodeContext, Program, Supervisor
from stoker_agent.node import stop_leftovers
from stoker_agent.store import NodeBusyError, open_store
from stoker_agent.workers import generations as generations_module
from stoker_agent.workers.kinds import OwnEngine
from stoker_agent.workers.record import Posting, WorkerRecord
from stoker_core.errors import StokerError
from stoker_core.launch import WorkerSpec
from stoker_core.protocol import PROTOCOL_VERSION, Role
from support.fleet import is_running

RANK_ZERO = """
import os, subprocess, sys, time
if "fail" in sys.argv[1]:
    open(os.environ["STOKER_FAILURE_FILE"], "w").write("the checkpoint is missing")
    sys.exit(1)
subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"])
print("x" * 100, flush=True)
time.sleep(300)
"""


class Spec(msgspec.Struct):
    behaviour: str


@pytest.fixture(autouse=True)
def _rank_zero_is_importable(tmp_path, monkeypatch):
    (tmp_path / "rank_zero.py").write_text(RANK_ZERO)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))


async def until(probe):
    async with asyncio.timeout(60):
        while not (result := probe()):
            await asyncio.sleep(0.02)
    return result


def make(directory, store, behaviour="serve", token="token"):
    program = Program("worker", "rank_zero", lambda: Spec(behaviour), behaviour, "127.0.0.1")
    return Supervisor(program, NodeContext(directory, store, token, lambda: None, SimpleNamespace(start=start_process)))


@asynccontextmanager
async def node(directory, behaviour="serve"):
    with open_store(directory) as store:
        supervisor = make(directory, store, behaviour)
        supervisor.task = asyncio.create_task(supervisor.run())
        try:
            yield supervisor, store
        finally:
            supervisor.task.cancel()
            await asyncio.wait([supervisor.task])
            await supervisor.stop()


async def ranks(supervisor):
    def both():
        with suppress(AttributeError, IndexError, psutil.Error):
            return supervisor.process.pid, psutil.Process(supervisor.process.pid).children()[0].pid

    return await until(both)


async def test_ranks_die_with_their_rank_zero_which_is_restarted(tmp_path):
    async with node(tmp_path / "node") as (supervisor, store):
        leader, rank = await ranks(supervisor)
        os.kill(leader, signal.SIGKILL)
        await until(lambda: not is_running(rank) and supervisor.record.incarnation == 2)
        assert any("killed by signal 9" in event.text for event in store.events)
        reborn = await ranks(supervisor)
    await until(lambda: not any(map(is_running, reborn)))


async def test_an_agent_adopts_or_reaps_only_its_own(tmp_path):
    async with node(tmp_path / "a") as (mine, store), node(tmp_path / "b") as (theirs, _):
        (leader, rank), others = await ranks(mine), await ranks(theirs)
        mine.task.cancel()
        (survivor,) = find_survivors([mine.record.mark]).values()
        assert survivor.pid == leader
        assert make(tmp_path / "a", store).adopt(survivor)
        assert not make(tmp_path / "a", store, behaviour="changed").adopt(survivor)
        assert not make(tmp_path / "a", store, token="rotated").adopt(survivor)

        os.kill(leader, signal.SIGKILL)  # with no agent to notice
        await until(lambda: not is_running(leader))
        assert is_running(rank)
        assert await stop_leftovers(store) == 0
        await until(lambda: not is_running(rank))
        assert all(map(is_running, others))


async def test_an_upgraded_agent_replaces_a_worker_that_its_gateway_would_refuse(tmp_path, monkeypatch):
    def supervisor_speaking(version):
        monkeypatch.setattr(generations_module, "PROTOCOL_VERSION", version)
        spec = WorkerSpec("worker", "model", "source", Role.MIXED, "127.0.0.1")
        context = NodeContext(tmp_path, store, "token", lambda: None, SimpleNamespace(models=None))
        return generations_module.Generations(OwnEngine(spec, store, None, None), None, context, None).supervisors[0]

    with open_store(tmp_path) as store:
        store.workers["worker"] = WorkerRecord("model", Posting("model", "source"))
        supervisor_speaking(PROTOCOL_VERSION - 1)._record_start("unused")
        assert supervisor_speaking(PROTOCOL_VERSION - 1).adopt(SimpleNamespace(pid=0))
        assert not supervisor_speaking(PROTOCOL_VERSION).adopt(SimpleNamespace(pid=0))


async def test_a_frozen_process_can_be_stopped(tmp_path):
    async with node(tmp_path / "node") as (supervisor, _):
        pids = await ranks(supervisor)
        os.kill(pids[0], signal.SIGSTOP)
    await until(lambda: not any(map(is_running, pids)))


async def test_a_process_that_gives_up_is_quoted(tmp_path):
    async with node(tmp_path / "node", "fail") as (supervisor, _):
        assert await until(lambda: supervisor.error) == "the checkpoint is missing"


async def test_a_log_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor_module, "MAX_LOG_BYTES", 50)
    log = tmp_path / "node" / "worker.log"
    async with node(tmp_path / "node") as (supervisor, _):
        await until(lambda: log.exists() and log.stat().st_size == 101)
        supervisor.trim_log()
    assert (log.stat().st_size, log.with_suffix(".log.1").stat().st_size) == (0, 101)


def test_pauses_double_up_to_a_bound_and_reset_after_a_steady_run():
    backoff = Backoff()
    assert [backoff.pause_after(1) for _ in range(9)] == [0.25, 0.5, 1, 2, 4, 8, 16, 30, 30]
    assert [backoff.pause_after(600), backoff.pause_after(1)] == [0.25, 0.5]


def test_a_chosen_role_holds_until_the_fleet_file_changes(tmp_path):
    with open_store(tmp_path) as store:
        store.set_role("worker", Role.PREFILL, Role.DECODE)
        store.journal("worker", "moved")
        with pytest.raises(NodeBusyError), open_store(tmp_path):
            pass
    with open_store(tmp_path) as store:
        assert [event.text for event in store.events] == ["moved"]
        assert store.role("worker", Role.PREFILL) is Role.DECODE
        assert store.role("worker", Role.MIXED) is Role.MIXED
        assert store.role("worker", Role.PREFILL) is Role.PREFILL


def test_a_damaged_or_newer_store_is_refused_and_left_alone(tmp_path):
    database = sqlite3.connect(tmp_path / "node.db")
    database.execute("PRAGMA user_version = 99")
    database.close()
    with pytest.raises(StokerError, match="format 99, from a newer Stoker"), open_store(tmp_path):
        pass
    (tmp_path / "node.db").write_bytes(b"not a database" * 100)
    with pytest.raises(StokerError, match=r"cannot open .*node\.db"), open_store(tmp_path):
        pass
    assert (tmp_path / "node.db").read_bytes() == b"not a database" * 100
