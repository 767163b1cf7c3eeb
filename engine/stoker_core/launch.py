"""The contract between a node agent and the processes it starts."""

import asyncio
import faulthandler
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from msgspec import UNSET, Struct, UnsetType

from stoker_core.auth import TOKEN_VARIABLE
from stoker_core.cache_report import TierBudget
from stoker_core.connections import IDLE_S, BoundedSite
from stoker_core.errors import StokerError
from stoker_core.garbage import collect_seldom
from stoker_core.host import allow_open_files
from stoker_core.parallel.layout import Layout
from stoker_core.protocol import Availability, Role
from stoker_core.speculation.settings import DraftLength
from stoker_core.tls import TlsFiles, server_context

log = logging.getLogger(__name__)

LISTENER_FD_VARIABLE = "STOKER_LISTENER_FD"  # the agent binds the port, so the address is known before the start
FAILURE_FILE_VARIABLE = "STOKER_FAILURE_FILE"  # where a process leaves the one line that says why it gave up
DUMP_FILE_VARIABLE = "STOKER_DUMP_FILE"  # where it writes its threads' stacks, on `DUMP_SIGNAL`
PRIVATE_FIELDS_VARIABLE = "STOKER_PRIVATE_FIELDS"  # of its spec, as JSON: every user can read a command line
FOLLOWER_MODULE = "stoker_engine.ranks.follower"
DUMP_SIGNAL = signal.SIGWINCH  # ignored by default, so it cannot kill a process that is not listening yet

TransportChoice = Literal["auto", "mooncake", "tcp"]
WireChoice = Literal["auto", "rdma", "nvlink", "tcp"]  # what Mooncake is asked to use
KernelChoice = Literal["auto", "reference", "cpu", "cpu_bf16", "triton"]
KvDtype = Literal["float32", "float16", "bfloat16", "float8"]


def gpu_numbers(device: str | None) -> list[int]:
    return list(map(int, device.removeprefix("cuda:").split(","))) if device and device.startswith("cuda:") else []


def each_device(device: str | None) -> list[str]:
    """A worker's device, as its ranks name theirs."""
    return [f"cuda:{number}" for number in gpu_numbers(device)] or ([device] if device else [])


def device_of(devices: Iterable[str]) -> str:
    """The reverse of `each_device`."""
    numbers = [str(number) for device in devices for number in gpu_numbers(device)]
    return f"cuda:{','.join(numbers)}" if numbers else "cpu"


class Span(Struct, frozen=True):
    node: str
    agent_url: str
    source: str = ""  # where that host finds the model, unless its store has the version


class WorkerSpec(Struct, frozen=True):
    """A worker's one command-line argument, as JSON.

    An agent adopts a running worker only if this is unchanged, so a field that is added is left out while unset.
    """

    id: str
    model: str
    source: str
    role: Role
    host: str
    availability: Availability = Availability.OPEN
    transport: TransportChoice = "auto"
    wire: WireChoice = "auto"
    device: str = "auto"  # "cpu", "cuda:N", "cuda:N,M" for its ranks here, or "auto" for GPUs when there are any
    peer_index: int = 0  # its first rank's place among the `peer_count` ranks of this host that name the same device
    peer_count: int = 1
    peer_dir: str | None = None  # a folder that they share, to agree on shares of memory
    sole_reader: bool = False  # no other worker of this host has this model
    waits_to_load: bool = False  # do all that needs no room on the device, then wait for `POST /v1/load`
    threads: int = 1
    kv_device_bytes: int | None = None
    kv_budget: TierBudget = TierBudget()  # until `PUT /v1/cache/budget` gives another
    kv_disk_dirs: tuple[str, ...] = ()  # the node's, one on each volume; its workers keep their own folders in them
    kv_cluster_master: str | None = None  # HOST:PORT of Mooncake Store's master
    kv_dtype: KvDtype | None = None
    block_size: int = 16
    step_tokens: int | None = None  # in every role
    kernels: KernelChoice = "auto"
    layout: Layout | UnsetType = UNSET  # unset with one rank
    spans: tuple[Span, ...] | UnsetType = UNSET  # the other hosts that have some of its ranks, in their order
    gpu_order: tuple[int, ...] | UnsetType = UNSET  # in which "auto" takes the GPUs; else by number
    named_gpus: tuple[int, ...] | UnsetType = UNSET  # by other workers of this host, and so passed over by "auto"
    graphs: bool | UnsetType = UNSET
    overlap: bool | UnsetType = UNSET
    speculate: str | UnsetType = UNSET  # "ngram", or the source of a draft model or an EAGLE-3 head
    speculate_tokens: DraftLength | UnsetType = UNSET  # auto while unset; until `PUT /v1/speculation` gives another

    @property
    def own_layout(self) -> Layout:
        return self.layout or Layout()

    @property
    def local_ranks(self) -> int:
        return self.own_layout.ranks // (1 + len(self.spans or ()))

    def gpus_among(self, gpu_count: int) -> list[int]:
        """One for each of its ranks on this host, or none if it runs on the CPU."""
        if self.device != "auto":
            return gpu_numbers(self.device)
        order = self.auto_gpus(gpu_count)
        return [order[(self.peer_index + rank) % len(order)] for rank in range(self.local_ranks if order else 0)]

    def auto_gpus(self, gpu_count: int) -> list[int]:
        """Those that "auto" takes in turn. Named ones are among them only if the rest are too few for its ranks."""
        order = list(self.gpu_order if self.gpu_order and len(self.gpu_order) == gpu_count else range(gpu_count))
        unnamed = _whole_runs_first(order, set(self.named_gpus or ()))
        return unnamed if len(unnamed) >= self.local_ranks else order


