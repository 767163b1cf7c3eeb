"""`stoker transfers`."""

import asyncio
from typing import Annotated

import typer

from stoker_console.cli.common import FleetOption, JsonOption, complain, fleet_of, print_json
from stoker_console.cli.output import Output
from stoker_console.ui.figures.transfers import Cell, Grid
from stoker_console.ui.panels.requests.grid import grid_rows, legend, verdict
from stoker_core.errors import StokerError
from stoker_core.words import counted
from stoker_fleet.client.fleet_client import connect
from stoker_fleet.config import FleetConfig
from stoker_fleet.tracing import ANY, WINDOW_S, TransferPath
from stoker_fleet.view import FleetView


def transfers(
    context: typer.Context,
    by_node: Annotated[bool, typer.Option("--by-node", help="Add up each node's workers.")] = False,
    fleet: FleetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show how long KV took to move between each two workers in the last minute."""
    view, paths, gaps = asyncio.run(_read(fleet_of(context, fleet)))
    for gap in gaps:
        complain(f"one gateway's transfers are missing: {gap}")
    grid, output = Grid(paths, {w.id: w.node for w in view.workers} if by_node else None), Output(as_json)
    output.label_if_simulated(view)
    if as_json:
        pairs = ((sender, receiver) for sender in grid.senders for receiver in grid.receivers)
        print_json(
            {
                "window_s": WINDOW_S,
                "paths": [_figures(grid, pair) for pair in pairs if grid.at(pair)],
                "senders": [_figures(grid, (sender, ANY)) for sender in grid.senders],
                "receivers": [_figures(grid, (ANY, receiver)) for receiver in grid.receivers],
                "worst": grid.worst and grid.end_at_fault(grid.worst),
                "warnings": list(map(str, gaps)),
            }
        )
    elif paths:
        lines, hidden = grid_rows(grid, [ANY, *grid.senders], output.width)
        output.say(f"The median pull, over the last {WINDOW_S} s")
        output.draw([*lines, legend()])
        output.say(
            verdict(grid),
            *([f"No room for {counted(hidden, 'more receiver')}; see --by-node or --json."] * bool(hidden)),
        )
    else:
        output.say(f"No KV has moved in the last {WINDOW_S} s.")


async def _read(config: FleetConfig) -> tuple[FleetView, list[TransferPath], list[StokerError]]:
    async with connect(config) as client:
        return await client.refresh(), *await client.requests.transfers_with_gaps()


def _figures(grid: Grid, cell: Cell) -> dict[str, object]:
    total = grid.at(cell)
    assert total
    return {
        **{name: end for name, end in zip(("sender", "receiver"), cell, strict=True) if end != ANY},
        "count": total.count,
        "failed": total.failed,
        "moved_bytes": total.moved_bytes,
        **{f"p{percent}_s": total.seconds.percentile_s(percent) for percent in (50, 90, 99)},
        "state": grid.heat(cell).name.lower(),
    }
