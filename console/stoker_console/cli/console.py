"""`stoker console`."""

import asyncio
import gc
import select
import signal
import sys
from contextlib import AsyncExitStack, suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from stoker_console.cli.common import FleetOption, fleet_file_of, has_terminal, require_an_agent
from stoker_console.connections import Connections
from stoker_console.contexts import load_contexts, use_bastion_of
from stoker_core.errors import StokerError
from stoker_core.host import expand_home
from stoker_fleet.client.fleet_client import connect
from stoker_fleet.fleet_file.files import load_fleet
from stoker_fleet.history.times import names_a_file
from stoker_fleet.view import FleetSource, FleetView

if TYPE_CHECKING:  # Textual is slow to import, and `up --headless` never needs it
    from stoker_console.ui.app import ConsoleApp
    from stoker_console.ui.looks import Looks
    from stoker_console.ui.panels.header import Session

ThemeOption = Annotated[str | None, typer.Option(metavar="dark|light", help="Else $STOKER_THEME, else dark.")]
AsciiOption = Annotated[bool, typer.Option("--ascii", help="Draw with ASCII characters only.")]

_PIPED_WIDTH = 120
_HANG_UP_POLL_S = 0.5


def console(
    context: typer.Context,
    fleet: FleetOption = None,
    context_name: Annotated[
        str | None, typer.Option("--context", metavar="NAME", help="A fleet saved by `stoker context add`.")
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="Print the first screen as text, and exit.")] = False,
    readonly: Annotated[bool, typer.Option("--readonly", help="No actions, and a token that allows none.")] = False,
    replay: Annotated[
        str | None,
        typer.Option(metavar="TIME|FILE", help="Open on the past: 03:05 (UTC), -10m, an incident's id, or a bundle."),
    ] = None,
    theme: ThemeOption = None,
    ascii: AsciiOption = False,
) -> None:
    """Open the console. With no terminal, it prints the first screen."""
    if context_name is not None and (fleet or context.obj.fleet):
        raise typer.BadParameter("give it or --fleet, not both", param_hint="--context")
    if replay is not None and not replay.strip():
        raise typer.BadParameter("give a time or a file", param_hint="--replay")
    looks = checked_looks(theme, ascii)
    if replay and names_a_file(replay):
        file = None
    else:
        file = fleet_file_of(context, fleet) if context_name is None else load_contexts().file_of(context_name)
        if context_name is not None:
            use_bastion_of(context_name)
    asyncio.run(_open(file, context_name, replay, readonly, looks, once or not has_terminal()))


def checked_looks(theme: str | None, ascii: bool) -> "Looks":
    from stoker_console.ui.looks import looks_from_environment

    try:
        return looks_from_environment(theme, ascii)
    except StokerError as error:
        raise typer.BadParameter(str(error), param_hint="--theme" if theme else "$STOKER_THEME") from None


def print_first_screen(view: FleetView, session: "Session", looks: "Looks") -> None:
    from stoker_console.ui.looks import printable
    from stoker_console.ui.snapshot import render_once

    output = Console()
    if not output.is_terminal:
        output = Console(width=_PIPED_WIDTH)
    output.print(printable(render_once(view, width=output.width, session=session), looks))


async def show_console(app: "ConsoleApp", stop: asyncio.Event) -> None:
    """Until the operator quits, the terminal hangs up, or `stop` is set."""
    from stoker_console.ui.terminal import HangUpDriver

    app.driver_class = HangUpDriver
    gc.freeze()  # or a full collection would walk every module while a key waits
    stopping = asyncio.create_task(_until_stopped(stop))
    stopping.add_done_callback(lambda task: None if task.cancelled() else app.exit())
    try:
        await app.run_async()
    finally:
        stopping.cancel()
    with suppress(OSError):  # the terminal may have gone
        for copied in app.copied:  # for one that ignores OSC 52
            print(copied, flush=True)


def stop_on_signals() -> asyncio.Event:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number is not signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # as nohup asks
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


async def _until_stopped(stop: asyncio.Event) -> None:
    """SIGHUP alone is not enough: it may be ignored, and a shell that is killed passes none on."""
    terminal = select.poll()
    terminal.register(sys.stdin, select.POLLHUP)
    while not stop.is_set() and not any(events & select.POLLHUP for _, events in terminal.poll(0)):
        with suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), _HANG_UP_POLL_S)


async def _open(
    file: Path | None, name: str | None, replay: str | None, readonly: bool, looks: "Looks", once: bool
) -> None:
    """With no `file`, `replay` is a bundle."""
    from stoker_console.ui.time_travel import TimeTravel

    async with AsyncExitStack() as stack:
        source: FleetSource
        connections = None
        if file is None:
            from stoker_fleet.history.bundle import open_bundle  # sqlite-utils is slow to import

            source = stack.enter_context(open_bundle(expand_home(replay or "")))
        else:
            source = client = await stack.enter_async_context(connect(load_fleet(file), readonly))
            connections = await stack.enter_async_context(Connections(client, file, readonly, name))
            if not once:
                await stack.enter_async_context(client.following())
                await asyncio.to_thread(import_module, "stoker_console.ui.app")  # while the agents answer
            elif not replay:
                require_an_agent(await client.refresh())
        travel = TimeTravel(source)
        if file and replay:
            await travel.go_to(replay)
        if once:
            from stoker_console.ui.panels.header import Session

            name = connections.current if connections else None
            session = Session(readonly=readonly, context=name, replay=travel.state)
            print_first_screen(travel.source.view(), session, looks)
        else:
            from stoker_console.ui.app import ConsoleApp

            app = ConsoleApp(source, readonly=readonly, looks=looks, connections=connections, travel=travel)
            await show_console(app, stop_on_signals())
