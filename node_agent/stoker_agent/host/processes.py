"""Finding and ending a node's own processes, and no others."""

import asyncio
import os
import signal
import subprocess
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from stoker_core.launch import DUMP_SIGNAL

MARK_VARIABLE = "STOKER_PROCESS_MARK"
STOP_GRACE_S = 5.0
_WATCH_S = 0.2
_STOPPING_WATCH_S = 0.02
_MOST_DESCRIBED = 16  # processes of a group, and kinds of thread in each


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

    def ask_for_stacks(self) -> str:
        lines = [line for pid in self.remains()[:_MOST_DESCRIBED] for line in _described(pid)]
        self._signal(DUMP_SIGNAL)
        return "\n".join(lines)

    def remains(self) -> list[int]:
        try:
            os.killpg(self.pid, 0)
        except (ProcessLookupError, PermissionError):
            return []
        found = []
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if os.getpgid(pid) == self.pid and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                    found.append(pid)
        return found

    def _signal(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)


def _described(pid: int) -> list[str]:
    """As the kernel sees it, which needs nothing of the process: it may be stopped, or stuck in a driver."""
    try:
        status = psutil.Process(pid).status()
    except psutil.Error:
        return []
    threads = Counter(filter(None, map(_thread_state, Path(f"/proc/{pid}/task").glob("*"))))
    cause = ", by a signal or a debugger" if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP) else ""
    kinds = [f"  {count} x {state}" for state, count in threads.most_common(_MOST_DESCRIBED)]
    return [f"Process {pid} is {status}{cause}. Its threads:", *kinds]


def _thread_state(folder: Path) -> str | None:
    with suppress(OSError, IndexError):
        name, _, rest = (folder / "stat").read_text(errors="replace").partition("(")[2].rpartition(")")
        state = f"{name}, state {rest.split()[0]}"
        with suppress(OSError):
            if (call := (folder / "wchan").read_text()) not in ("", "0"):
                state += f", in {call}"
        return state
    return None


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
