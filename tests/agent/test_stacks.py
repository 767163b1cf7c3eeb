"""Stacks from real processes that cannot help: one that holds the GIL, one that is stopped, one that is not ours."""

import asyncio
import os
import signal
from contextlib import asynccontextmanager
from types import SimpleNamespace

import msgspec
import psutil
import pytest

from stoker_agent.host import stacks
from stoker_agent.host.real_machine import start_process
from stoker_agent.host.supervisor import NodeContext, Program, Supervisor
from stoker_agent.store import open_store
from support.fleet import is_running

WEDGED = """
import ctypes, subprocess, sys
from stoker_core.launch import dump_stacks_on_signal

def hold_the_gil():
    print("wedged", flush=True)
    while True:
        ctypes.PyDLL(None).sleep(300)

if "deaf" not in sys.argv[1]:
    dump_stacks_on_signal()
subprocess.Popen(["sleep", "300"])
hold_the_gil()
"""


class Spec(msgspec.Struct):
    behaviour: str


@pytest.fixture(autouse=True)
def _wedged_is_importable(tmp_path, monkeypatch):
    # Like a worker, it does not die of SIGTERM before it has run its handlers.
    handler = "import os, signal; signal.signal(signal.SIGTERM, lambda *_: os._exit(0))"
    (tmp_path / "wedged.py").write_text(handler + WEDGED)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))


async def until(probe):
    async with asyncio.timeout(60):
        while not probe():
            await asyncio.sleep(0.02)


@asynccontextmanager
async def wedged(directory, behaviour="listens"):
    with open_store(directory) as store:
        program = Program("worker", "wedged", lambda: Spec(behaviour), behaviour, "127.0.0.1")
        context = NodeContext(directory, store, "token", lambda: None, SimpleNamespace(start=start_process))
        supervisor, log = Supervisor(program, context), directory / "worker.log"
        task = asyncio.create_task(supervisor.run())
        try:
            await until(lambda: log.exists() and "wedged" in log.read_text())
            yield supervisor, log, lambda: "\n".join(event.text for event in store.events)
        finally:
            task.cancel()
            await asyncio.wait([task])
            if supervisor.process:
                os.killpg(supervisor.process.pid, signal.SIGKILL)
            await supervisor.stop()


async def test_a_thread_that_holds_the_gil_is_seen_and_the_whole_group_goes(tmp_path, monkeypatch):
    monkeypatch.setattr(stacks, "_ANSWER_S", 60)
    async with wedged(tmp_path / "node") as (supervisor, log, journal):
        process = supervisor.process
        await supervisor.stacks.save(process, "no progress")
        assert "in hold_the_gil" in supervisor.stacks.file.read_text()
        assert supervisor.stacks.file.read_text() in log.read_text()
        assert f"saved its stacks to {supervisor.stacks.file}" in journal()
        group = process.remains()
        assert sorted(group) == sorted([process.pid, psutil.Process(process.pid).children()[0].pid])
        await supervisor.restart()
        await until(lambda: "all of its group are gone" in journal())
        assert not any(map(is_running, group))


async def test_a_stopped_process_is_described_and_gives_its_stacks_as_it_is_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(stacks, "_ANSWER_S", 0.1)
    async with wedged(tmp_path / "node") as (supervisor, _, journal):
        process = supervisor.process
        os.kill(process.pid, signal.SIGSTOP)
        await until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
        await supervisor.stacks.save(process, "it has not answered")
        saved = supervisor.stacks.file.read_text()
        assert "is stopped, by a signal or a debugger" in saved
        assert "No Python stacks" in saved
        await supervisor.restart()
        await until(lambda: "all of its group are gone" in journal())
        assert "in hold_the_gil" in supervisor.stacks.file.read_text()


async def test_asking_kills_no_process_and_the_files_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(stacks, "_ANSWER_S", 0.01)
    monkeypatch.setattr(stacks, "_SETTLE_S", 0.01)
    async with wedged(tmp_path / "node", "deaf") as (supervisor, log, journal):
        for _ in range(stacks.KEPT_FILES + 2):
            await supervisor.stacks.save(supervisor.process, "no progress")
        assert supervisor.record.incarnation == 1
        assert supervisor.process.alive
        folder = supervisor.stacks.file.parent
        assert len(list(folder.iterdir())) == stacks.KEPT_FILES
        assert supervisor.stacks.file == max(folder.iterdir())

        folder.rename(tmp_path / "elsewhere")
        folder.touch()
        await supervisor.stacks.save(supervisor.process, "with nowhere to save them")
        assert "cannot save its stacks" in journal()
        assert "with nowhere to save them" in log.read_text()
