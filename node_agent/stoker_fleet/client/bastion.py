"""Reaches a fleet's agents through an ssh bastion, with the operator's own `ssh` and its configuration."""

import asyncio
import os
import re
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from functools import cache

import aiohttp

from stoker_core.errors import StokerError
from stoker_core.network import http_url, listen
from stoker_fleet.config import FleetConfig, host_and_port

BASTION: ContextVar[str | None] = ContextVar("bastion", default=None)  # for the connections that are opened next

_DESTINATION = re.compile(r"\w[\w.@:/%\[\]-]{0,254}", re.ASCII)
_LOGIN_WAIT_S = 20.0
_LOOPBACK = "127.0.0.1"
_OPTIONS = (
    "BatchMode=yes",  # the console has the terminal, so nothing can be asked
    "ExitOnForwardFailure=yes",
    "ServerAliveInterval=10",
    "ControlPath=none",  # a shared master would keep the forwards after this process
)
# Ends ssh when its input closes, which happens however this process ends.
_LEASH = 'exec 3<&0; (read -r _ <&3; kill 0) & exec "$@"'

Address = tuple[str, int]


def check_destination(destination: str) -> str:
    if not _DESTINATION.fullmatch(destination):
        forms = "[USER@]HOST, ssh://[USER@]HOST:PORT, or a Host of your ssh configuration"
        raise ValueError(f"{destination[:60]!r} is not {forms}")
    return destination


async def bastion_middlewares(config: FleetConfig) -> tuple[aiohttp.ClientMiddlewareType, ...]:
    """For a session with that fleet's agents. Raises `StokerError` if the bastion cannot be used."""
    if (destination := BASTION.get()) is None:
        return ()
    tunnels = _tunnels_through(destination)
    await asyncio.to_thread(tunnels.open, [host_and_port(node.url) for node in config.nodes])
    return (tunnels.divert,)


class _Tunnels:
    """They last as long as the process, so a command logs in once however often it connects."""

    def __init__(self, destination: str) -> None:
        self._destination = destination
        self._forwards: dict[Address, tuple[subprocess.Popen[bytes], int]] = {}
        self._opening = threading.Lock()

    async def divert(self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
        address = (request.url.raw_host or "", request.url.port or 0)
        if not self._is_open(address):
            try:
                await asyncio.to_thread(self.open, [address])
            except StokerError as error:
                raise aiohttp.ClientConnectionError(str(error)) from error
        if request.url.scheme in ("https", "wss"):
            request.server_hostname = address[0]  # the certificate must still be the agent's
        request.url = request.url.with_host(_LOOPBACK).with_port(self._forwards[address][1])
        return await send(request)

    def open(self, addresses: Iterable[Address]) -> None:
        """Blocks. Forwards whose ssh has ended are opened again too."""
        with self._opening:
            if wanted := [each for each in dict.fromkeys([*self._forwards, *addresses]) if not self._is_open(each)]:
                with ExitStack() as probes:
                    ports = {each: probes.enter_context(listen(_LOOPBACK)).getsockname()[1] for each in wanted}
                for ended, _ in (self._forwards[each] for each in wanted if each in self._forwards):
                    _let_go(ended)
                ssh = self._log_in(ports)
                self._forwards |= {address: (ssh, port) for address, port in ports.items()}

    def _is_open(self, address: Address) -> bool:
        return address in self._forwards and self._forwards[address][0].poll() is None

    def _log_in(self, ports: dict[Address, int]) -> subprocess.Popen[bytes]:
        if shutil.which("ssh") is None:
            raise StokerError(f"cannot go through {self._destination}: there is no `ssh` on the PATH")
        forwards = [f"-L{_LOOPBACK}:{port}:{http_url(*to).partition('//')[2]}" for to, port in ports.items()]
        command = ["ssh", "-N", *(f"-o{option}" for option in _OPTIONS), *forwards, "--", self._destination]
        with tempfile.TemporaryFile() as errors:
            ssh = subprocess.Popen(
                ["/bin/sh", "-c", _LEASH, "sh", *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                start_new_session=True,
            )
            deadline_s = time.monotonic() + _LOGIN_WAIT_S
            while ssh.poll() is None and time.monotonic() < deadline_s:
                with suppress(OSError), socket.create_connection((_LOOPBACK, [*ports.values()][-1]), timeout=1):
                    return ssh
                time.sleep(0.05)
            _let_go(ssh)
            said = os.pread(errors.fileno(), 4096, 0).decode(errors="replace").strip().rpartition("\n")[2]
        raise StokerError(f"cannot go through {self._destination}: {said or f'no login within {_LOGIN_WAIT_S:g} s'}")


def _let_go(ssh: subprocess.Popen[bytes]) -> None:
    if ssh.stdin:
        ssh.stdin.close()
    with suppress(subprocess.TimeoutExpired):
        ssh.wait(1)


@cache
def _tunnels_through(destination: str) -> _Tunnels:
    return _Tunnels(destination)
