"""A server that its adapter launches. It stays in the adapter's process group, which the agent ends as a whole."""

import asyncio
import logging
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import suppress

import psutil

from stoker_agent.host.processes import MARK_VARIABLE
from stoker_core.errors import StokerError
from stoker_core.external import AdapterSpec
from stoker_core.launch import gpu_numbers
from stoker_core.network import http_url, listen
from stoker_core.protocol import Engine, HandOff, Role

log = logging.getLogger(__name__)

STOP_GRACE_S = 4.0  # within the agent's own
_WATCH_S = 0.05
_LOOPBACK = "127.0.0.1"
_KV_ROLES = {Role.PREFILL: "kv_producer", Role.DECODE: "kv_consumer", Role.MIXED: "kv_both"}


def mentions(spec: AdapterSpec, *placeholders: str) -> bool:
    return any(f"{{{name}}}" in text for name in placeholders for text in (*spec.command, *spec.environment.values()))


def fill(text: str, values: Mapping[str, object]) -> str:
    """In one pass. Other braces stay, since an argument may be JSON."""
    return re.sub(r"\{(\w+)\}", lambda found: str(values.get(found[1], found[0])), text)


def environment_for(spec: AdapterSpec, values: Mapping[str, object], token: str) -> dict[str, str]:
    """Of ours it keeps only the mark, by which a later agent finds an orphan."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if name == MARK_VARIABLE or not (name.startswith("STOKER_") or token in value)
    }
    if spec.device != "auto":
        environment["CUDA_VISIBLE_DEVICES"] = _as_the_driver_names(spec.device)
    return environment | {name: fill(value, values) for name, value in spec.environment.items()}


def _as_the_driver_names(device: str) -> str:
    """`cuda:N` counts within the agent's own CUDA_VISIBLE_DEVICES, which the server's will replace."""
    numbers, visible = gpu_numbers(device), os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return ",".join(map(str, numbers))
    names = [name.strip() for name in visible.split(",") if name.strip()]
    if any(number >= len(names) for number in numbers):
        raise StokerError(f"the device {device} was asked for, but the agent's CUDA_VISIBLE_DEVICES is {visible!r}")
    return ",".join(names[number] for number in numbers)


class Child:
    def __init__(self, spec: AdapterSpec, role: Role, token: str) -> None:
        if not mentions(spec, "port"):
            raise StokerError("its `command` must say where the server listens, with {port}")
        host = spec.host if any("{host}" in part for part in spec.command) else _LOOPBACK
        with listen(host) as first, listen(spec.host) as second:
            port, spare_port = first.getsockname()[1], second.getsockname()[1]
        self.role = role
        self.url = http_url(host, port)
        self.bootstrap_port = spec.bootstrap_port or (spare_port if mentions(spec, "bootstrap_port") else None)
        is_sglang = spec.engine is Engine.SGLANG or spec.hand_off is HandOff.SGLANG
        values = {
            "source": spec.source,
            "host": spec.host,
            "port": port,
            "role": "null" if is_sglang and role is Role.MIXED else role.value,
            "kv_role": _KV_ROLES[role],
            "bootstrap_port": self.bootstrap_port,
        }
        command = [fill(part, values) for part in spec.command]
        self._program = command[0]
        try:
            environment = environment_for(spec, values, token)
            # Popen would say "Permission denied" of a missing program, if any folder on the PATH is closed to us.
            if os.sep not in self._program and not shutil.which(self._program, os.F_OK, environment.get("PATH")):
                raise StokerError(f"cannot run {self._program}: No such file on the PATH")
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment)
        except (OSError, ValueError) as error:
            raise StokerError(f"cannot run {self._program}: {getattr(error, 'strerror', None) or error}") from None
        self.pid = self._process.pid
        self._loaded_bytes = 0
        self._stopping = False
        log.info("launched %s as process %d, to be %s at %s", self._program, self.pid, role, self.url)

    def require_alive(self) -> None:
        if not self._stopping and (status := self._process.poll()) is not None:
            ending = f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"
            raise StokerError(f"{self._program} {ending}; its output is in the worker's log")

    def loaded_bytes(self) -> int:
        """The most that it has read or held. While this rises, a long load is not stuck."""
        total = 0
        for process in self._family():
            with suppress(psutil.Error, AttributeError):
                total += process.memory_info().rss
                total += process.io_counters().read_bytes
        self._loaded_bytes = max(self._loaded_bytes, total)
        return self._loaded_bytes

    async def stop(self) -> None:
        """With all that it started: the next server needs their memory."""
        self._stopping = True
        family = self._family()
        for end in (psutil.Process.terminate, psutil.Process.kill):
            for process in family:
                with suppress(psutil.Error):
                    end(process)
            with suppress(TimeoutError):
                async with asyncio.timeout(STOP_GRACE_S):
                    while self._process.poll() is None or any(map(_is_alive, family)):
                        await asyncio.sleep(_WATCH_S)
                return
        raise StokerError(f"{self._program} outlives SIGKILL, and may still hold memory")

    def _family(self) -> list[psutil.Process]:
        if self._process.poll() is None:
            with suppress(psutil.Error):
                parent = psutil.Process(self.pid)
                return [parent, *parent.children(recursive=True)]
        return []


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
