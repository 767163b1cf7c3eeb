"""What `stoker up` does once its fleet is laid out: start it, load it, and show it."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

from stoker_console.cli.console import checked_looks, print_first_screen, show_console, stop_on_signals
from stoker_console.connections import Connections
from stoker_console.load.closed_loop import run_traffic
from stoker_console.load.profiles import Profile
from stoker_console.local.agents import LocalAgents
from stoker_console.local.layout import LocalFleet
from stoker_console.local.startup import wait_until_serving
from stoker_fleet.client.fleet_client import FleetClient, connect
from stoker_fleet.fleet_file.files import read_token


@dataclass(frozen=True)
class Serving:
    traffic: Profile | None
    headless: bool
    duration_s: float | None
    theme: str | None
    ascii: bool
    hint: str | None = None  # for the header

    @property
    def draws(self) -> bool:
        return not self.headless or self.duration_s is not None

    @property
    def note(self) -> str | None:
        return f"built-in {self.traffic} traffic" if self.traffic else self.hint


async def serve(fleet: LocalFleet, serving: Serving) -> None:
    stop, traffic = stop_on_signals(), serving.traffic
    async with LocalAgents(fleet, stop) as agents, connect(fleet.config) as client, AsyncExitStack() as running:
        await running.enter_async_context(client.following())
        if not await wait_until_serving(client, agents, stop):
            return
        if not serving.draws:
            await running.aclose()  # nothing reads the view from here on
        url, token = fleet.gateway_url, read_token(fleet.config)  # which lets the traffic in once there are keys
        if traffic:
            await running.enter_async_context(beside(run_traffic(url, client.view(), traffic, token), stop))
        unattended = serving.headless or serving.duration_s is not None
        await (_serve_unattended if unattended else serve_on_screen)(fleet, client, stop, serving)


@asynccontextmanager
async def beside(work: Coroutine[None, None, None], stop: asyncio.Event) -> AsyncIterator[asyncio.Task[None]]:
    """Its end sets `stop`, and its error is raised here, so that no load stops without saying why."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda _: stop.set())
    try:
        yield task
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


async def serve_on_screen(fleet: LocalFleet, client: FleetClient, stop: asyncio.Event, serving: Serving) -> None:
    from stoker_console.ui.app import ConsoleApp

    looks = checked_looks(serving.theme, serving.ascii)
    owns = not fleet.config.watch_only  # else quitting stops nothing that serves
    async with Connections(client, fleet.file) as connections:
        app = ConsoleApp(client, note=serving.note, owns_fleet=owns, looks=looks, connections=connections)
        await show_console(app, stop)


async def _serve_unattended(fleet: LocalFleet, client: FleetClient, stop: asyncio.Event, serving: Serving) -> None:
    print(f"ready {fleet.gateway_url}", flush=True)
    with suppress(TimeoutError):
        await asyncio.wait_for(stop.wait(), serving.duration_s)
    if not stop.is_set():
        from stoker_console.ui.panels.header import Session

        print_first_screen(await client.refresh(), Session(serving.note), checked_looks(serving.theme, serving.ascii))
