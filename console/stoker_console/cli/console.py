"""`stoker console`."""

import asyncio
import signal
from typing import Annotated

import typer
from rich.console import Console

from stoker_console.cli.common import FleetOption, fleet_of, has_terminal, require_an_agent
from stoker_fleet.client import FleetClient, connect, read_fleet
from stoker_fleet.config import FleetConfig
from stoker_fleet.view import FleetView

_PIPED_WIDTH = 120


def console(
    context: typer.Context,
    fleet: FleetOption = None,
    once: Annotated[bool, typer.Option("--once", help="Print the first screen as text, and exit.")] = False,
    readonly: Annotated[bool, typer.Option("--readonly", help="Offer no action that changes the fleet.")] = False,
) -> None:
    """Open the console. With no terminal, it prints the first screen."""
    config = fleet_of(context, fleet)
    if once or not has_terminal():
        view = asyncio.run(read_fleet(config))
        require_an_agent(view)
        print_first_screen(view)
    else:
        asyncio.run(_open(config, readonly))


def print_first_screen(view: FleetView, note: str | None = None) -> None:
    from stoker_console.ui.snapshot import render_once

    output = Console()
    if not output.is_terminal:
        output = Console(width=_PIPED_WIDTH)
    output.print(render_once(view, width=output.width, note=note))


async def show_console(
    client: FleetClient,
    stop: asyncio.Event,
    *,
    readonly: bool = False,
    note: str | None = None,
    owns_fleet: bool = False,
) -> None:
    """Until the operator quits, or `stop` is set."""
    from stoker_console.ui.app import ConsoleApp  # Textual is slow to import, and no other command needs it

    app = ConsoleApp(client, readonly=readonly, note=note, owns_fleet=owns_fleet)
    stopping = asyncio.create_task(stop.wait())
    stopping.add_done_callback(lambda task: None if task.cancelled() else app.exit())
    try:
        await app.run_async()
    finally:
        stopping.cancel()


def stop_on_signals() -> asyncio.Event:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number is not signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # as nohup asks
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


async def _open(config: FleetConfig, readonly: bool) -> None:
    async with connect(config) as client, client.following():
        await show_console(client, stop_on_signals(), readonly=readonly)
