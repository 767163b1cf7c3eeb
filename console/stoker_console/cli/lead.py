"""The lead agent, for commands that ask it one thing at a time."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

import typer

from stoker_console.cli.common import read_view, unknown_name
from stoker_console.ui.figures.lead import lead_problem
from stoker_core.errors import StokerError
from stoker_fleet.client.fleet_client import FleetClient, connect
from stoker_fleet.config import FleetConfig
from stoker_fleet.operation import LeadStatus, Operation
from stoker_fleet.view import FleetView

Answer = TypeVar("Answer")


def ask(config: FleetConfig, question: Callable[[FleetClient], Awaitable[Answer]]) -> Answer:
    async def asking() -> Answer:
        async with connect(config) as client:
            return await question(client)

    return asyncio.run(asking())


def read_led_fleet(config: FleetConfig) -> tuple[FleetView, LeadStatus]:
    view = read_view(config)
    if view.lead is None:
        raise StokerError(f"{lead_problem(view)}. Commands for one worker or node do not need it")
    return view, view.lead


async def read_operation(client: FleetClient, operation_id: int) -> Operation:
    found = await client.history(1, before_id=operation_id + 1)
    if not found or found[0].id != operation_id:
        raise StokerError(f"there is no operation #{operation_id}; `stoker operations` lists them")
    return found[0]


def choose_model(config: FleetConfig, name: str | None) -> str:
    names = [model.name for model in config.models]
    if name is None and len(names) > 1:
        raise typer.BadParameter(f"this fleet has several models: {', '.join(map(repr, names))}", param_hint="--name")
    if name is not None and name not in names:
        raise unknown_name("model", name, names)
    return name or names[0]
