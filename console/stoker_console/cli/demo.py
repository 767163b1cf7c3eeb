"""`stoker demo`."""

import asyncio
import random
import sys
from contextlib import ExitStack

from stoker_console.cli.common import has_terminal
from stoker_console.cli.console import (
    AsciiOption,
    ThemeOption,
    checked_looks,
    print_first_screen,
    show_console,
    stop_on_signals,
)
from stoker_console.cli.preparing import PortOption, StateDirOption, checked_state_dir, prepare
from stoker_console.cli.serving import beside
from stoker_console.connections import Connections
from stoker_console.demo.captions import Narrator
from stoker_console.demo.crowd import Crowd
from stoker_console.demo.fleet import demo_options
from stoker_console.demo.story import Story
from stoker_console.load.endpoint import Dialect, Endpoint, open_endpoint
from stoker_console.load.reply import Reply
from stoker_console.load.schedule import Request
from stoker_console.local.agents import LocalAgents
from stoker_console.local.layout import LocalFleet
from stoker_console.local.startup import wait_until_serving
from stoker_core.errors import StokerError
from stoker_fleet.client.fleet_client import FleetClient, connect
from stoker_fleet.fleet_file.files import read_token

_TEMPERATURE = 0.7


def demo(
    port: PortOption = None, state_dir: StateDirOption = None, theme: ThemeOption = None, ascii: AsciiOption = False
) -> None:
    """Watch a small real fleet get into trouble, and mend it. With no terminal, it is told in plain lines."""
    options = demo_options(port, checked_state_dir(state_dir))
    checked_looks(theme, ascii)
    print(f"Starting {len(options.roles)} workers of {options.source} on this CPU.", file=sys.stderr)
    with ExitStack() as stack:
        asyncio.run(_run(prepare(options, stack), theme, ascii))


async def _run(fleet: LocalFleet, theme: str | None, ascii: bool) -> None:
    stop = stop_on_signals()
    async with (
        LocalAgents(fleet, stop) as agents,
        connect(fleet.config) as client,
        client.following(),
        open_endpoint(fleet.gateway_url, read_token(fleet.config)) as endpoint,
    ):
        if not await wait_until_serving(client, agents, stop):
            return
        crowd = _crowd(endpoint, fleet.config.models[0].name)
        async with beside(crowd.run(), stop):
            await (_on_screen if has_terminal() else _in_lines)(fleet, client, crowd, stop, theme, ascii)


def _crowd(endpoint: Endpoint, model: str) -> Crowd:
    async def ask(request: Request) -> Reply:
        return (await endpoint.ask(request, Dialect(model, temperature=_TEMPERATURE)))[0]

    return Crowd(ask, random.Random())  # with a fixed seed, the last run's documents would still be on disk


async def _on_screen(
    fleet: LocalFleet, client: FleetClient, crowd: Crowd, stop: asyncio.Event, theme: str | None, ascii: bool
) -> None:
    from stoker_console.ui.demo_app import DemoApp

    async with Connections(client, fleet.file) as connections:
        app = DemoApp(client, checked_looks(theme, ascii), connections)

        async def tell_and_serve_on() -> None:
            await Story(client, crowd, app).tell()
            await stop.wait()

        async with beside(tell_and_serve_on(), stop):
            await show_console(app, stop)


async def _in_lines(
    fleet: LocalFleet, client: FleetClient, crowd: Crowd, stop: asyncio.Event, theme: str | None, ascii: bool
) -> None:
    from stoker_console.ui.panels.header import Session

    print(f"ready {fleet.gateway_url}", flush=True)
    story = Story(client, crowd, Narrator())
    async with beside(story.tell(), stop) as telling:
        await stop.wait()
    if telling.cancelled():
        raise StokerError("the demo was stopped before the end of its story")
    print_first_screen(await client.refresh(), Session(), checked_looks(theme, ascii))
    if story.missed:
        raise StokerError(f"{' '.join(story.missed)} The fleet's logs are in {fleet.file.parent}")
