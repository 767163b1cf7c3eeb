"""`stoker promote`."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Annotated

import typer

from stoker_console.cli.common import (
    FleetOption,
    fleet_of,
    read_view,
    unknown_name,
)
from stoker_console.cli.lead import ask
from stoker_console.cli.manner import Manner, with_manner
from stoker_console.ui.figures.lead import lead_problem
from stoker_core.errors import StokerError
from stoker_fleet.client.fleet_client import FleetClient
from stoker_fleet.config import FleetConfig
from stoker_fleet.previews.promotion import preview_promotion

_RESULT_WAIT_S = 30.0
_POLL_S = 0.1


@with_manner()
def promote(
    context: typer.Context,
    node: Annotated[str, typer.Argument(help="A node's id, as `stoker status` shows it.")],
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """Hand the lead to another node. Serving goes on, and operations resume there."""
    config = fleet_of(context, fleet)
    if node not in (known := [entry.id for entry in config.nodes]):
        raise unknown_name("node", node, known)
    if config.store is None and node != config.lead:
        raise StokerError(_steps_by_hand(config, node))
    view = read_view(config)
    if (config.store and not view.acting_lead) or (config.store is None and lead_problem(view)):
        raise StokerError(f"{lead_problem(view) or 'No agent was started with the `store`'}. Nothing was changed")
    changes = node != view.lead_id
    if changes and manner.agrees_to(preview_promotion(view, node)):
        ask(config, partial(_hand_over, node_id=node, wait=not manner.no_wait))
    if changes or manner.as_json:
        manner.conclude({"from": view.lead_id, "to": node})
    else:
        print(f"{node} leads already.")


async def _hand_over(client: FleetClient, node_id: str, wait: bool) -> None:
    await client.promote(node_id)
    if not wait:
        return
    async with client.following():
        with suppress(TimeoutError):
            async with asyncio.timeout(_RESULT_WAIT_S):
                while not ((view := client.view()).lead_id == node_id and view.acting_lead and view.lead):
                    await asyncio.sleep(_POLL_S)
                return
    view = client.view()
    raise StokerError(f"{node_id} did not take the lease. {lead_problem(view) or f'{view.lead_id} leads'}")


def _steps_by_hand(config: FleetConfig, node_id: str) -> str:
    return (
        f"with no `store`, keys, usage, operations and the queue are files on {config.lead}, so nothing was changed. "
        "To move the lead: (1) end every agent with SIGTERM, which leaves its workers serving; "
        f"(2) on {config.lead}, `stoker backup FILE`, or take your last backup, and copy it to {node_id}; "
        f'(3) set lead = "{node_id}" in every copy of the fleet file; '
        f"(4) on {node_id}, `stoker restore FILE`, with --replace if it has led before; "
        "(5) start the agents. Each replaces its gateway, which cuts that gateway's streams"
    )