def _whole_runs_first(order: list[int], taken: set[int]) -> list[int]:
    """The rest, so that an aligned run of them is one of `order` too, and so as well connected."""
    rest: dict[int, None] = {}
    for size in (2**power for power in reversed(range(len(order).bit_length()))):
        for first in range(0, len(order) - size + 1, size):
            if taken.isdisjoint(run := order[first : first + size]):
                rest |= dict.fromkeys(run)
    return list(rest)


class RankSpec(Struct, frozen=True):
    """The one command-line argument of each rank but the first, which is the worker's own process."""

    worker: WorkerSpec  # with the source, devices and peers of this rank's host
    rank: int
    local_rank: int  # among the worker's ranks on this host
    leader: tuple[str, int]
    version: str  # of the model's files, which every rank must have


Spec = TypeVar("Spec", bound=Struct)


def configure_logging() -> None:
    logging.Formatter.converter = time.gmtime
    logging.basicConfig(format="%(asctime)sZ %(levelname)s %(name)s: %(message)s", level=logging.WARNING)
    for package in ("stoker_agent", "stoker_core", "stoker_engine", "stoker_fleet", "stoker_gateway"):
        logging.getLogger(package).setLevel(logging.INFO)
    logging.getLogger("aiohttp.server").addFilter(_is_news)
    logging.getLogger("aiohttp.server").addFilter(_without_the_request)


def _is_news(record: logging.LogRecord) -> bool:
    """A client that gave up before it was answered is routine, and not worth a traceback."""
    return not (record.exc_info and isinstance(record.exc_info[1], ConnectionResetError))


def _without_the_request(record: logging.LogRecord) -> bool:
    """The parser's errors quote the line that it could not read, which may hold a key or a prompt."""
    if record.exc_info and isinstance(error := record.exc_info[1], HttpProcessingError):
        record.msg, record.args, record.exc_info = "refused malformed HTTP: %s", (type(error).__name__,), None
    return True


def dump_stacks_on_signal() -> None:
    """The handler is in C, so it runs even while a thread holds the GIL."""
    with suppress(KeyError, OSError):
        descriptor = os.open(os.environ[DUMP_FILE_VARIABLE], os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        faulthandler.register(DUMP_SIGNAL, descriptor, all_threads=True)


def set_up_child() -> None:
    collect_seldom()
    allow_open_files()
    configure_logging()
    dump_stacks_on_signal()


def run_child(spec_type: type[Spec], serve: Callable[[Spec, socket.socket, str], Coroutine[Any, Any, None]]) -> None:
    """The whole life of a supervised process: call `serve(spec, listener, token)` until SIGTERM, then exit."""
    set_up_child()
    spec = msgspec.json.decode(sys.argv[1], type=spec_type)
    spec = msgspec.structs.replace(spec, **msgspec.json.decode(os.environ.pop(PRIVATE_FIELDS_VARIABLE, "{}")))
    listener = socket.socket(fileno=int(os.environ.pop(LISTENER_FD_VARIABLE)))
    listener.set_inheritable(False)
    token = os.environ.pop(TOKEN_VARIABLE)

    async def main() -> None:
        serving = asyncio.create_task(serve(spec, listener, token))
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, serving.cancel)
        status = 0
        try:
            with suppress(asyncio.CancelledError):
                await serving
        except Exception as error:
            status = 1
            record_failure(error)
        logging.shutdown()
        os._exit(status)  # a thread may be deep in a download, a step or a transfer, and cannot be joined

    asyncio.run(main())


def record_failure(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    expected = isinstance(error, StokerError)
    reason = str(error) if expected else f"{type(error).__name__}: {error}"
    log.error("%s", reason, exc_info=None if expected else error)
    with suppress(KeyError, OSError):
        Path(os.environ[FAILURE_FILE_VARIABLE]).write_text(reason, errors="replace")
    return reason


@asynccontextmanager
async def serving(
    app: web.Application, listener: socket.socket, grace_s: float = 0.5, tls: TlsFiles | None = None
) -> AsyncIterator[None]:
    """A handler is cancelled when its client leaves; on the way out, the rest get `grace_s` to finish."""
    runner = web.AppRunner(
        app, access_log=None, handler_cancellation=True, keepalive_timeout=IDLE_S, shutdown_timeout=grace_s
    )
    await runner.setup()
    try:
        await BoundedSite(runner, listener, server_context(tls) if tls else None).start()
        yield
    finally:
        await runner.cleanup()


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")
