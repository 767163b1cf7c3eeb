"""One benchmark from end to end: check that the server can answer, send the schedule, sum up."""

import asyncio
import resource
from collections.abc import Callable
from dataclasses import dataclass, field

from stoker_console.load.endpoint import Dialect, Endpoint, open_endpoint
from stoker_console.load.open_loop import DEFAULT_MAX_IN_FLIGHT, OpenLoop
from stoker_console.load.reply import Failure
from stoker_console.load.schedule import Message, Request, Schedule
from stoker_core.errors import StokerError

DEFAULT_TIMEOUT_S = 120.0
_SPARE_FILES = 64
_PROGRESS_EVERY_S = 0.5
_PROBE = Request((Message("user", "Hello"),), max_tokens=4)
_TOKEN_PROBE = Request((), max_tokens=4, token_ids=b"Hello")  # no prompt of a trace has these ids


@dataclass(frozen=True)
class Server:
    """Where to send, and how."""

    url: str
    model: str | None = None  # else the first that it lists
    api_key: str | None = field(default=None, repr=False)
    chat: bool = True
    ignore_eos: bool = True
    max_in_flight: int = DEFAULT_MAX_IN_FLIGHT
    timeout_s: float = DEFAULT_TIMEOUT_S
    affinity: bool = True
    token_ids: bool = False  # whether prompts are those; `chat` is then False
    ca_file: str | None = None  # trusted in place of the system's authorities


async def run_bench(
    server: Server,
    schedule: Schedule,
    stop: asyncio.Event | None = None,
    on_progress: Callable[[OpenLoop], None] = lambda _: None,
) -> OpenLoop:
    """The finished run, for `summarize_run`; `stop` ends it early. Raises `StokerError` if it never began."""
    _allow_sockets(server.max_in_flight)
    async with open_endpoint(server.url, server.api_key, server.timeout_s, server.ca_file) as endpoint:
        preparing = asyncio.create_task(_prepare(endpoint, server))
        if not await _see_through(preparing, stop, lambda: None):
            raise StokerError("stopped before anything was measured")
        run = OpenLoop(endpoint, preparing.result(), schedule, server.max_in_flight)
        await _see_through(asyncio.create_task(run.run()), stop, lambda: on_progress(run))
        return run


async def _see_through(task: asyncio.Task[object], stop: asyncio.Event | None, tick: Callable[[], None]) -> bool:
    """Whether `task` ended before `stop` was set. Either way it has ended on return."""
    stopping = asyncio.create_task((stop or asyncio.Event()).wait())
    try:
        while not task.done() and not stopping.done():
            tick()
            await asyncio.wait([task, stopping], timeout=_PROGRESS_EVERY_S, return_when=asyncio.FIRST_COMPLETED)
    finally:
        task.cancel()
        stopping.cancel()
        await asyncio.wait([task, stopping])
    if not task.cancelled():
        task.result()
    return not task.cancelled()


async def choose_model(endpoint: Endpoint, server: Server) -> str:
    models = [server.model] if server.model else [card.id for card in await endpoint.model_cards()]
    if not models:
        raise StokerError(f"{endpoint.url}/models lists no model: name one with --model")
    return models[0]


async def _prepare(endpoint: Endpoint, server: Server) -> Dialect:
    """One small request finds a wrong key, model or dialect now, and not after a whole run of errors."""
    dialect = Dialect(await choose_model(endpoint, server), server.chat, server.ignore_eos, affinity=server.affinity)
    reply, _ = await endpoint.ask(_TOKEN_PROBE if server.token_ids else _PROBE, dialect)
    if (failure := reply.failure) and failure.kind != "http_429":  # being busy is a result, not a mistake
        cause = f"{failure.kind}: {failure.message}{_hint(failure, dialect)}"
        if server.token_ids and failure.kind in ("http_400", "http_422"):
            cause += " (a trace needs /completions to take token ids)"
        raise StokerError(f"a first request for {dialect.model} at {endpoint.url} failed; {cause}")
    return dialect


def _hint(failure: Failure, dialect: Dialect) -> str:
    if failure.kind in ("http_401", "http_403"):
        return " (the key comes from --api-key-file or OPENAI_API_KEY)"
    flags = ["--no-ignore-eos"] * dialect.ignore_eos + ["--completions"] * dialect.chat
    if failure.kind in ("http_400", "http_422") and flags:
        return f" (some servers need {' or '.join(flags)})"
    return ""


def _allow_sockets(count: int) -> None:
    """Or this client's own limit would be counted as the server's failures."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = count + _SPARE_FILES
    if 0 <= hard < needed:
        raise StokerError(f"this process may open only {hard} files: lower --max-in-flight, or raise `ulimit -n`")
    if 0 <= soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
