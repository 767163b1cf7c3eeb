"""What an agent needs of its host: a real one, or one that is simulated."""

import socket
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import msgspec
from aiohttp import web

from stoker_core.tls import TlsFiles
from stoker_fleet.gpu import GpuStatus
from stoker_fleet.state import HostStatus
from stoker_fleet.stored import SourceFacts, StoreStatus


class Journal(Protocol):
    def __call__(self, subject: str, text: str, actor: str | None = None) -> None: ...


@dataclass(frozen=True)
class Hooks:
    """How a machine tells its agent of what happens."""

    on_change: Callable[[], None]
    journal: Journal


@dataclass(frozen=True)
class Launch:
    module: str
    spec: msgspec.Struct
    listener: socket.socket  # the caller closes its copy
    token: str
    mark: str  # by which a later agent finds the process
    log_file: Path
    failure_file: Path
    dump_file: Path | None = None  # where it writes its stacks when asked
    tls: TlsFiles | None = None
    private_fields: Mapping[str, object] = field(default_factory=dict)  # of `spec`, kept off the command line


class Process(Protocol):
    @property
    def pid(self) -> int: ...

    @property
    def alive(self) -> bool: ...

    @property
    def memory_bytes(self) -> int | None: ...

    async def wait(self) -> str:
        """Say how it ended."""

    async def stop(self) -> None: ...

    def ask_for_stacks(self) -> str:
        """It writes them to its `dump_file`, if it can. Returns what the system says of its threads."""

    def remains(self) -> list[int]:
        """The ids of the processes of its group that have not ended."""


class ModelStore(Protocol):
    """A host's copies of model versions. Only `describe` may wait for a disk or a network for long."""

    def status(self) -> StoreStatus: ...

    def folder(self, version_id: str) -> str | None:
        """What a worker is given as its source, if the store has that version whole."""

    def start_pull(self, key: str, source: str, version_id: str | None = None) -> None:
        """Does nothing if `status` has a pull with that key.

        Given `version_id`, it succeeds at once if that is stored, and fails if the source holds anything else.
        """

    def stop_pull(self, key: str) -> None:
        """Forget a pull, and interrupt it if it runs. What it has fetched is kept for the next."""

    def keep(self, version_ids: Collection[str]) -> None:
        """All that this node needs. They cannot be removed, and others that it needed before may now be."""

    async def describe(self, source: str) -> SourceFacts:
        """Raises `StokerError` for anything missing, damaged or unsupported."""

    def routes(self) -> list[web.RouteDef]:
        """For `stoker models`."""


class Machine(Protocol):
    @property
    def models(self) -> ModelStore: ...

    @property
    def boot_id(self) -> str:
        """Changes when the host restarts."""

    @property
    def least_poll_s(self) -> float:
        """The least pause between two questions to one worker."""

    def status(self) -> HostStatus: ...

    def gpus(self) -> list[GpuStatus]:
        """As last read. Never waits for the driver."""

    def idle_gpus(self) -> list[str]:
        """Healthy ones that nothing is using, as the "cuda:N" by which a worker would name them."""

    def gpu_order(self) -> tuple[int, ...]:
        """Device numbers, with the best connected side by side. It may wait some seconds for the driver."""

    def start(self, launch: Launch) -> Process:
        """Raises `OSError` or `StokerError`."""

    def survivors(self, marks: Iterable[str]) -> Mapping[str, Process]:
        """What an earlier agent started, by mark."""

    def routes(self) -> list[web.RouteDef]:
        """More for the control API."""
