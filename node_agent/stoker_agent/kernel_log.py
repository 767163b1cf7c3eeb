"""Xids from the kernel's log, which also has those from before the agent started."""

import os
import time
from pathlib import Path

from stoker_agent.xids import parse_kernel_message
from stoker_fleet.gpu import Xid

KERNEL_LOG = Path("/dev/kmsg")
_RECORD_BYTES = 8192  # a read gives one record, and fails if that does not fit
_MOST_READS = 20_000  # at a time


class KernelLog:
    def __init__(self, path: Path = KERNEL_LOG) -> None:
        self.problem: str | None = None
        self._caught_up = False
        try:
            self._descriptor: int | None = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            self._descriptor, self.problem = None, f"cannot read {path}: {error.strerror}"

    def read(self) -> list[tuple[str, Xid]]:
        """Those since the last call, each with its GPU's PCI address. Never waits."""
        found: list[tuple[str, Xid]] = []
        if self._descriptor is None:
            return found
        for _ in range(_MOST_READS):
            try:
                records = os.read(self._descriptor, _RECORD_BYTES)
            except BrokenPipeError:  # the ring has overwritten some; the next read goes on from the oldest
                continue
            except OSError:
                records = b""
            if not records:
                self._caught_up = True
                break
            found += filter(None, map(self._parse, records.decode(errors="replace").splitlines()))
        return found

    def _parse(self, record: str) -> tuple[str, Xid] | None:
        """A record is "PRIORITY,SEQUENCE,MICROSECONDS,FLAGS;MESSAGE"."""
        prefix, _, message = record.partition(";")
        try:
            priority, _, logged_us = map(int, prefix.split(",")[:3])
            # The kernel's clock drifts, so it dates only what was there before.
            age_s = 0.0 if self._caught_up else max(0.0, time.monotonic() - logged_us / 1e6)
        except (ValueError, OverflowError):
            return None
        from_the_kernel = priority >> 3 == 0  # programs can write there too, under other facilities
        return parse_kernel_message(message, time.time() - age_s) if from_the_kernel else None
