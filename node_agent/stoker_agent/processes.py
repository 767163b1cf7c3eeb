"""Finding and ending a node's own processes, and no others."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Iterable
from contextlib import suppress

import psutil

MARK_VARIABLE = "STOKER_PROCESS_MARK"
STOP_GRACE_S = 5.0
_WATCH_S = 0.2
_STOPPING_WATCH_S = 0.02


class ProcessGroup:
    """A process in a session of its own, and whatever it starts. It need not be this agent's child."""

    def __init__(self, leader: psutil.Process, child: subprocess.Popen[bytes] | None = None) -> None:
        self._leader = leader
        self._child = child
        self.pid = leader.pid

    @property
    def alive(self) -> bool:
        if self._child:
            return self._child.poll() is None
        try:
            return self._leader.is_running() and self._leader.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    @property
    def memory_bytes(self) -> int | None:
        with suppress(psutil.Error):
            return self._leader.memory_info().rss
        return None

    async def wait(self, interval_s: float = _WATCH_S) -> str:
        """Wait for the leader to end, kill what it leaves, and say how it ended."""
        while self.alive:
            await asyncio.sleep(interval_s)
        self._signal(signal.SIGKILL)  # orphans would hold on to the GPU's memory
        status = self._child.returncode if self._child else None
        if status is None:
            return "exited"
        return f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"

    async def stop(self) -> None:
        for signals in ((signal.SIGTERM, signal.SIGCONT), (signal.SIGKILL,)):
            for each in signals:
                self._signal(each)
            with suppress(TimeoutError):
                await asyncio.wait_for(self.wait(_STOPPING_WATCH_S), STOP_GRACE_S)
                return

    def _signal(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)


def find_members(marks: Iterable[str]) -> dict[str, list[psutil.Process]]:
    members: dict[str, list[psutil.Process]] = {mark: [] for mark in marks}
    for process in psutil.process_iter() if members else ():
        with suppress(psutil.Error, OSError):
            if (mark := process.environ().get(MARK_VARIABLE)) in members:
                members[mark].append(process)
    return members


def find_survivors(marks: Iterable[str]) -> dict[str, ProcessGroup]:
    """The live groups among `marks`. Members whose leader has died are killed."""
    survivors = {}
    for mark, processes in find_members(marks).items():
        if leader := next(filter(_leads_session, processes), None):
            survivors[mark] = ProcessGroup(leader)
            continue
        for orphan in processes:
            with suppress(psutil.Error):
                orphan.kill()
    return survivors


def _leads_session(process: psutil.Process) -> bool:
    with suppress(OSError):
        return os.getsid(process.pid) == process.pid
    return False
