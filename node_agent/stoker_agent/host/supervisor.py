"""Keeps one process running."""

import asyncio
import hashlib
import logging
import os
import secrets
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from stoker_agent.host.machine import Launch, Machine, Process
from stoker_agent.host.stacks import StackKeeper
from stoker_agent.store import NodeStore, ProcessRecord
from stoker_core.errors import StokerError
from stoker_core.network import http_url, listen
from stoker_core.tls import TlsFiles

log = logging.getLogger(__name__)

MAX_LOG_BYTES = 16 * 2**20  # and one older file of that size
_FIRST_PAUSE_S = 0.25
_LONGEST_PAUSE_S = 30.0
_STEADY_AFTER_S = 60.0
_HALTED_WATCH_S = 0.5
_REMAINS_WAIT_S = 10.0
_REMAINS_WATCH_S = 0.05


def trim_log(log_file: Path) -> None:
    # The process keeps its file open, so the file is copied and emptied, not renamed.
    with suppress(OSError):
        if log_file.stat().st_size > MAX_LOG_BYTES:
            try:
                shutil.copyfile(log_file, f"{log_file}.1")
            finally:
                os.truncate(log_file, 0)


class Backoff:
    """Pauses that double while a process keeps dying young."""

    def __init__(self) -> None:
        self._pause_s = _FIRST_PAUSE_S

    def pause_after(self, lived_s: float) -> float:
        pause_s = _FIRST_PAUSE_S if lived_s >= _STEADY_AFTER_S else self._pause_s
        self._pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
        return pause_s


@dataclass(frozen=True)
class Program:
    name: str
    module: str
    spec: Callable[[], msgspec.Struct]  # asked at each start
    settings: object  # a survivor that was started with other settings is replaced, not adopted
    host: str
    port: int = 0
    generation: int = 0  # several may run at once under one name, and share its log
    halt: Callable[[], str | None] = lambda: None  # why it must not be started, unless an operator asks
    plain_http: bool = False  # even on a fleet with TLS
    private_fields: Mapping[str, object] = field(default_factory=dict)  # of its spec, kept off the command line


@dataclass(frozen=True)
class NodeContext:
    directory: Path
    store: NodeStore
    token: str
    on_change: Callable[[], None]
    machine: Machine
    tls: TlsFiles | None = None


class Supervisor:
    def __init__(self, program: Program, node: NodeContext) -> None:
        self._program = program
        self._node = node
        settings = [program.settings, node.token, *([node.tls] if node.tls else [])]
        self._settings = hashlib.sha256(msgspec.json.encode(settings, enc_hook=int)).hexdigest()
        self._log_file = node.directory / f"{program.name}.log"
        self.name = f"{program.name}+{program.generation}" if program.generation else program.name
        self._failure_file = node.directory / f"{self.name}.failure"
        self._dump_file = node.directory / f"{self.name}.dump"
        self.stacks = StackKeeper(program.name, self._dump_file, self._log_file, self._journal)
        self.record = node.store.processes().get(self.name)
        self.process: Process | None = None
        self.started_s = time.monotonic()
        self._restart_wanted = asyncio.Event()
        self.error: str | None = None  # why the last process ended
        self.crashes = 0

    def adopt(self, survivor: Process) -> bool:
        if self.record is None or self.record.settings != self._settings:
            return False
        self.process = survivor
        self._journal(f"adopted process {survivor.pid}")
        return True

    async def run(self) -> None:
        """Until cancelled, which leaves the process running."""
        backoff, asked = Backoff(), False
        while True:
            if not (self.process or asked):
                await self._wait_while_halted()
            self.started_s = time.monotonic()
            try:
                self.process = self.process or self._start()
                self._node.on_change()
                ending = await self.process.wait()
                await self._see_off(self.process)
                self.error = self._last_words() or f"{ending}; see {self._log_file}"
            except (StokerError, OSError) as error:
                self.error = str(error)
            self.process = None
            pause_s = backoff.pause_after(time.monotonic() - self.started_s)
            if self._restart_wanted.is_set():
                self.error, backoff = None, Backoff()
            else:
                self.crashes += 1
                plan = "and halted" if self._program.halt() else f"restarting in {pause_s:g} s"
                self._journal(f"down, {plan}: {self.error}")
                self._node.on_change()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._restart_wanted.wait(), pause_s)
            asked = self._restart_wanted.is_set()
            self._restart_wanted.clear()

    async def restart(self) -> None:
        """Replace the process now, with no pause."""
        self._restart_wanted.set()
        if process := self.process:
            await process.stop()
            if process.alive:
                self._journal(f"process {process.pid} outlives SIGKILL, so it is stuck in the kernel or a driver")

    async def stop(self) -> None:
        """Call it once `run` is cancelled."""
        if self.process:
            await self.process.stop()
            await self._see_off(self.process)
            self._journal(f"stopped process {self.process.pid}")
        self.process = None
        with suppress(StokerError, OSError):
            self._failure_file.unlink(missing_ok=True)
            self._dump_file.unlink(missing_ok=True)
            self._node.store.forget_process(self.name)

    def trim_log(self) -> None:
        trim_log(self._log_file)

    async def _wait_while_halted(self) -> None:
        while (reason := self._program.halt()) and not self._restart_wanted.is_set():
            self.error = reason
            with suppress(TimeoutError):
                async with asyncio.timeout(_HALTED_WATCH_S):
                    await self._restart_wanted.wait()
            self.error = None
        self._restart_wanted.clear()

    async def _see_off(self, process: Process) -> None:
        """The next process sizes its KV by the memory that is free, so all of the last one must have gone."""
        deadline_s = time.monotonic() + _REMAINS_WAIT_S
        while (remains := process.remains()) and time.monotonic() < deadline_s:
            await asyncio.sleep(_REMAINS_WATCH_S)
        self.stacks.save_late_answer(process.pid)
        if remains:
            self._journal(f"processes {remains[:8]} outlive SIGKILL, and may still hold memory")
        elif self._restart_wanted.is_set():
            self._journal(f"process {process.pid} and all of its group are gone, so their memory is free")

    def _start(self) -> Process:
        program = self._program
        self._failure_file.unlink(missing_ok=True)
        with listen(program.host, program.port) as listener:
            secure = self._node.tls is not None and not program.plain_http
            mark = self._record_start(http_url(program.host, listener.getsockname()[1], secure))
            files = (self._log_file, self._failure_file, self._dump_file)
            launch = Launch(program.module, program.spec(), listener, self._node.token, mark, *files, self._node.tls)
            process = self._node.machine.start(replace(launch, private_fields=program.private_fields))
        self._journal(f"started process {process.pid}")
        return process

    def _journal(self, text: str) -> None:
        self._node.store.journal(self._program.name, text)

    def _record_start(self, url: str) -> str:
        """Before the process exists, so that an agent killed in between still finds it."""
        incarnation = self.record.incarnation + 1 if self.record else 1
        self.record = ProcessRecord(self.name, secrets.token_hex(16), self._settings, url, incarnation)
        try:
            self._node.store.save_process(self.record)
        except StokerError as error:
            log.warning("a later agent will not find %s: %s", self.name, error)
        return self.record.mark

    def _last_words(self) -> str | None:
        with suppress(OSError):
            return self._failure_file.read_text(errors="replace")[:2000]
        return None
