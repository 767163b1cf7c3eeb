"""`stoker logs`."""

import asyncio
import json
from contextlib import suppress
from typing import Annotated

import msgspec
import typer
from msgspec.structs import replace

from stoker_console.cli.common import FleetOption, complain, fleet_of, print_json
from stoker_console.cli.output import Output
from stoker_console.ui.panels.logs import Columns, printed_rows
from stoker_core.errors import StokerError
from stoker_fleet.client.fleet_client import connect
from stoker_fleet.config import FleetConfig
from stoker_fleet.logs import LONGEST_QUERY_CHARS, MOST_LINES, LogLine, LogQuery

_POLL_S = 1.0
_MOST_NAMED_GAPS = 8


def _bounded(typed: str | None) -> str | None:
    if typed is not None and (len(typed) > LONGEST_QUERY_CHARS or not typed.isprintable()):
        raise typer.BadParameter(f"give up to {LONGEST_QUERY_CHARS} printable characters")
    return typed


def logs(
    context: typer.Context,
    target: Annotated[
        str | None, typer.Argument(callback=_bounded, help="A worker, a node, gateway or agent. Default: all.")
    ] = None,
    following: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing new records.")] = False,
    contains: Annotated[
        str, typer.Option("--grep", metavar="TEXT", callback=_bounded, help="Only records with this, in any case.")
    ] = "",
    count: Annotated[int, typer.Option("--lines", "-n", metavar="N", min=1, max=MOST_LINES, help="The last N.")] = 100,
    fleet: FleetOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON; with --follow, one record a line.")] = False,
) -> None:
    """Print the logs of workers, gateways and agents, merged by time."""
    config, query = fleet_of(context, fleet), LogQuery(target or None, contains, count)
    if following:
        with suppress(KeyboardInterrupt):
            asyncio.run(_print_logs(config, query, True, as_json))
    else:
        asyncio.run(_print_logs(config, query, False, as_json))


class _Printer:
    def __init__(self, as_json: bool) -> None:
        self._as_json, self._output = as_json, Output()
        self._columns = Columns(0, 0)  # they only grow, so that the text does not jump about
        self._gaps: set[str] = set()

    def records(self, lines: list[LogLine]) -> None:
        if not lines:
            return
        if self._as_json:
            print(*(json.dumps(msgspec.to_builtins(line)) for line in lines), sep="\n", flush=True)
            return
        node = max(self._columns.node, *(len(line.node) for line in lines))
        self._columns = Columns(node, max(self._columns.source, *(len(line.source) for line in lines)))
        self._output.draw(row for line in lines for row in printed_rows(line, self._columns))

    def gaps(self, gaps: list[str], skipped: list[str]) -> None:
        """Each gap is named once, for as long as it lasts."""
        news = [gap for gap in gaps if gap not in self._gaps] + skipped
        self._gaps = set(gaps)
        for reason in news[:_MOST_NAMED_GAPS]:
            complain(f"warning: {reason}")
        if len(news) > _MOST_NAMED_GAPS:
            complain(f"warning: and {len(news) - _MOST_NAMED_GAPS} more like that")


async def _print_logs(config: FleetConfig, query: LogQuery, following: bool, as_json: bool) -> None:
    printer = _Printer(as_json)
    async with connect(config) as client:
        page = await client.logs.read(query)
        printer.gaps(page.gaps, page.skipped)
        if as_json and not following:
            print_json({"lines": page.lines, "gaps": page.gaps + page.skipped})
        else:
            printer.records(page.lines)
        while following:
            await asyncio.sleep(_POLL_S)
            try:
                page = await client.logs.read(replace(query, count=MOST_LINES, after=page.cursor))
            except StokerError as error:  # the agents may come back
                printer.gaps([str(error)], [])
            else:
                printer.gaps(page.gaps, page.skipped)
                printer.records(page.lines)
