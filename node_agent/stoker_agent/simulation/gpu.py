"""One simulated GPU: who holds its memory, and how busy it is."""

import hashlib
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from stoker_agent.simulation.costs import GpuType
from stoker_agent.xids import merged, xid_of
from stoker_fleet.gpu import GpuProcess, GpuStatus, Recovery, Xid

LOST = "GPU is lost"  # as NVML words it
_DRIVER_BYTES = 480 * 2**20
_SAMPLE_S = 2.0
_IDLE_POWER_SHARE, _BUSY_POWER_SHARE = 0.1, 0.9
_IDLE_C, _BUSY_C = 31.0, 68.0
_HOT_C = 91.0
_WARMING_S = 20.0
_NVLINKS = 18


class Gpu:
    def __init__(self, node_id: str, index: int, kind: GpuType) -> None:
        self.device = f"cuda:{index}"
        self.kind = kind
        self.lost = False
        self.overheated = False
        self._needs_reset = False
        self._links_down = 0
        self._xids: list[Xid] = []
        self._index = index
        self._uuid = f"GPU-{uuid.UUID(bytes=hashlib.sha256(f'{node_id} {index}'.encode()).digest()[:16])}"
        self._pci_address = f"0000:{0x18 + 0x20 * index:02x}:00"
        self._held_bytes = 0
        self._processes: list[GpuProcess] = []
        self._steps = 0  # now running; an old and a new process may share the GPU
        self._busy_s = 0.0  # since the last sample
        self._counted_s = self._sampled_s = time.monotonic()
        self._busy_share = 0.0
        self._temperature_c = _IDLE_C

    @property
    def idle(self) -> bool:
        return not self.lost and not self._held_bytes

    def free_bytes(self) -> int:
        return self.kind.memory_bytes - _DRIVER_BYTES - self._held_bytes

    @contextmanager
    def holding(self, pid: int, size_bytes: int) -> Iterator[None]:
        assert size_bytes <= self.free_bytes(), "the caller checks for room first"
        self._held_bytes += size_bytes
        self._processes = [*self._processes, GpuProcess(pid, size_bytes)]
        try:
            yield
        finally:
            self._held_bytes -= size_bytes
            self._processes = [each for each in self._processes if each.pid != pid]

    def fall_off_the_bus(self) -> None:
        self.lost = True
        self._report(79)

    def flip_two_bits(self) -> None:
        self._needs_reset = True
        self._report(48, 63)

    def drop_a_link(self) -> None:
        self._links_down = 1
        self._report(74)

    def mend(self) -> None:
        """As a reset would."""
        self.lost = self.overheated = self._needs_reset = False
        self._links_down, self._xids = 0, []

    @contextmanager
    def working(self) -> Iterator[None]:
        self._count_time()
        self._steps += 1
        try:
            yield
        finally:
            self._count_time()
            self._steps -= 1

    def status(self) -> GpuStatus:
        if self.lost:
            known = GpuStatus(self._index, self._uuid, self.kind.name, pci_address=self._pci_address)
            return replace(known, device=self.device, error=LOST, lost=True, xids=self._xids)
        self._sample()
        power_share = _IDLE_POWER_SHARE + (_BUSY_POWER_SHARE - _IDLE_POWER_SHARE) * self._busy_share
        return GpuStatus(
            index=self._index,
            uuid=self._uuid,
            name=self.kind.name,
            memory_used_bytes=_DRIVER_BYTES + self._held_bytes,
            memory_total_bytes=self.kind.memory_bytes,
            utilisation_percent=round(100 * self._busy_share),
            power_w=round(power_share * self.kind.power_limit_w, 1),
            power_limit_w=self.kind.power_limit_w,
            temperature_c=round(_HOT_C if self.overheated else self._temperature_c),
            throttled_by=["thermal"] if self.overheated else [] if self._busy_share else ["idle"],
            slowed=self.overheated,
            ecc_corrected=0,
            ecc_uncorrected=int(self._needs_reset),
            remap_pending=self._needs_reset,
            remap_failed=False,
            nvlinks=_NVLINKS,
            nvlinks_up=_NVLINKS - self._links_down,
            nvlink_errors=self._links_down,
            xids=self._xids,
            driver_verdict=Recovery.RESET_GPU if self._needs_reset else Recovery.NONE,
            device=self.device,
            pci_address=self._pci_address,
            memory_reserved_bytes=_DRIVER_BYTES,
            processes=self._processes,
        )

    def _report(self, *codes: int) -> None:
        self._xids = merged([*self._xids, *(xid_of(code, time.time()) for code in codes)])

    def _count_time(self) -> None:
        now_s = time.monotonic()
        if self._steps:
            self._busy_s += now_s - self._counted_s
        self._counted_s = now_s

    def _sample(self) -> None:
        self._count_time()
        if (span_s := self._counted_s - self._sampled_s) < _SAMPLE_S:
            return
        self._busy_share = min(1.0, self._busy_s / span_s)
        self._busy_s, self._sampled_s = 0.0, self._counted_s
        settled_c = _IDLE_C + (_BUSY_C - _IDLE_C) * self._busy_share
        self._temperature_c += (settled_c - self._temperature_c) * min(1.0, span_s / _WARMING_S)
