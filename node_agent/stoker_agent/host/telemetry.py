"""The host's figures."""

import logging
import os
import socket
import threading
import time
from pathlib import Path

import psutil
import pynvml
from msgspec.structs import replace

from stoker_agent.gpus import GpuReader, named_for_workers
from stoker_fleet.gpu import GpuStatus
from stoker_fleet.state import HostStatus

log = logging.getLogger(__name__)

_GPU_INTERVAL_S = 2.0
_NO_GPU_INTERVAL_S = 60.0
_GPU_DEADLINE_S = 10.0
_CPU_INTERVAL_S = 0.9


def boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return str(round(psutil.boot_time()))


class HostMonitor:
    def __init__(self) -> None:
        self._gpus: tuple[list[GpuStatus], str | None] = ([], "NVML has not answered yet")
        self._xid_gap: str | None = None
        self._gpus_due_s = time.monotonic()
        self._cores = psutil.cpu_count() or 1
        self._cpu_percent: float | None = None
        self._cpu_read_s = time.monotonic()
        psutil.cpu_percent()  # starts the first interval
        # A daemon thread, because NVML can hang for good on a sick GPU, just when the agent is needed most.
        threading.Thread(target=self._watch_gpus, name="nvml", daemon=True).start()

    def status(self) -> HostStatus:
        now_s = time.monotonic()
        if now_s - self._cpu_read_s >= _CPU_INTERVAL_S:
            self._cpu_percent, self._cpu_read_s = psutil.cpu_percent(), now_s
        memory = psutil.virtual_memory()
        return HostStatus(
            hostname=socket.gethostname(),
            cores=self._cores,
            cpu_percent=self._cpu_percent,
            memory_used_bytes=memory.total - memory.available,
            memory_total_bytes=memory.total,
            gpus=self.gpus(),
            no_gpu_reason=self._gpus[1],
            xid_gap=self._xid_gap,
        )

    def gpus(self) -> list[GpuStatus]:
        gpus, _ = self._gpus
        if time.monotonic() - self._gpus_due_s > _GPU_DEADLINE_S:
            return [_unanswered(gpu) for gpu in gpus]
        return gpus

    def _watch_gpus(self) -> None:
        reader = GpuReader(pynvml)
        while True:
            try:
                gpus, reason = reader.read()
            except Exception:  # bindings and driver may disagree in ways that no `NVMLError` covers
                log.exception("cannot read the GPUs")
                time.sleep(_NO_GPU_INTERVAL_S)
                continue
            self._gpus = named_for_workers(gpus, os.environ.get("CUDA_VISIBLE_DEVICES")), reason
            self._xid_gap = reader.xid_gap
            interval_s = _GPU_INTERVAL_S if self._gpus[0] else _NO_GPU_INTERVAL_S
            self._gpus_due_s = time.monotonic() + interval_s
            time.sleep(interval_s)


def _unanswered(gpu: GpuStatus) -> GpuStatus:
    """Its figures are unknown by now; who it is, and what happened to it, are not."""
    known = GpuStatus(gpu.index, gpu.uuid, gpu.name, device=gpu.device, pci_address=gpu.pci_address)
    return replace(known, error="NVML does not answer", lost=gpu.lost, xids=gpu.xids)
