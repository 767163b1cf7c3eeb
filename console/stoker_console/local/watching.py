"""The fleet that `stoker watch` makes of a list of URLs."""

import asyncio
import hashlib
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from msgspec.structs import replace

from stoker_agent.external.recognition import recognise
from stoker_agent.external.server import Loading, ServerError
from stoker_console.local.layout import TOKEN_FILE, LocalFleet, claim_state_dir, file_comment, reserve_url
from stoker_core.errors import StokerError
from stoker_core.protocol import Role
from stoker_fleet.client.fleet_client import FleetClient
from stoker_fleet.client.renewal_client import Renewer
from stoker_fleet.config import (
    FLEET_FILE_VERSION,
    AutopilotEntry,
    FleetConfig,
    GatewayEntry,
    ModelEntry,
    NodeEntry,
    WorkerEntry,
    host_and_port,
)
from stoker_fleet.fleet_file.external_entries import server_url
from stoker_fleet.fleet_file.files import FILE_NAME, fleet_text, load_fleet
from stoker_fleet.operation import AutopilotMode
from stoker_fleet.renewal import Renewal
from stoker_fleet.view import Targets

MAX_SERVERS = 64  # each gets a process
UNKNOWN_MODEL = "unknown"  # of the servers that have yet to say what they serve

_COMMAND = "watch"
_NODE_ID = "watcher"
_LONGEST_ID = 54  # leaves room for a suffix
_LOOK_EVERY_S = 2.0


@dataclass(frozen=True)
class Sighting:
    url: str
    model: str = UNKNOWN_MODEL
    role: Role | None = None  # if it says
    problem: str | None = None
    loading: bool = False


@dataclass(frozen=True)
class WatchOptions:
    state_dir: Path
    api_key_file: str | None
    targets: Targets
    port: int | None  # of a gateway


def server_urls(typed: Sequence[str]) -> list[str]:
    """Each once, in the order given. A word may be a list with commas. Raises `ValueError`."""
    words = [word for each in typed for word in re.split(r"[,\s]+", each) if word]
    if not all(word.isprintable() for word in words):
        raise ValueError("a URL must be UTF-8 text with no control characters")
    try:
        urls = list({_address(url): url for url in map(server_url, words)}.values())
    except ValueError as error:
        advice = str(error).replace("an api_key_file", "a file, for --api-key-file")
        raise ValueError(advice.replace("its url", "the URL").replace("its node", "this host")) from None
    if not 1 <= len(urls) <= MAX_SERVERS:
        raise ValueError(f"give 1 to {MAX_SERVERS} URLs, not {len(urls)}; a fleet file can hold more")
    return urls


async def survey(urls: Sequence[str], options: WatchOptions) -> list[Sighting]:
    """Raises `StokerError` if none is usable."""

    async def look_at(url: str) -> Sighting:
        try:
            profile = await recognise(url, options.api_key_file)
        except ServerError as error:
            return Sighting(url, problem=str(error), loading=isinstance(error, Loading))
        return Sighting(url, profile.served_name.strip() or UNKNOWN_MODEL, profile.role)

    sightings = await asyncio.gather(*map(look_at, urls))
    if all(each.problem and not each.loading for each in sightings):
        more = f"; and {len(urls) - 3} more" if urls[3:] else ""
        raise StokerError(f"nothing to watch: {'; '.join(str(each.problem) for each in sightings[:3])}{more}")
    for each in sightings if options.port is not None else ():
        if each.role in (Role.PREFILL, Role.DECODE):
            raise StokerError(
                f"{each.url} only does {each.role}, and routing a hand-off needs a fleet file, not --port"
            )
    return sightings


def claim_watched_fleet(sightings: Sequence[Sighting], options: WatchOptions) -> AbstractContextManager[LocalFleet]:
    ids = worker_ids([each.url for each in sightings])
    workers = tuple(
        WorkerEntry(worker_id, model=each.model, url=each.url, api_key_file=options.api_key_file)
        for worker_id, each in zip(ids, sightings, strict=True)
    )

    def describe(stack: ExitStack) -> FleetConfig:
        gateway = None if options.port is None else GatewayEntry(reserve_url(stack, options.port))
        return FleetConfig(
            version=FLEET_FILE_VERSION,
            name=_COMMAND,
            token_file=TOKEN_FILE,
            state_dir=".",
            targets=options.targets,
            autopilot=AutopilotEntry(AutopilotMode.OFF),
            watch_only=gateway is None,
            models=_models(workers),
            nodes=(NodeEntry(_NODE_ID, _agent_url(stack, options.state_dir), gateway, workers),),
        )

    return claim_state_dir(options.state_dir, _COMMAND, describe)


def worker_ids(urls: Sequence[str]) -> list[str]:
    """By address, so that a server keeps its name in the history from one run to the next."""

    def stem(url: str) -> str:
        _, host, port, path = _address(url)
        words = re.sub(r"[^A-Za-z0-9.]+", "-", f"{host}-{port}{path}").strip("-.")
        return words[-_LONGEST_ID:].lstrip("-.") or "server"

    stems = [stem(url) for url in urls]
    return [
        each if stems.count(each) == 1 else f"{each}-{hashlib.blake2b(url.encode(), digest_size=4).hexdigest()}"
        for each, url in zip(stems, urls, strict=True)
    ]


async def place_latecomers(client: FleetClient) -> None:
    """Moves each server of `UNKNOWN_MODEL` to the model that it turns out to serve, as `stoker apply` would."""
    config = client.config
    while waiting := {worker.id for worker in config.nodes[0].workers if worker.model == UNKNOWN_MODEL}:
        await asyncio.sleep(_LOOK_EVERY_S)
        names = {
            worker.id: name
            for worker in (await client.refresh()).workers
            if worker.id in waiting and worker.report and worker.report.external
            if (name := (worker.report.external.served_name or "").strip()) not in ("", UNKNOWN_MODEL)
        }
        if names:
            workers = tuple(replace(each, model=names.get(each.id, each.model)) for each in config.nodes[0].workers)
            wanted = replace(config, models=_models(workers), nodes=(replace(config.nodes[0], workers=workers),))
            config = wanted if await _apply(client, wanted) else config


async def _apply(client: FleetClient, config: FleetConfig) -> bool:
    text = fleet_text(config, file_comment(_COMMAND))
    renewer = Renewer(client, Renewal(text, settle_s=0.0, actor=f"stoker {_COMMAND}"))
    try:
        await renewer.carry_out(await renewer.plan(), lambda _: None)
    except StokerError:  # also if some other server is down; the next try then finds nothing left to do
        return False
    return True


def _agent_url(stack: ExitStack, state_dir: Path) -> str:
    """The last run's if it is free, or every start would go on record as a change to the fleet."""
    with suppress(StokerError):
        return reserve_url(stack, host_and_port(load_fleet(state_dir / FILE_NAME).nodes[0].url)[1])
    return reserve_url(stack, 0)


def _address(url: str) -> tuple[str, str, int, str]:
    parts = urlsplit(url)
    host = "localhost" if parts.hostname == "127.0.0.1" else parts.hostname or ""
    return parts.scheme, host, parts.port or (443 if parts.scheme == "https" else 80), parts.path


def _models(workers: Sequence[WorkerEntry]) -> tuple[ModelEntry, ...]:
    return tuple(ModelEntry(name, name, engine="auto") for name in dict.fromkeys(each.model for each in workers))
