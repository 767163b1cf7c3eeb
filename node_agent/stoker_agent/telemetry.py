"""The host's figures."""

import socket
import threading
import time

import psutil
import pynvml

from stoker_agent.gpus import GpuReader
from stoker_fleet.state import GpuStatus, HostStatus

_GPU_INTERVAL_S = 2.0
_NO_GPU_INTERVAL_S = 60.0
_GPU_DEADLINE_S = 10.0
_CPU_INTERVAL_S = 0.9


class HostMonitor:
    def __init__(self) -> None:
        self._gpus: tuple[list[GpuStatus], str | None] = ([], "NVML has not answered yet")
        self._gpus_due_s = time.monotonic()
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
            cores=psutil.cpu_count() or 1,
            cpu_percent=self._cpu_percent,
            memory_used_bytes=memory.total - memory.available,
            memory_total_bytes=memory.total,
            gpus=self.gpus(),
            no_gpu_reason=self._gpus[1],
        )

    def gpus(self) -> list[GpuStatus]:
        gpus, _ = self._gpus
        if time.monotonic() - self._gpus_due_s > _GPU_DEADLINE_S:
            return [GpuStatus(gpu.index, gpu.uuid, gpu.name, error="NVML does not answer") for gpu in gpus]
        return gpus

    def _watch_gpus(self) -> None:
        reader = GpuReader(pynvml)
        while True:
            self._gpus = reader.read()
            interval_s = _GPU_INTERVAL_S if self._gpus[0] else _NO_GPU_INTERVAL_S
            self._gpus_due_s = time.monotonic() + interval_s
            time.sleep(interval_s)
