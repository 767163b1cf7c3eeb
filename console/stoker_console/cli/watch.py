"""`stoker watch`."""

import asyncio
import shlex
import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Annotated

import typer

from stoker_console.cli.common import checked_text, complain, has_terminal, target_option
from stoker_console.cli.console import AsciiOption, ThemeOption, checked_looks, print_first_screen, stop_on_signals
from stoker_console.cli.serving import Serving, serve_on_screen
from stoker_console.local.agents import LocalAgents
from stoker_console.local.layout import LocalFleet
from stoker_console.local.watching import (
    MAX_SERVERS,
    UNKNOWN_MODEL,
    WatchOptions,
    claim_watched_fleet,
    place_latecomers,
    server_urls,
    survey,
)
from stoker_core.errors import StokerError
from stoker_core.external import Figure
from stoker_core.host import expand_home
from stoker_fleet.client.fleet_client import FleetClient, connect
from stoker_fleet.fleet_file.files import FLEET_VARIABLE, default_state_dir
from stoker_fleet.known import knows
from stoker_fleet.state import State
from stoker_fleet.view import FleetView, Targets

_START_S = 120.0
_RATES_S = 4.0  # after the servers' first readings, for two whole seconds of traffic
_POLL_S = 0.1


def watch(
    urls: Annotated[
        list[str], typer.Argument(metavar="URL...", help=f"Up to {MAX_SERVERS}, as http://HOST:PORT or HOST:PORT.")
    ],
    once: Annotated[bool, typer.Option("--once", help="Print the first screen as text, and exit.")] = False,
    headless: Annotated[bool, typer.Option("--headless", help="No console; print `ready`, and record.")] = False,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Also route over them, from this loopback port; 0 is any.")
    ] = None,
    api_key_file: Annotated[Path | None, typer.Option(metavar="FILE", help="Holds the servers' API key.")] = None,
    ttft_ms: Annotated[float | None, target_option("time to first token")] = None,
    inter_token_ms: Annotated[float | None, target_option("inter-token latency")] = None,
    state_dir: Annotated[Path | None, typer.Option(metavar="DIR", help="For its fleet file and history.")] = None,
    theme: ThemeOption = None,
    ascii: AsciiOption = False,
) -> None:
    """Open the console on vLLM, SGLang or llama.cpp servers that are running. It changes nothing on them."""
    if once and (headless or port is not None):
        raise typer.BadParameter("it exits at once, so leave out --headless and --port", param_hint="--once")
    try:
        addresses = server_urls(urls)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="URL") from None
    options = WatchOptions(
        _absolute(state_dir or default_state_dir() / "watch", "--state-dir"),
        str(_absolute(api_key_file, "--api-key-file")) if api_key_file else None,
        Targets(ttft_ms, inter_token_ms),
        port,
    )
    headless = headless or (port is not None and not has_terminal())  # a gateway is there to be called
    once = not headless and (once or not has_terminal())
    if not headless:
        checked_looks(theme, ascii)
    sightings = asyncio.run(survey(addresses, options))
    for problem in filter(None, (each.problem for each in sightings)):
        complain(f"warning: {problem}; it is picked up once it serves")
    with claim_watched_fleet(sightings, options) as fleet:
        hint = f"{FLEET_VARIABLE}={shlex.quote(str(fleet.file))}"
        # A server that is silent looks as if it were loading until its adapter's first call times out.
        awaited_urls = {each.url for each in sightings if once and not each.loading}
        awaited = {each.id for each in fleet.config.nodes[0].workers if each.url in awaited_urls}
        asyncio.run(_run(fleet, Serving(None, headless, None, theme, ascii, hint), once, awaited))


def _absolute(path: Path, option: str) -> Path:
    return expand_home(checked_text(str(path), option)).absolute()


async def _run(fleet: LocalFleet, serving: Serving, once: bool, awaited: set[str]) -> None:
    stop = stop_on_signals()
    async with LocalAgents(fleet, stop) as agents, connect(fleet.config) as client, AsyncExitStack() as following:
        await following.enter_async_context(client.following())
        if not await _wait_until_heard(client, agents, stop, awaited):
            return
        _warn_of_unmeasured_targets(client.view())
        if once:
            await _print_once(client, serving, stop)
            return
        option = shlex.join(["--fleet", str(fleet.file)])
        complain(f"while this runs, see also `stoker incidents {option}`, and likewise `history` and `status`")
        placing = asyncio.create_task(place_latecomers(client))
        try:
            if serving.headless:
                await following.aclose()
                print(f"ready {fleet.gateway_url}".rstrip(), flush=True)
                await stop.wait()
            else:
                await serve_on_screen(fleet, client, stop, serving)
        finally:
            placing.cancel()
            with suppress(asyncio.CancelledError):
                await placing


async def _wait_until_heard(client: FleetClient, agents: LocalAgents, stop: asyncio.Event, awaited: set[str]) -> bool:
    """False if `stop` came first. Unlike a worker of `stoker up`, a server that is down is no failure."""
    deadline_s = time.monotonic() + _START_S
    while not stop.is_set():
        view = client.view()
        down = [each.error for each in view.gateways if each.state is State.DOWN and each.error]
        if failure := agents.failure or next((f"the gateway cannot start: {error}" for error in down), None):
            raise StokerError(failure)
        if _is_heard(view, awaited):
            return True
        if time.monotonic() > deadline_s:
            if view.nodes[0].status is None:
                raise StokerError(f"its agent did not start within {_START_S:g} s: {view.nodes[0].error}")
            return True  # the screen says what is missing
        await asyncio.sleep(_POLL_S)
    return False


def _is_heard(view: FleetView, awaited: set[str]) -> bool:
    """Each adapter has had its first look, which may have found its server down or loading."""
    if view.nodes[0].status is None or not all(each.report or each.error for each in view.workers):
        return False
    ready = {each.id for each in view.workers if each.state is State.READY}
    loading = (each for each in view.workers if each.state is State.LOADING)
    if any(each.model != UNKNOWN_MODEL or each.id in awaited for each in loading):
        return False
    return all(each.report and (ready <= set(each.report.workers) or each.report.warnings) for each in view.gateways)


def _warn_of_unmeasured_targets(view: FleetView) -> None:
    for option, target_ms, figure in (
        ("--ttft-ms", view.targets.ttft_ms, Figure.TTFT),
        ("--inter-token-ms", view.targets.inter_token_ms, Figure.INTER_TOKEN),
    ):
        if target_ms and view.watch_only and not any(knows(each.report, figure) for each in view.workers):
            complain(f"warning: no server reports the latency for {option}; with --port, a gateway measures it")


async def _print_once(client: FleetClient, serving: Serving, stop: asyncio.Event) -> None:
    from stoker_console.ui.panels.header import Session

    with suppress(TimeoutError):
        await asyncio.wait_for(stop.wait(), _RATES_S)
    if not stop.is_set():
        print_first_screen(await client.refresh(), Session(), checked_looks(serving.theme, serving.ascii))
