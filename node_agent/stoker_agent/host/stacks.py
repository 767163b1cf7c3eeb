"""Keeps where a stalled process stood, since a restart destroys the evidence."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from stoker_agent.host.machine import Process

KEPT_FILES = 5  # for each worker
MAX_STACKS_BYTES = 128 * 2**10
_ANSWER_S = 2.0
_SETTLE_S = 0.1
_NO_ANSWER = "No Python stacks: it did not answer the signal. If it does as it is ended, they follow."


class StackKeeper:
    def __init__(self, name: str, dump_file: Path, log_file: Path, journal: Callable[[str], None]) -> None:
        """The process writes to `dump_file` when asked."""
        self._dump_file = dump_file
        self._log_file = log_file
        self._folder = log_file.parent / "stacks" / name
        self._journal = journal
        self.file: Path | None = max(self._files(), default=None)

    async def save(self, process: Process, reason: str) -> None:
        """Never fails, and takes 2 s at most: nothing may stand in the way of a restart."""
        self._take_dump()
        system_view = process.ask_for_stacks()
        heading = f"stacks of process {process.pid}, stalled: {reason}"
        now = time.time()
        stamp = time.strftime("%Y%m%dT%H%M%S", time.gmtime(now))
        self._keep(
            self._folder / f"{stamp}.{int(now % 1 * 1000):03}Z.txt",
            heading,
            f"{system_view}\n{await self._wait_for_dump() or _NO_ANSWER}",
        )

    def save_late_answer(self, pid: int) -> None:
        """A stopped process gets the signal only when it is continued, which ending it does."""
        if self.file and (dump := self._take_dump()):
            self._keep(self.file, f"stacks of process {pid}, as it was ended", dump)

    async def _wait_for_dump(self) -> str:
        size_bytes = 0
        for _ in range(round(_ANSWER_S / _SETTLE_S)):
            await asyncio.sleep(_SETTLE_S)
            with suppress(OSError):
                size_bytes, before = self._dump_file.stat().st_size, size_bytes
                if size_bytes and size_bytes == before:
                    break
        return self._take_dump()

    def _take_dump(self) -> str:
        with suppress(OSError), self._dump_file.open("r+b") as file:
            dump = file.read(MAX_STACKS_BYTES)
            file.truncate(0)
            return dump.decode(errors="replace")
        return ""

    def _keep(self, path: Path, heading: str, stacks: str) -> None:
        lines = [line for line in stacks.splitlines() if line.strip()]
        # As the process itself would log it: one dated line, and the rest indented under it.
        stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(now := time.time())) + f",{int(now % 1 * 1000):03}Z"
        entry = "\n  ".join([f"{stamp} WARNING {__name__}: {heading}", *lines]) + "\n"
        with suppress(OSError), self._log_file.open("a", errors="replace") as log_file:
            log_file.write(entry)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            for old in sorted(set(self._files()) - {path})[: 1 - KEPT_FILES]:
                old.unlink()
            with path.open("a", errors="replace") as file:
                file.write(entry)
        except OSError as error:
            self._journal(f"cannot save its stacks to {path}: {error.strerror}")
            return
        if path != self.file:
            self.file = path
            self._journal(f"saved its stacks to {path}")

    def _files(self) -> list[Path]:
        with suppress(OSError):
            return list(self._folder.glob("*.txt"))
        return []
