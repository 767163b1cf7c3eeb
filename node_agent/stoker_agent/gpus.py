"""GPU figures from NVML. Each is read on its own, since any one may be unsupported."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from msgspec.structs import replace

from stoker_agent.gpu_figures import Probe
from stoker_agent.kernel_log import KernelLog
from stoker_agent.xids import merged, xid_of
from stoker_fleet.gpu import GpuStatus, Xid

_IDLE_MEMORY_SHARE = 0.05  # beside what the driver says it reserves; an old one does not say
_WEAR_INTERVAL_S = 10.0
_MOST_EVENTS = 1000  # at a time


def named_for_workers(gpus: list[GpuStatus], visible: str | None) -> list[GpuStatus]:
    """With `device` set. `visible` is CUDA_VISIBLE_DEVICES, which numbers the GPUs anew."""
    seen = gpus if visible is None else _visible(gpus, visible)
    return [replace(gpu, device=f"cuda:{seen.index(gpu)}") if gpu in seen else gpu for gpu in gpus]


def idle_devices(gpus: list[GpuStatus]) -> list[str]:
    return [gpu.device for gpu in gpus if gpu.device and not gpu.error and _is_empty(gpu)]


def _is_empty(gpu: GpuStatus) -> bool:
    if gpu.memory_used_bytes is None:
        return False
    return gpu.memory_used_bytes - (gpu.memory_reserved_bytes or 0) < _IDLE_MEMORY_SHARE * (gpu.memory_total_bytes or 0)


def _visible(gpus: list[GpuStatus], visible: str) -> list[GpuStatus]:
    """As CUDA reads it: indices or the beginnings of UUIDs, up to the first that names no one GPU."""
    chosen = []
    for name in map(str.strip, visible.split(",")):
        named = [gpu for gpu in gpus if name == str(gpu.index) or (name and (gpu.uuid or "").startswith(name))]
        if len(named) != 1:
            break
        chosen += named
    return chosen


@dataclass
class _Card:
    """What outlasts a reading, since a lost GPU no longer says who it is."""

    identity: GpuStatus
    handle: Any = None
    xids: list[Xid] = field(default_factory=list)
    wear: dict[str, Any] = field(default_factory=dict)
    wear_due_s: float = 0.0
    sends_events: bool = False

    def note(self, xid: Xid) -> None:
        self.xids = merged([*self.xids, xid])
        self.wear_due_s = 0.0


class GpuReader:
    def __init__(self, nvml: ModuleType, open_kernel_log: Callable[[], KernelLog] = KernelLog) -> None:
        self._nvml = nvml
        self._open_kernel_log = open_kernel_log
        self._kernel_log: KernelLog | None = None  # until the driver has started
        self._events: Any = None
        self._cards: dict[str, _Card] = {}  # by `GpuStatus.key`

    @property
    def xid_gap(self) -> str | None:
        """Which Xids would be missed, and why."""
        if self._kernel_log is None or self._kernel_log.problem is None:
            return None
        live = all(card.sends_events for card in self._cards.values())
        return f"Xids {'from before the agent started ' if live else ''}are not seen: {self._kernel_log.problem}"

    def read(self) -> tuple[list[GpuStatus], str | None]:
        """The GPUs, or why there are none. A sick driver can make this block."""
        nvml = self._nvml
        try:
            if self._kernel_log is None:
                nvml.nvmlInit()
                self._events = Probe(nvml).ask(nvml.nvmlEventSetCreate)
                self._kernel_log = self._open_kernel_log()
            count = nvml.nvmlDeviceGetCount()
        except nvml.NVMLError as error:
            absent = error.value in (nvml.NVML_ERROR_LIBRARY_NOT_FOUND, nvml.NVML_ERROR_DRIVER_NOT_LOADED)
            reason = "no NVIDIA driver" if absent else f"NVML failed: {error}"
            self._hear_xids()
            return [replace(card.identity, error=reason, xids=card.xids) for card in self._cards.values()], reason
        probes = self._find_cards(count)
        self._hear_xids()
        gpus = [self._read_one(card, probes.get(key)) for key, card in self._cards.items()]
        return sorted(gpus, key=lambda gpu: gpu.index), None if gpus else "the driver sees no device"

    def _find_cards(self, count: int) -> dict[str, Probe]:
        probes = [Probe(self._nvml) for _ in range(count)]
        uuids = [probe.open(index) for index, probe in enumerate(probes)]
        found = {}
        for index, (probe, uuid) in enumerate(zip(probes, uuids, strict=True)):
            unheard = (key for key, card in self._cards.items() if card.identity.index == index and key not in uuids)
            key = uuid or next(unheard, GpuStatus(index).key)
            if key not in self._cards:
                self._cards.pop(GpuStatus(index).key, None)  # it has only now said who it is
                self._cards[key] = _Card(probe.identity(index, uuid), sends_events=probe.send_xids_to(self._events))
            card = self._cards[key]
            card.identity, card.handle = replace(card.identity, index=index), probe.handle or card.handle
            found[key] = probe
        return found

    def _read_one(self, card: _Card, probe: Probe | None) -> GpuStatus:
        if probe is None:
            return replace(card.identity, error="the driver no longer lists it", lost=True, xids=card.xids)
        figures = {}
        if probe.handle:
            if time.monotonic() >= card.wear_due_s:
                card.wear = probe.wear(had_nvlinks=bool(card.wear.get("nvlinks")))
                card.wear_due_s = time.monotonic() + _WEAR_INTERVAL_S
            figures = card.wear | probe.load()
        return replace(card.identity, **figures, error=probe.error, lost=probe.lost, xids=card.xids)

    def _hear_xids(self) -> None:
        """The kernel's come second, and so stand: only they say what a 154 asks for."""
        nvml, cards = self._nvml, self._cards.values()
        for _ in range(_MOST_EVENTS if any(card.sends_events for card in cards) else 0):
            if (event := Probe(nvml).ask(nvml.nvmlEventSetWait_v2, self._events, 0)) is None:
                break
            for card in cards:
                # A handle is a pointer, and two are the same by their bytes.
                if card.handle and bytes(card.handle) == bytes(event.device):
                    card.note(xid_of(event.eventData, time.time()))
        for address, xid in self._kernel_log.read() if self._kernel_log else ():
            # A GPU that was gone before the agent started has no address. Any other stranger is another container's.
            nameless = [card for card in cards if card.identity.pci_address is None and not card.handle]
            for card in [card for card in cards if card.identity.pci_address == address] or nameless:
                card.note(xid)
