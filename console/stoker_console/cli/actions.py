"""`stoker cordon`, `uncordon`, `drain`, `restart`, `pin`, `unpin` and `reclaim`."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

import typer

from stoker_console.cli.common import (
    FleetOption,
    fleet_of,
    read_view,
    unknown_name,
)
from stoker_console.cli.manner import Manner, with_manner
from stoker_console.node_actions import send_actions
from stoker_core.errors import StokerError
from stoker_core.protocol import Availability
from stoker_fleet.action import Action, Verb
from stoker_fleet.client.fleet_client import connect
from stoker_fleet.config import FleetConfig
from stoker_fleet.previews.direct import Subject, plan_actions, subjects_by_name
from stoker_fleet.state import SERVING_STATES, State, WorkerStatus
from stoker_fleet.view import FleetView

_RESULT_WAIT_S = 600.0
_POLL_S = 0.1
_HELP = {
    Verb.CORDON: "Send a worker or node no new requests. Running ones finish in place.",
    Verb.UNCORDON: "Let a cordoned or drained worker or node take requests again.",
    Verb.DRAIN: "Cordon a worker or node, and move its streams away with their KV.",
    Verb.RESTART: "Drain a worker, or each worker of a node, and start it anew.",
    Verb.PIN: "Keep a worker, or each worker of a node, in its role.",
    Verb.UNPIN: "Hand a pinned or moved worker, or each worker of a node, back to the autopilot.",
    Verb.RECLAIM: "Free the KV blocks that a worker, or each worker of a node, has leaked. Nothing restarts.",
}


def action_command(verb: Verb) -> Callable[..., None]:
    @with_manner(may_strand=True)
    def command(
        context: typer.Context,
        targets: Annotated[list[str], typer.Argument(metavar="TARGET...", help="The id of a worker or a node.")],
        fleet: FleetOption = None,
        *,
        manner: Manner,
    ) -> None:
        config = fleet_of(context, fleet)
        view = read_view(config)
        act(config, view, verb, _find(view, targets), manner)

    command.__name__, command.__doc__ = verb.value, _HELP[verb]
    return command


def act(config: FleetConfig, view: FleetView, verb: Verb, subjects: list[Subject], manner: Manner) -> None:
    actions, preview = plan_actions(view, verb, subjects)
    if manner.agrees_to(preview):
        asyncio.run(_carry_out(config, actions, wait=not manner.no_wait))
    targets = [worker.id if worker else node_id for node_id, worker in subjects]
    manner.conclude({"action": verb, "target": targets[0], "targets": targets})


def _find(view: FleetView, targets: list[str]) -> list[Subject]:
    subjects = subjects_by_name(view)
    for target in targets:
        if target not in subjects:
            raise unknown_name("worker or node", target, subjects)
    return [subjects[target] for target in targets]


async def _carry_out(config: FleetConfig, actions: list[Action], wait: bool) -> None:
    verb = actions[0].verb
    async with connect(config) as client:
        await send_actions(client, actions)
        with suppress(TimeoutError):
            async with asyncio.timeout(_RESULT_WAIT_S):
                while wait and (actions := _unfinished(await client.refresh(), actions)):
                    await asyncio.sleep(_POLL_S)
                return
    raise StokerError(f"the {verb} has not finished after {_RESULT_WAIT_S:g} s; its node is still at it")


def _unfinished(view: FleetView, actions: list[Action]) -> list[Action]:
    return [action for action in actions if not _is_done(view, action)]


def _is_done(view: FleetView, action: Action) -> bool:
    (node,) = (node for node in view.nodes if node.id == action.node)
    workers = [worker for worker in node.workers if action.worker in (None, worker.id)]
    if node.error:
        return False
    if action.verb in (Verb.PIN, Verb.UNPIN, Verb.RECLAIM):
        return True
    if action.verb is Verb.RESTART:
        return all(_has_restarted(view, worker) for worker in workers)
    if action.verb is Verb.UNCORDON:
        waited_for = [worker for worker in workers if not (worker.restart_pending or worker.halted)]
        return all(worker.state not in (State.CORDONED, State.DRAINING) for worker in waited_for)
    for worker in workers:
        if not worker.cordoned:
            raise StokerError(f"{worker.id} was uncordoned before the {action.verb} had finished")
    if action.verb is Verb.CORDON:
        return all(worker.state is not State.READY for worker in workers)
    return all(map(_is_drained, workers))


def _is_drained(worker: WorkerStatus) -> bool:
    """A stalled worker is waited for: it wakes, or its agent restarts it."""
    told = worker.report is not None and worker.report.availability is Availability.DRAINING
    return worker.state in (State.DOWN, State.LOADING) or (told and worker.state is State.CORDONED)


def _has_restarted(view: FleetView, worker: WorkerStatus) -> bool:
    if worker.restart_pending:
        return False
    if worker.error:
        raise StokerError(f"{worker.id} did not come back: {worker.error}")
    reports = [gateway.report for gateway in view.gateways if gateway.report]
    for warning in (warning for report in reports for warning in report.warnings):
        if warning.startswith(f"{worker.id} "):
            raise StokerError(warning)
    return worker.state in SERVING_STATES and all(worker.id in report.workers for report in reports)
