"""The host that the agent really runs on."""

import os
import subprocess
import sys
from collections.abc import Iterable, Mapping

import msgspec
import psutil
import pynvml
from aiohttp import web

from stoker_agent.gpus import idle_devices
from stoker_agent.host.machine import Launch, ModelStore, Process
from stoker_agent.host.processes import MARK_VARIABLE, ProcessGroup, find_survivors
from stoker_agent.host.telemetry import HostMonitor, boot_id
from stoker_agent.topology import read_gpu_order
from stoker_core.auth import TOKEN_VARIABLE
from stoker_core.errors import StokerError
from stoker_core.launch import DUMP_FILE_VARIABLE, FAILURE_FILE_VARIABLE, LISTENER_FD_VARIABLE, PRIVATE_FIELDS_VARIABLE
from stoker_core.tls import TLS_VARIABLE
from stoker_fleet.gpu import GpuStatus
from stoker_fleet.state import HostStatus


class RealMachine:
    def __init__(self, models: ModelStore) -> None:
        self.models = models
        self.boot_id = boot_id()
        self.least_poll_s = 0.0
        self._host = HostMonitor()

    def status(self) -> HostStatus:
        return self._host.status()

    def gpus(self) -> list[GpuStatus]:
        return self._host.gpus()

    def idle_gpus(self) -> list[str]:
        return idle_devices(self._host.gpus())

    def gpu_order(self) -> tuple[int, ...]:
        return read_gpu_order(pynvml)

    def start(self, launch: Launch) -> Process:
        return start_process(launch)

    def survivors(self, marks: Iterable[str]) -> Mapping[str, Process]:
        return find_survivors(marks)

    def routes(self) -> list[web.RouteDef]:
        return []


def start_process(launch: Launch) -> ProcessGroup:
    environment = os.environ | {
        MARK_VARIABLE: launch.mark,
        TOKEN_VARIABLE: launch.token,
        TLS_VARIABLE: msgspec.json.encode(launch.tls).decode() if launch.tls else "",
        LISTENER_FD_VARIABLE: str(launch.listener.fileno()),
        FAILURE_FILE_VARIABLE: str(launch.failure_file),
        DUMP_FILE_VARIABLE: str(launch.dump_file or os.devnull),
        PRIVATE_FIELDS_VARIABLE: msgspec.json.encode(launch.private_fields).decode(),
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # as NVML counts, so that `cuda:N` is the GPU that the console shows
    }
    with launch.log_file.open("ab") as log_file:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", launch.module, msgspec.json.encode(launch.spec).decode()],
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            env=environment,
            pass_fds=[launch.listener.fileno()],
            start_new_session=True,
        )
    try:
        return ProcessGroup(psutil.Process(child.pid), child)
    except psutil.Error as error:
        raise StokerError(f"cannot watch process {child.pid}: {error}") from error
